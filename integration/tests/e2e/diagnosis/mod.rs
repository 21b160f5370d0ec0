//! `explain` and `doctor`.
