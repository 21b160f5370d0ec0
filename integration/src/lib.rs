//! What end-to-end tests and benchmarks share: a private home, and the real `supervisor` in it.
//!
//! These helpers know the product only as a user's script would: by its commands and their JSON.

pub mod counting;
pub mod docker;
pub mod etcd;
pub mod json;
mod lab;
pub mod llm;
pub mod network;
pub mod process;
pub mod real_nccl;
pub mod site;
pub mod table;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use lab::{Lab, Ran, Up};

/// The default timeout of every wait. It is long enough for a loaded machine, and measures nothing.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Polls `probe` until it has an answer, and panics after [`PATIENCE`].
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    wait_within(PATIENCE, what, probe)
}

/// Like [`wait_for`], for a test in which the time limit is what is being tested.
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

/// The path of a program of this workspace, built with the same profile as the running test.
pub fn program(name: &str) -> PathBuf {
    let test = std::env::current_exe().expect("a test knows its own path");
    let path = test.ancestors().nth(2).expect("tests lie in PROFILE/deps").join(name);
    assert!(path.exists(), "{} is missing: run `cargo build` with this profile", path.display());
    path
}

/// The path of a file of the repository.
pub fn repository(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}
