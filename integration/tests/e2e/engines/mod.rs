//! Other makers' engines behind the gateway, as the official clients meet them.
//!
//! llama.cpp is the real one. The others are played by `stand_in.py`, which starts at once; the
//! tests in `real_engines` run vLLM and SGLang themselves.

mod agents;
mod fast_load;
mod llama_cpp;
mod parking;
mod stand_ins;
mod start_phases;
mod templates;

use std::process::Command;

use ringkeeper_integration::llm::Server;
use ringkeeper_integration::{Lab, Ran, repository};
use serde_json::json;

const FOLDER: &str = "integration/tests/e2e/engines";

fn python(script: &str) -> Command {
    let mut command = Command::new("python3");
    command.arg(repository(script)).env("NO_PROXY", "127.0.0.1");
    command
}

/// Runs a script of this folder, whose own assertions are the test's.
#[track_caller]
fn run_client(script: &str, arguments: &[&str]) {
    succeed(python(&format!("{FOLDER}/{script}")).args(arguments));
}

#[track_caller]
fn succeed(command: &mut Command) -> String {
    let ran = Ran::from(command.output().unwrap());
    assert_eq!(ran.code, Some(0), "{}\n{}", ran.stdout, ran.stderr);
    ran.stdout
}

/// `rest` follows the keys of `[serve]` in the job file.
fn stand_in(lab: Lab, engine: &str, rest: &str) -> Server {
    let script = repository(FOLDER).join("stand_in.py");
    let command = json!(["python3", script, engine, "{engine_port}"]);
    let job = format!(
        "command = {command}\n[serve]\nlisten = '127.0.0.1:0'\nengine = '{engine}'\n{rest}"
    );
    Server::of(lab.up(&job), lab)
}

fn kinds_of_faults(server: &Server) -> Vec<String> {
    server.lab.faults().into_iter().map(|fault| fault.kind).collect()
}
