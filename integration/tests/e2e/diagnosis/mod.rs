//! `explain` and `doctor`.

mod cluster;
mod explain;
mod machine;
pub mod nvml;
mod report;
