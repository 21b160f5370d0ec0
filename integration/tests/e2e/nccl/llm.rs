//! The example server, with its weights on GPUs.

use std::fs;

use ringkeeper_integration::llm::{MODEL, fetch, post};
use ringkeeper_integration::process::kill;
use ringkeeper_integration::{Lab, repository};
use serde_json::json;

use super::stand_in_variables;

#[test]
fn the_example_server_answers_alike_before_and_after_a_kill() {
    fetch(MODEL);
    let lab = Lab::new();
    let example = fs::read_to_string(repository("examples/llm/job.toml")).unwrap();
    lab.write("supervisor.toml", format!("{example}\n{}", stand_in_variables(&lab)));
    let _up = lab.spawn(lab.command(["up", "--var", "port=0", "--var", "device=cuda"]));
    let job = lab.await_running_after(0);
    let url = lab.await_job("its address", |job| job.url.is_some()).url.unwrap();
    let request = json!({"model": MODEL, "prompt": "1, 2, 3,", "max_tokens": 6, "temperature": 0});
    let ask = || post(&url, "/v1/completions", request.to_string()).1["choices"][0]["text"].take();

    assert_eq!(ask(), " 4, 5,");
    kill(job.pids()[1]);
    assert_eq!(ask(), " 4, 5,");
    assert_eq!(lab.await_running_after(job.epoch).pids()[0], job.pids()[0]);
    assert!(lab.logs().contains("epoch 2 runs over nccl"));
}
