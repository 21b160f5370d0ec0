//! What can go wrong with a store.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use super::{FORMAT, Term};

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// Final: no commit of that term will be taken again.
    #[error("term {offered} is over: the store is in term {current}")]
    Fenced { offered: Term, current: Term },
    #[error("a later commit reached the store first")]
    Overtaken,
    #[error(
        "{place} has format {found}, and this release reads up to {FORMAT}\n\
         Nothing was changed. Upgrade Ringkeeper, or set RINGKEEPER_HOME to another folder."
    )]
    TooNew { place: String, found: u32 },
    #[error("cannot use the controller's state in {path}: {source}")]
    Sqlite { path: PathBuf, source: rusqlite::Error },
    #[error("the disk under {path} has not answered for {waited:?}")]
    SlowDisk { path: PathBuf, waited: Duration },
    #[error("cannot set {path} aside, now that etcd holds its record: {source}")]
    SetAside { path: PathBuf, source: io::Error },
    #[error("{problem}\n{advice}")]
    Etcd { problem: String, advice: &'static str },
    #[error(
        "etcd's key {key} is damaged: {problem}\n\
         Nothing was changed. Restore etcd from a snapshot, or delete that key to do without it."
    )]
    Damaged { key: String, problem: String },
}
