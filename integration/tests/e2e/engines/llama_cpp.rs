//! Real llama.cpp with a real model.

use std::fs;
use std::time::SystemTime;

use ringkeeper_integration::llm::{Server, llama_cpp};
use ringkeeper_integration::process::{interrupt, kill};
use ringkeeper_integration::{Lab, wait_for};

use super::{kinds_of_faults, run_client};

/// Both official clients stream in both languages, and `signal` strikes a rank in mid-stream.
fn stream_through(server: &Server, signal: &str, rank: usize) -> u32 {
    let resumed = || server.lab.logs().matches("resumed ").count();
    let (job, before) = (server.job(), resumed());
    let pid = job.pids()[rank];
    run_client("through_a_fault.py", &[&server.url, signal, &pid.to_string()]);
    wait_for("all four streams to be resumed", || (resumed() == before + 4).then_some(()));
    server.lab.await_running_after(job.epoch);
    pid
}

#[test]
fn the_official_clients_get_whole_answers_through_a_kill_and_a_freeze() {
    let server = llama_cpp::start(1);
    let killed = stream_through(&server, "SIGKILL", 0);
    let frozen = stream_through(&server, "SIGSTOP", 0);
    let faults = server.lab.faults();
    assert_eq!(
        faults.iter().map(|fault| fault.blame()).collect::<Vec<_>>(),
        [("rank-exited", vec![(0, killed)]), ("rank-frozen", vec![(0, frozen)])]
    );
}

#[test]
fn a_saved_context_outlives_a_restart_and_a_run_but_not_its_models_file() {
    let lab = Lab::new();
    let model = lab.path("model.gguf");
    fs::copy(llama_cpp::model(), &model).unwrap();
    let server = llama_cpp::start_in(lab, &model, 1);
    let prompt: String = (100..120).map(|number| format!(" {number},")).collect();
    let before = llama_cpp::next_token(&server, &prompt);
    llama_cpp::await_saved(&server, &before);
    kill(server.job().pids()[0]);

    let after = llama_cpp::next_token(&server, &prompt);
    let cached = |answer: &serde_json::Value| {
        answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64()
    };
    assert_eq!([cached(&before), cached(&after)], [Some(0), Some(99)]);
    assert_eq!(after["choices"], before["choices"]);
    assert_eq!(kinds_of_faults(&server), ["rank-exited"]);

    let down_and_up = |mut server: Server| {
        interrupt(server.up.pid());
        assert_eq!(server.up.await_exit(), Some(0));
        llama_cpp::start_in(server.lab, &model, 1)
    };
    let server = down_and_up(server);
    assert_eq!(cached(&llama_cpp::next_token(&server, &prompt)), Some(99));
    // A fine-tune that is copied over its base model has the same name and size.
    fs::File::open(&model).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    let server = down_and_up(server);
    assert_eq!(cached(&llama_cpp::next_token(&server, &prompt)), Some(0));
}

#[test]
#[ignore = "needs llama.cpp with RPC: see docs/engines.md"]
fn a_frozen_rpc_worker_on_a_second_node_is_named() {
    let lab = Lab::new();
    assert_eq!(lab.run(["init", "llama-cpp"]).code, Some(0));
    let model = format!("model={}", llama_cpp::model().display());
    let mut up = lab.command(["up", "--local-nodes", "2", "--var", "nodes=2", "--var", "port=0"]);
    up.args(["--var", &model, "--var", "context=8192"]).env("LLAMA_ARG_THREADS", "1");
    let server = Server::of(lab.spawn(up), lab);
    let worker = server.job().ranks.remove(1);
    assert_eq!(worker.role, "rpc");
    assert_ne!(worker.node, server.job().ranks[0].node);

    let frozen = stream_through(&server, "SIGSTOP", 1);
    let killed = stream_through(&server, "SIGKILL", 1);
    let faults = server.lab.faults();
    assert_eq!(
        faults.iter().map(|fault| fault.blame()).collect::<Vec<_>>(),
        [("rank-frozen", vec![(1, frozen)]), ("rank-exited", vec![(1, killed)])]
    );
    assert_eq!(faults[0].culprits[0].node, worker.node);
}
