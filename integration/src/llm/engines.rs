//! Real vLLM and SGLang on a CPU, started from their shipped templates with the reciting model.
//!
//! `integration/engines/README.md` says how they are installed.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use serde_json::json;

use super::Server;
use crate::Lab;

/// How long to wait for an engine to start. Most of a start is spent on Python's imports.
const START_TIMEOUT: Duration = Duration::from_mins(10);
const CONTEXT_TOKENS: u32 = 2048;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Engine {
    Vllm,
    Sglang,
}

impl Engine {
    pub fn name(self) -> &'static str {
        match self {
            Self::Vllm => "vllm",
            Self::Sglang => "sglang",
        }
    }

    /// Runs `supervisor init` and `up` with one rank on each of so many local nodes.
    pub fn start(self, nodes: u32) -> Server {
        self.start_edited(nodes, |job| job)
    }

    /// Starts the engine on one node, with no warm spare.
    pub fn start_without_spare(self) -> Server {
        self.start_edited(1, |job| {
            assert!(job.contains("warm = true"), "the template restarts warm");
            job.replace("warm = true", "warm = false")
        })
    }

    fn start_edited(self, nodes: u32, edit: impl Fn(String) -> String) -> Server {
        let lab = Lab::with_patience(START_TIMEOUT);
        assert_eq!(lab.run(["init", self.name()]).code, Some(0));
        let template = fs::read_to_string(lab.path("supervisor.toml")).expect("init wrote it");
        lab.write("supervisor.toml", edit(self.adapt_template_to_cpu(&template)));

        let mut up = lab.command(["up", "--local-nodes", &nodes.to_string()]);
        for var in [
            format!("nodes={nodes}"),
            format!("model={}", model().display()),
            format!("context={CONTEXT_TOKENS}"),
            "port=0".into(),
        ] {
            up.arg("--var").arg(var);
        }
        let path = env::var("PATH").unwrap_or_default();
        up.env("PATH", format!("{}:{path}", installed(self.name()).join("bin").display()));
        up.env("HF_HUB_OFFLINE", "1").env("OMP_NUM_THREADS", "1").envs(self.cpu_variables());
        // Without bytecode, each start would take twice as long.
        up.env_remove("PYTHONDONTWRITEBYTECODE");
        Server::of(lab.spawn(up), lab)
    }

    /// The template without its container, and with the options that a CPU needs.
    fn adapt_template_to_cpu(self, template: &str) -> String {
        let options: &[&str] = match self {
            Self::Vllm => {
                &["--dtype=float32", "--enforce-eager", "--kv-cache-memory-bytes=700000000"]
            }
            Self::Sglang => &[
                "--dtype=float32",
                "--device=cpu",
                "--attention-backend=torch_native",
                "--max-total-tokens=8192",
                "--sleep-on-idle",
            ],
        };
        let options: String = options.iter().map(|option| format!("{},", json!(option))).collect();
        let parts = template.split("\n\n").filter(|part| !part.contains("[container]"));
        let job = parts.collect::<Vec<_>>().join("\n\n");
        job.replacen("\n]\n", &format!("\n{options}]\n"), 1)
    }

    fn cpu_variables(self) -> Vec<(&'static str, &'static str)> {
        match self {
            Self::Vllm => vec![("VLLM_CPU_OMP_THREADS_BIND", "nobind")],
            Self::Sglang => vec![
                ("SGLANG_USE_CPU_ENGINE", "1"),
                ("SGLANG_CPU_OMP_THREADS_BIND", "0|1"),
                ("SGLANG_NCCL_SO_PATH", "/dev/null"),
                ("TORCH_COMPILE_DISABLE", "1"),
            ],
        }
    }
}

/// The reciting model's folder, which is also the name that it is served by.
pub fn model() -> PathBuf {
    installed("model")
}

/// Where the engine itself listens, behind the gateway.
pub fn direct_url(server: &Server) -> String {
    let words = command_line(server.job().pids()[0]);
    let port = words.iter().skip_while(|word| *word != "--port").nth(1).expect("it has a port");
    format!("http://127.0.0.1:{port}")
}

pub fn command_line(pid: u32) -> Vec<String> {
    let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    line.split('\0').map(Into::into).collect()
}

fn installed(name: &str) -> PathBuf {
    let folder = env::var_os("RINGKEEPER_ENGINES").expect("scripts/test installs the engines");
    PathBuf::from(folder).join(name)
}
