//! `explain` and `doctor`.

mod gpus;
pub mod nvml;
