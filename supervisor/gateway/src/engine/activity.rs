//! What an engine has been given to do, and whether it has been heard from.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

#[derive(Default)]
pub struct Activity {
    generations: Arc<AtomicUsize>,
    passing: Arc<AtomicUsize>,
    has_sign: AtomicBool,
}

/// Counts until it is dropped.
pub struct Work(Arc<AtomicUsize>);

impl Activity {
    pub fn generating(&self) -> Work {
        Work::on(&self.generations)
    }

    /// A request that is passed through, of whose progress we see nothing.
    pub fn passing(&self) -> Work {
        Work::on(&self.passing)
    }

    pub fn open_requests(&self) -> usize {
        self.generations.load(Relaxed) + self.passing.load(Relaxed)
    }

    pub fn has_unseen_work(&self) -> bool {
        self.passing.load(Relaxed) > 0
    }

    pub fn note_sign(&self) {
        self.has_sign.store(true, Relaxed);
    }

    /// Whether there has been a sign of work since the last call.
    pub fn take_sign(&self) -> bool {
        self.has_sign.swap(false, Relaxed)
    }
}

impl Work {
    fn on(count: &Arc<AtomicUsize>) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count.clone())
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
