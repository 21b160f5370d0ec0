//! What can go wrong with a store.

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
    #[error("{0}")]
    Settings(String),
}
