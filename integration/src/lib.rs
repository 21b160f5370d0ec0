//! What end-to-end tests and benchmarks share: a private home, and the real `supervisor` in it.
//!
//! It knows the product only as a user's script would: by its commands and their JSON.

pub mod docker;
pub mod etcd;
pub mod json;
mod lab;
pub mod llm;
pub mod network;
pub mod process;
pub mod site;
pub mod table;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use lab::{Lab, Ran, Up};

/// Long enough for anything on a loaded machine. It bounds a failure, and measures nothing.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Waits until `probe` has an answer.
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    wait_within(PATIENCE, what, probe)
}

/// For the waits whose bound is itself the promise.
#[track_caller]
pub fn wait_within<T>(limit: Duration, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        let waited = started.elapsed();
        if let Some(answer) = probe() {
            return answer;
        }
        assert!(waited < limit, "waited {limit:?} for {what}");
        std::thread::sleep(
            (waited / 8).clamp(Duration::from_millis(2), Duration::from_millis(100)),
        );
    }
}

/// A program of this workspace, built with the same profile as the running test.
pub fn program(name: &str) -> PathBuf {
    let test = std::env::current_exe().expect("a test knows its own path");
    let path = test.ancestors().nth(2).expect("tests lie in PROFILE/deps").join(name);
    assert!(path.exists(), "{} is missing: run `cargo build` with this profile", path.display());
    path
}

/// A file of the repository.
pub fn repository(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}
