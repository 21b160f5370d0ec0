//! The file in which a warm spare's keeper, and then its hook, say how the rank has started.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::keeper::rank_files::read_shared;

const MAX_BYTES: u64 = 4096;

/// The Python hook writes these field names too.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct StartReport {
    /// Whether the rank is a spare that was woken.
    pub is_warm: bool,
    /// Why the start is cold, or slower than a warm one should be.
    pub warning: Option<String>,
}

impl StartReport {
    pub fn cold(reason: &str) -> Self {
        Self { is_warm: false, warning: Some(format!("this restart is cold, since {reason}")) }
    }

    /// Reads the report of the rank whose notes are at `notes`.
    pub fn read(notes: &Path) -> Option<Self> {
        serde_json::from_slice(&read_shared(&path(notes), MAX_BYTES).ok()?).ok()
    }

    pub fn write(&self, notes: &Path) {
        let _ = serde_json::to_vec(self).map(|json| std::fs::write(path(notes), json));
    }
}

fn path(notes: &Path) -> PathBuf {
    notes.with_file_name("start.json")
}
