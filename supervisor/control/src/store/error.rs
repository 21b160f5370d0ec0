//! The errors of the state store.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use rusqlite::{Error, ErrorCode, ffi};

use super::{FORMAT, Term};

/// Why a call to the store failed.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// Another controller has begun a newer term. No commit of the old term will be taken again.
    #[error("term {offered} is over: the store is in term {current}")]
    Fenced {
        /// The term of the refused commit.
        offered: Term,
        /// The term that the store is in.
        current: Term,
    },
    /// The commit was delayed, and a later one of the same term has been applied.
    #[error("a later commit reached the store first")]
    Overtaken,
    /// A newer release has written the store, in a format that this one cannot read.
    #[error(
        "{place} has format {found}, and this release reads up to {FORMAT}\n\
         Nothing was changed. Upgrade Ringkeeper, or set RINGKEEPER_HOME to another folder."
    )]
    TooNew {
        /// The file, or the prefix in etcd.
        place: String,
        /// The format that it has.
        found: u32,
    },
    /// SQLite has reported an error.
    #[error("cannot use the controller's state in {path}: {source}{}", sqlite_advice(source))]
    Sqlite {
        /// The database file.
        path: PathBuf,
        /// SQLite's error.
        source: rusqlite::Error,
    },
    /// A call to SQLite has not returned in time.
    #[error("the disk under {path} has not answered for {waited:?}")]
    SlowDisk {
        /// The database file.
        path: PathBuf,
        /// How long the call was given.
        waited: Duration,
    },
    /// The SQLite file was copied to etcd, but cannot be renamed.
    #[error("cannot set {path} aside, now that etcd holds its record: {source}")]
    SetAside {
        /// The database file.
        path: PathBuf,
        /// The operating system's error.
        source: io::Error,
    },
    /// The settings for etcd are invalid, or no member of it has answered successfully.
    #[error("{problem}\n{advice}")]
    Etcd {
        /// What went wrong.
        problem: String,
        /// What to do about it.
        advice: &'static str,
    },
    /// A value in etcd cannot be decoded.
    #[error(
        "etcd's key {key} is damaged: {problem}\n\
         Nothing was changed. Restore etcd from a snapshot, or delete that key to do without it."
    )]
    Damaged {
        /// The key that holds the value.
        key: String,
        /// What is wrong with the value.
        problem: String,
    },
}

impl StoreError {
    /// The error for an SQLite file that is empty, and is known to have held jobs.
    pub fn truncated(path: PathBuf) -> Self {
        let problem = "the file is empty, although ranks have been started".into();
        let source = Error::SqliteFailure(ffi::Error::new(ffi::SQLITE_CORRUPT), Some(problem));
        Self::Sqlite { path, source }
    }

    /// Whether the SQLite file, or a value in it, cannot be decoded.
    pub fn is_damaged_file(&self) -> bool {
        matches!(self, Self::Sqlite { source, .. } if is_damage(source))
    }
}

fn is_damage(error: &Error) -> bool {
    match error {
        Error::SqliteFailure(error, _) => {
            matches!(error.code, ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt)
        }
        Error::FromSqlConversionFailure(..)
        | Error::InvalidColumnType(..)
        | Error::Utf8Error(..) => true,
        _ => false,
    }
}

fn sqlite_advice(error: &Error) -> &'static str {
    const REPAIR: &str = "\nThe file is damaged. Restore it from a backup, or move it away to start \
                          with no jobs and no incidents.\n\
                          Until then, `supervisor down` still ends all ranks on this machine.";
    if is_damage(error) { REPAIR } else { "" }
}
