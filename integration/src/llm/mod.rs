//! Serving jobs with real models, and a client of their gateway.

pub mod engines;
pub mod http;
pub mod llama_cpp;
pub mod spares;
mod stream;

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::json::Job;
use crate::{Lab, Up, program, repository};
pub use stream::Stream;

pub const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Prompts that the model continues for thousands of tokens without ending.
const ENDLESS_PROMPTS: [&str; 8] = [
    "[100, 102, 104, 106, 108, 110, 112,",
    "The squares are 1, 4, 9, 16, 25, 36,",
    "Chapter 1\nChapter 2\nChapter 3\nChapter 4\n",
    "Day 1: rain. Day 2: sun. Day 3: rain. Day 4: sun. Day 5:",
    "第1章 你好\n第2章 你好\n第3章 你好\n",
    "In 1901 it rained. In 1902 it snowed. In 1903 it rained. In 1904",
    "| n | 2n |\n| 1 | 2 |\n| 2 | 4 |\n| 3 | 6 |\n",
    "10 green bottles, 11 green bottles, 12 green bottles,",
];

/// A serving job in a lab of its own, by default `examples/llm/job.toml`.
pub struct Server {
    pub up: Up,
    pub lab: Lab,
    pub url: String,
}

impl Server {
    /// Starts the example as it is shipped, but on a free port.
    pub fn start() -> Self {
        Self::start_with(MODEL, 3)
    }

    pub fn start_with(model: &str, ranks: u32) -> Self {
        fetch(model);
        let lab = Lab::new();
        let job = fs::read_to_string(repository("examples/llm/job.toml")).expect("the example");
        let job = job.replace("ranks_per_node = 3", &format!("ranks_per_node = {ranks}"));
        lab.write("supervisor.toml", job);
        let model = format!("model={model}");
        let up = lab.spawn(lab.command(["up", "--var", "port=0", "--var", &model]));
        let server = Self::of(up, lab);
        assert_eq!(server.job().ranks.len(), ranks as usize);
        server
    }

    /// Waits until the job that `up` has started is serving.
    pub fn of(up: Up, lab: Lab) -> Self {
        lab.await_running_after(0);
        let url = lab.await_job("its address", |job| job.url.is_some()).url.expect("just seen");
        Self { up, lab, url }
    }

    pub fn job(&self) -> Job {
        self.lab.await_running_after(0)
    }

    pub fn post(&self, path: &str, body: impl AsRef<[u8]>) -> (u16, Value) {
        post(&self.url, path, body)
    }

    pub fn stream(&self, prompt: impl Into<Value>, max_tokens: u32) -> Stream {
        stream(&self.url, prompt, max_tokens)
    }

    /// Opens up to eight different streams, each of which lasts longer than any test.
    pub fn endless_streams(&self, count: usize) -> Vec<Stream> {
        ENDLESS_PROMPTS[..count].iter().map(|&prompt| self.stream(prompt, 8000)).collect()
    }
}

/// Posts a request, and returns the status and the JSON of the answer.
pub fn post(url: &str, path: &str, body: impl AsRef<[u8]>) -> (u16, Value) {
    let (status, body) = http::post(url, path, body.as_ref());
    (status, serde_json::from_reader(body).expect("the answer is JSON"))
}

/// Streams a greedy completion.
pub fn stream(url: &str, prompt: impl Into<Value>, max_tokens: u32) -> Stream {
    stream_from(url, MODEL, prompt, max_tokens)
}

pub fn stream_from(url: &str, model: &str, prompt: impl Into<Value>, max_tokens: u32) -> Stream {
    let request = json!({
        "model": model, "prompt": prompt.into(), "max_tokens": max_tokens,
        "temperature": 0, "stream": true,
    });
    let (status, events) = http::post(url, "/v1/completions", request.to_string().as_bytes());
    assert_eq!(status, 200);
    Stream::read(events)
}

/// Downloads a model unless it is cached. A test calls this first, so that no timeout covers it.
pub fn fetch(model: &str) {
    let fetched = Command::new(program("ringkeeper-llm")).args(["fetch", model]).output();
    let fetched = fetched.expect("ringkeeper-llm starts");
    assert!(fetched.status.success(), "{}", String::from_utf8_lossy(&fetched.stderr));
}
