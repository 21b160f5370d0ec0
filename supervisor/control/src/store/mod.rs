//! Where decisions are made durable.

mod sqlite;

use std::path::PathBuf;

pub(crate) use sqlite::Sqlite;

/// The version of the tables, and of the JSON inside them.
const FORMAT: u32 = 1;

/// Jitter is counted apart, so that it never pushes a real fault out of the record.
const INCIDENTS_KEPT: u32 = 10_000;
const JITTER_KEPT: u32 = 1_000;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(
        "{path} has format {found}, and this release reads up to {FORMAT}\n\
         Nothing was changed. Upgrade Ringkeeper, or set RINGKEEPER_HOME to another folder."
    )]
    TooNew { path: PathBuf, found: u32 },
    #[error("cannot use the controller's state in {path}: {source}")]
    Sqlite { path: PathBuf, source: rusqlite::Error },
}
