//! Spreads borrowed work over a few short-lived threads.

use std::sync::{LazyLock, Mutex, OnceLock};
use std::thread;

use crate::Result;

pub(crate) fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

/// Does every job on at most `threads` threads, the caller's included. Results keep their order.
pub(crate) fn map<J: Send, T: Send>(
    threads: usize,
    jobs: Vec<J>,
    work: impl Fn(J) -> T + Sync,
) -> Vec<T> {
    let mut results: Vec<Option<T>> = jobs.iter().map(|_| None).collect();
    let threads = threads.min(jobs.len());
    let queue = Mutex::new(jobs.into_iter().zip(&mut results));
    let next = || queue.lock().expect("taking a job cannot panic").next();
    let drain = || {
        while let Some((job, result)) = next() {
            *result = Some(work(job));
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads {
            // A thread that cannot start leaves its share to the others.
            let _ = thread::Builder::new().spawn_scoped(scope, drain);
        }
        drain();
    });
    results.into_iter().flatten().collect()
}

/// As [`map`], but no job starts after one has failed: a dead store costs one timeout, not many.
pub(crate) fn try_map<J: Send, T: Send>(
    threads: usize,
    jobs: Vec<J>,
    work: impl Fn(J) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let failure = OnceLock::new();
    let results = map(threads, jobs, |job| match failure.get() {
        None => work(job).map_err(|error| failure.set(error)).ok(),
        Some(_) => None,
    });
    failure.into_inner().map_or_else(|| Ok(results.into_iter().flatten().collect()), Err)
}
