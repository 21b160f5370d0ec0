//! How a [`Checkpointer`](crate::Checkpointer) behaves.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::{Checkpoint, MIN_KEEP};

/// Settings for [`Checkpointer::open`](crate::Checkpointer::open).
#[derive(Clone)]
#[must_use]
pub struct Options {
    pub(super) keep: usize,
    pub(super) memory_tier: Option<PathBuf>,
    pub(super) memory_patience: Duration,
    pub(super) commit_timeout: Duration,
    pub(super) expected_step: Option<u64>,
    pub(super) on_commit: Arc<dyn Fn(&Checkpoint) + Send + Sync>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            keep: MIN_KEEP,
            memory_tier: None,
            memory_patience: Duration::from_secs(1),
            commit_timeout: Duration::from_secs(600),
            expected_step: None,
            on_commit: Arc::new(|_| {}),
        }
    }
}

impl Options {
    /// How many checkpoints to keep: [`MIN_KEEP`] by default, and at least that.
    pub fn keep(self, keep: usize) -> Self {
        Self { keep, ..self }
    }

    /// Stages snapshots in this folder, which should be in shared memory. A rank that restarts on
    /// the same node then restores from there, even while the store is down.
    ///
    /// Ranks may share the folder. It takes up to 2.5 times their state, and the caller removes it.
    pub fn memory_tier(self, folder: impl Into<PathBuf>) -> Self {
        Self { memory_tier: Some(folder.into()), ..self }
    }

    /// How long the store may take to answer at the start, when every rank could go on from its
    /// memory tier instead: a second by default.
    pub fn memory_patience(self, memory_patience: Duration) -> Self {
        Self { memory_patience, ..self }
    }

    /// How long an uploaded save waits for the other ranks' uploads: 10 minutes by default.
    pub fn commit_timeout(self, commit_timeout: Duration) -> Self {
        Self { commit_timeout, ..self }
    }

    /// Says that this step is known to have been committed, so that an empty store is an error and
    /// not a fresh start. That catches a job that has moved away from a folder on its old node.
    pub fn expect_step(self, step: u64) -> Self {
        Self { expected_step: Some(step), ..self }
    }

    /// Called on a background thread with each commit that this rank learns of.
    pub fn on_commit(self, call: impl Fn(&Checkpoint) + Send + Sync + 'static) -> Self {
        Self { on_commit: Arc::new(call), ..self }
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("keep", &self.keep)
            .field("memory_tier", &self.memory_tier)
            .field("memory_patience", &self.memory_patience)
            .field("commit_timeout", &self.commit_timeout)
            .field("expected_step", &self.expected_step)
            .finish_non_exhaustive()
    }
}
