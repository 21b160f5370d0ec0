//! The example server with a real model, as its clients meet it.

mod answers;
mod faults;

use std::process::Command;

use ringkeeper_integration::repository;

/// A script of this folder. It finds the model in the cache, where `ringkeeper-llm` has put it.
fn python(script: &str) -> Command {
    let mut command = Command::new("python3");
    command.arg(repository("integration/tests/e2e/serving").join(script));
    command.env("HF_HUB_OFFLINE", "1").env("OMP_NUM_THREADS", "1").env("NO_PROXY", "127.0.0.1");
    command
}
