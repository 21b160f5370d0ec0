//! The llama.cpp example, with a real server and a real model.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::{Value, json};

use super::{MODEL, Server};
use crate::{Lab, repository, wait_for};

/// The model as a GGUF file. It is made once, and kept with the build.
pub fn model() -> &'static Path {
    static FILE: LazyLock<PathBuf> = LazyLock::new(|| {
        let test = std::env::current_exe().expect("a test knows its own path");
        let target = test.ancestors().nth(3).expect("tests lie in PROFILE/deps");
        let file = target.join("smollm2-135m-q8.gguf");
        if !file.exists() {
            let script = repository("integration/src/llm/make_gguf.py");
            let made = Command::new("python3").arg(script).arg(MODEL).arg(&file).output();
            let made = made.expect("python3 starts");
            assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
        }
        file
    });
    &FILE
}

/// Starts `examples/llama-cpp/job.toml` on a free port, with its cache in the lab.
pub fn start(threads: u32) -> Server {
    start_in(Lab::new(), model(), threads)
}

/// Starts the example with another model's file, or in a lab that has run it before.
pub fn start_in(lab: Lab, model: &Path, threads: u32) -> Server {
    let mut up = lab.command(["up"]);
    up.arg(repository("examples/llama-cpp/job.toml"));
    let (model, cache) = (model.display(), lab.path("kv"));
    let vars = [format!("model={model}"), format!("cache={}", cache.display())];
    for var in vars.into_iter().chain(["port=0".into(), format!("threads={threads}")]) {
        up.arg("--var").arg(var);
    }
    let up = lab.spawn(up);
    // Until then, the newest job may be that of an earlier run.
    up.await_text("llama-cpp is serving");
    Server::of(up, lab)
}

/// Asks for the one token that follows `prompt`.
pub fn next_token(server: &Server, prompt: &str) -> Value {
    let request = json!({"prompt": prompt, "max_tokens": 1, "temperature": 0});
    let (status, answer) = server.post("/v1/completions", request.to_string());
    assert_eq!(status, 200, "{answer}");
    answer
}

/// Waits until the gateway has had the context of this answer saved.
pub fn await_saved(server: &Server, answer: &Value) {
    let line = format!("saved {} tokens", answer["usage"]["prompt_tokens"]);
    wait_for("the context to be saved", || server.lab.logs().contains(&line).then_some(()));
}
