//! Real vLLM and SGLang, from their shipped templates.
//!
//! These tests are a program of their own, so that the engines' starts do not take the cores from
//! the tests that watch a clock. Each engine is started once, since a start takes a minute.
//! The templates restart warm, so each fault also wakes a parked engine.

mod faults;
mod soak;

use std::process::Command;

use faults::{Blow, Target, strike};
use ringkeeper_integration::llm::Server;
use ringkeeper_integration::llm::engines::{Engine, direct_url};
use ringkeeper_integration::{Lab, Ran, repository};
use serde_json::json;

const FOLDER: &str = "integration/tests/real_engines";

#[test]
fn vllm_answers_as_it_does_directly_and_through_a_kill_and_a_freeze() {
    exercise(Engine::Vllm);
}

#[test]
fn sglang_answers_as_it_does_directly_and_through_a_kill_and_a_freeze() {
    exercise(Engine::Sglang);
}

#[test]
#[ignore = "scripts/engine-matrix runs it"]
fn the_matrix_of_vllm() {
    run_matrix(Engine::Vllm);
}

#[test]
#[ignore = "scripts/engine-matrix runs it"]
fn the_matrix_of_sglang() {
    run_matrix(Engine::Sglang);
}

#[test]
#[ignore = "scripts/warm-soak runs it"]
fn the_soak_of_vllm() {
    soak::run(Engine::Vllm, 50);
}

#[test]
#[ignore = "scripts/warm-soak runs it"]
fn the_soak_of_sglang() {
    soak::run(Engine::Sglang, 20);
}

/// Two nodes take three times as long, so they are left to the matrix.
fn exercise(engine: Engine) {
    let server = engine.start(1);
    assert_eq!(server.job().warnings, [""; 0]);
    run_client("differential.py", &[engine.name(), &direct_url(&server), &server.url]);
    cut_answers(engine, &server, "hard");
    let [_, core, worker] = Target::all_of(engine, 1);
    strike(&server, core, Blow::Kill);
    strike(&server, worker, Blow::Freeze);
    faults::end_cleanly(server);
}

fn run_matrix(engine: Engine) {
    for nodes in [2, 1] {
        let server = engine.start(nodes);
        for target in Target::all_of(engine, nodes) {
            for blow in [Blow::Kill, Blow::Freeze] {
                let report = strike(&server, target, blow);
                println!("{}, nodes = {nodes}: {report}", engine.name());
            }
        }
        if nodes == 1 {
            let cuts = cut_answers(engine, &server, "all");
            println!("{}: {cuts} cuts gave the exact answer", engine.name());
        }
        faults::end_cleanly(server);
    }
}

/// Puts a second gateway in front of the engine, behind which streams break with no restart.
fn cut_answers(engine: Engine, server: &Server, which: &str) -> usize {
    let cutter = repository(FOLDER).join("cutter.py");
    let command = json!(["python3", cutter, "{engine_port}", direct_url(server)]);
    let serve = format!("[serve]\nlisten = '127.0.0.1:0'\nengine = '{}'", engine.name());
    let lab = Lab::new();
    let relay = Server::of(lab.up(&format!("command = {command}\n{serve}")), lab);
    let cuts = run_client("cuts.py", &[&relay.url, which]).trim().parse().unwrap();
    assert_eq!(relay.lab.logs().matches("resumed ").count(), cuts);
    cuts
}

/// Runs a script of this folder, whose own assertions are the test's.
#[track_caller]
fn run_client(script: &str, arguments: &[&str]) -> String {
    let mut python = Command::new("python3");
    python.arg("-B").arg(repository(FOLDER).join(script)).args(arguments);
    python.env("PYTHONPATH", repository("integration/engines")).env("NO_PROXY", "127.0.0.1");
    let ran = Ran::from(python.output().unwrap());
    assert_eq!(ran.code, Some(0), "{}\n{}", ran.stdout, ran.stderr);
    ran.stdout
}
