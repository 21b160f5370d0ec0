//! Stand-ins for the engines, under the real supervisor.

use ringkeeper_integration::llm::Server;
use ringkeeper_integration::process::kill;
use ringkeeper_integration::{Lab, wait_for};
use serde_json::{Value, json};

use super::{kinds_of_faults, run_client, stand_in};

const STORY: &str = "One, two, 三, 四, five. THE END of it.";

fn chat(server: &Server, text: &str) -> (u16, Value) {
    let request = json!({"messages": [{"role": "user", "content": text}]});
    server.post("/v1/chat/completions", request.to_string())
}

#[track_caller]
fn hear_the_story(server: &Server) {
    let (_, answer) = chat(server, "Tell a story.");
    assert_eq!(answer["choices"][0]["message"]["content"], STORY, "{answer}");
}

#[test]
fn every_api_brings_reasoning_text_and_tool_calls_through_a_restart() {
    let lab = Lab::new();
    lab.write("keys", "first-key\r\nsecond-key\r\n");
    let server = stand_in(lab, "vllm", "api_key_file = 'keys'");
    run_client("every_api.py", &[&server.url, server.lab.path("fault").to_str().unwrap()]);
    assert_eq!(kinds_of_faults(&server), ["rank-exited"; 6]);
}

#[test]
fn an_engine_that_lives_and_gives_no_token_is_restarted() {
    for engine in ["vllm", "sglang", "trtllm"] {
        let server = stand_in(Lab::new(), engine, "[timeouts]\ncollective = '2s'");
        server.lab.write("fault", "hang 三");
        hear_the_story(&server);
        assert!(!server.lab.path("fault").exists());
        let fault = server.lab.faults().remove(0);
        assert_eq!(fault.kind, "job-stalled");
        assert!(fault.evidence.iter().any(|line| line.contains("no token")), "{fault:?}");
    }
}

#[test]
fn status_warns_only_of_an_engine_that_cannot_continue_and_its_answers_still_come_whole() {
    for engine in ["vllm", "sglang", "trtllm"] {
        assert_eq!(stand_in(Lab::new(), engine, "").job().warnings, [""; 0], "{engine}");
    }
    let server = stand_in(Lab::new(), "trtllm", "[env]\nENDS_THE_TURN = '1'");
    assert!(server.lab.run(["status"]).stdout.contains("holds each answer back"));
    server.lab.write("fault", "kill 三");
    hear_the_story(&server);
    assert_eq!(kinds_of_faults(&server), ["rank-exited"]);
}

#[test]
fn a_hang_is_found_with_no_client_to_show_it() {
    let server = stand_in(Lab::new(), "vllm", "[timeouts]\ncollective = '2s'");
    server.lab.write("fault", "hang a request");
    server.lab.await_running_after(1);
    assert_eq!(kinds_of_faults(&server)[0], "job-stalled");
}

#[test]
fn a_request_that_crashes_the_engine_is_refused_and_the_job_lives() {
    let server = stand_in(Lab::new(), "sglang", "");
    let (status, answer) = chat(&server, "POISON");
    assert_eq!((status, &answer["error"]["code"]), (422, &json!("request_crashes_engine")));
    hear_the_story(&server);
    assert_eq!(kinds_of_faults(&server), ["rank-exited"; 3]);
}

#[test]
fn an_engine_that_gives_garbage_is_restarted_also_under_a_gateway_that_never_saw_it_healthy() {
    let server = stand_in(Lab::new(), "vllm", "");
    let before = server.lab.await_job("a gateway", |job| job.gateway_pid.is_some());
    server.lab.write("garbage", "");
    kill(before.gateway_pid.unwrap());
    wait_for("another", || server.lab.faults().first()?.outage_ms);
    // The first answer may be garbage if a loaded machine delays the check.
    chat(&server, "Tell a story.");
    server.lab.await_running_after(1);
    hear_the_story(&server);
    assert_eq!(kinds_of_faults(&server), ["gateway-failed", "engine-corrupt"]);
}

#[test]
fn a_killed_gateway_comes_back_at_its_address_once_it_can_and_the_engine_is_left_alone() {
    let lab = Lab::new();
    lab.write("keys", "key");
    let server = stand_in(lab, "vllm", "api_key_file = 'keys'");
    let before = server.lab.await_job("a gateway", |job| job.gateway_pid.is_some());
    std::fs::remove_file(server.lab.path("keys")).unwrap();
    kill(before.gateway_pid.unwrap());
    wait_for("the reason", || {
        server.lab.faults().pop()?.evidence.concat().find("cannot read the API keys")
    });

    server.lab.write("keys", "key");
    wait_for("the recovery", || server.lab.faults()[0].outage_ms);
    std::net::TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
    assert_eq!(kinds_of_faults(&server), ["gateway-failed"]);
    assert_eq!(server.job().pids(), before.pids());
}

#[test]
fn a_gateway_without_its_keys_fails_the_job_and_says_where_it_looked() {
    let job = "command = ['sleep', '600']\n[restart]\nbudget = 0\n\
               [serve]\nlisten = '127.0.0.1:0'\nengine = 'vllm'\napi_key_env = 'NOT_SET_HERE'";
    let lab = Lab::new();
    let mut up = lab.up(job);
    assert_eq!(up.await_exit(), Some(1));
    assert!(up.terminal().contains("$NOT_SET_HERE: it is not set"), "{}", up.terminal());
}
