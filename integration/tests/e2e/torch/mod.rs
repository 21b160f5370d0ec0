//! `supervisor run`, the hook and the Python SDK. Importing torch is slow, so few tests do.

mod command_line;
mod faults;
mod homes;
mod hook;
mod machines;
mod parity;
pub mod sdk;

use std::path::PathBuf;
use std::process::Command;

use ringkeeper_integration::json::Incident;
use ringkeeper_integration::{Lab, Ran, repository, wait_for};

/// `supervisor run`, with flags that hold no spaces.
fn run(lab: &Lab, flags: &str) -> Command {
    let mut command = lab.command(["run"].into_iter().chain(flags.split_whitespace()));
    command.env("XDG_CONFIG_HOME", lab.path("config")).env_remove("RINGKEEPER_SECRET");
    command.env_remove("OMP_NUM_THREADS").env_remove("PYTHON_EXEC").env_remove("PYTHONPATH");
    command
}

fn finish(command: &mut Command) -> Ran {
    command.output().expect("it starts").into()
}

fn script(name: &str) -> PathBuf {
    repository("integration/tests/e2e/torch").join(name)
}

/// Waits for a fault that is past `known` ones, and whose evidence has all the `words`.
#[track_caller]
fn await_fault(lab: &Lab, known: usize, words: &[&str]) -> Incident {
    wait_for(&format!("an incident with {words:?}"), || {
        let incident = lab.faults().into_iter().nth(known)?;
        let evidence = incident.evidence.join("\n");
        words.iter().all(|word| evidence.contains(word)).then_some(incident)
    })
}

#[track_caller]
fn await_nothing_left(lab: &Lab) {
    wait_for("every process to end", || lab.processes().is_empty().then_some(()));
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}
