//! Gathers an incident, its job and its logs into one JSON document for a bug report.

mod redact;

use std::collections::{BTreeMap, VecDeque};
use std::fs;

use ringkeeper_host::process::text_variables;
use ringkeeper_host::{Home, api_keys};
use ringkeeper_proto::operator::{Description, Incident};
use serde_json::{Value, json};

use self::redact::REMOVED;
pub use self::redact::Redactor;
use crate::logs::{RemoteNodes, RunLogs};
use crate::{Answer, Client, Failure};

const FORMAT: u32 = 1;
/// Of each log, the lines before the verdict and after it.
const LINES_BEFORE: usize = 300;
const LINES_AFTER: usize = 100;
/// Of the job's variables, only these keep their values.
const KEPT_PREFIXES: [&str; 7] = ["NCCL_", "TORCH_", "CUDA_", "GLOO_", "UCX_", "VLLM_", "OMP_"];

/// Builds the document, without these `secrets` and any others that can be recognised.
/// `own_nodes` are this machine's, and other machines are asked only if it `is_in_cluster`.
pub async fn gather(
    client: &Client,
    incident: &Incident,
    own_nodes: Vec<String>,
    is_in_cluster: bool,
    secrets: impl Iterator<Item = String>,
) -> Result<Value, Failure> {
    let status = client.status(true).await?;
    let mut remote = RemoteNodes::new(client, &status, is_in_cluster.then(|| own_nodes.clone()));
    let mut status = status.live_or_recorded();
    status.jobs.retain(|job| job.run == incident.run);
    let description = client.describe(incident.run).await;
    let description = description.map(Answer::live_or_recorded).unwrap_or_default();
    let mut job = serde_json::from_str(&description.spec).unwrap_or_default();
    join_templates(&mut job);

    let mut redactor = Redactor::new();
    secrets.for_each(|it| redactor.add(&it));
    redactor.learn(&json!([description.env, text_variables(), job]));
    gateway_keys(&job, &description).iter().for_each(|it| redactor.add(it));
    hide_variables(&mut job);

    let mut output = BTreeMap::<String, Excerpt>::new();
    let mut logs = RunLogs::open(incident.run, &mut remote).await;
    while let Some((source, line)) = logs.next(&mut remote).await {
        if !line.is_transient {
            output.entry(source).or_default().offer(line.to_string(), &line.time, incident);
        }
    }
    let kernel = rustix::system::uname();
    let mut bundle = json!({
        "format": FORMAT,
        "version": env!("CARGO_PKG_VERSION"),
        "system": format!("Linux {} {}", kernel.release().to_string_lossy(), std::env::consts::ARCH),
        "incident": incident,
        "job": job,
        "status": status,
        "output": output.into_iter().map(|(source, it)| (source, it.lines)).collect::<BTreeMap<_, _>>(),
        "missing_output": remote.missing.iter().map(ToString::to_string).collect::<Vec<_>>(),
        "daemons": daemon_logs(client.home(), &own_nodes, incident),
    });
    redactor.redact(&mut bundle);
    Ok(bundle)
}

/// A template is stored as a list of texts and placeholders. Here it reads as it was written.
fn join_templates(value: &mut Value) {
    let piece = |piece: &Value| match (piece.get("text"), piece.get("placeholder")) {
        (Some(text), _) => text.as_str().map(String::from),
        (_, name) => name.map(|name| format!("{{{}}}", name.to_string().trim_matches('"'))),
    };
    match value {
        Value::Array(items) => match items.iter().map(piece).collect::<Option<String>>() {
            Some(text) if !items.is_empty() => *value = text.into(),
            _ => items.iter_mut().for_each(join_templates),
        },
        Value::Object(fields) => fields.values_mut().for_each(join_templates),
        _ => {}
    }
}

/// The gateway's API keys. Ranks inherit their variable, whose name need not look like a secret's.
fn gateway_keys(job: &Value, description: &Description) -> Vec<String> {
    let source = &job["serve"]["api_keys"];
    let in_variable = |name: &str| {
        let own = job["env"][name].as_str().map(String::from);
        own.or_else(|| description.env.get(name).cloned()).or_else(|| std::env::var(name).ok())
    };
    let keys = match source["variable"].as_str() {
        Some(name) => api_keys::parse(in_variable(name).unwrap_or_default().as_bytes()),
        None => api_keys::read_file(source["file"].as_str().unwrap_or_default()),
    };
    keys.unwrap_or_default()
}

fn hide_variables(job: &mut Value) {
    for (name, value) in job.get_mut("env").and_then(Value::as_object_mut).into_iter().flatten() {
        if !KEPT_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
            *value = REMOVED.into();
        }
    }
    job.get_mut("roles")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
        .for_each(hide_variables);
}

/// Excerpts from the logs of this machine's daemons.
fn daemon_logs(
    home: &Home,
    nodes: &[String],
    incident: &Incident,
) -> BTreeMap<String, VecDeque<String>> {
    let excerpt = |daemon: &str| {
        let (log, mut excerpt) = (home.daemon_log(daemon), Excerpt::default());
        let parts = [log.with_added_extension("1"), log].map(|it| fs::read(it).unwrap_or_default());
        for line in String::from_utf8_lossy(&parts.concat()).lines() {
            let time = line.split_once(r#""time":""#).map_or(line, |(_, in_json)| in_json);
            excerpt.offer(line.into(), time, incident);
        }
        excerpt.lines
    };
    let nodes = nodes.iter().map(|node| format!("node-{node}"));
    nodes.chain(["controller".into()]).map(|daemon| (daemon.clone(), excerpt(&daemon))).collect()
}

/// The lines of one log around the verdict.
#[derive(Default)]
struct Excerpt {
    lines: VecDeque<String>,
    after: usize,
}

impl Excerpt {
    fn offer(&mut self, line: String, time: &str, incident: &Incident) {
        let is_later =
            time.starts_with(|c: char| c.is_ascii_digit()) && *time > *incident.detected_at;
        self.after += usize::from(is_later || self.after > 0);
        if self.after <= LINES_AFTER {
            self.lines.push_back(line);
        }
        if self.after == 0 && self.lines.len() > LINES_BEFORE {
            self.lines.pop_front();
        }
    }
}
