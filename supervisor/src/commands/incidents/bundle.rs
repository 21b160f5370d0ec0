//! One incident with all that a stranger needs to judge it, as a file that its sender can read.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use ringkeeper_control::{Monitoring, Record};
use ringkeeper_host::Home;
use ringkeeper_host::process::text_variables;
use ringkeeper_proto::operator::operator_client::OperatorClient;
use ringkeeper_proto::operator::{DescribeRequest, Description, Incident};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::scrub::{REMOVED, Scrubber};
use crate::client::Client;
use crate::commands::logs::{Others, RunLogs};
use crate::failure::Failure;
use crate::machine::Settings;
use crate::print;

const FORMAT: u32 = 1;
/// Of each log, the lines before the verdict and after it.
const LINES_BEFORE: usize = 300;
const LINES_AFTER: usize = 100;
/// Of the job's variables, only these keep their values.
const TELLING: [&str; 7] = ["NCCL_", "TORCH_", "CUDA_", "GLOO_", "UCX_", "VLLM_", "OMP_"];
const ANSWER_WITHIN: Duration = Duration::from_secs(3);

pub async fn write(home: &Home, incident: &Incident, path: &Path) -> Result<(), Failure> {
    let (client, settings) = (Client::new(home), Settings::load(home)?);
    let mut status = client.status(true).await?;
    status.jobs.retain(|job| job.run == incident.run);
    let description = describe(&client, home, &settings, incident.run).await.unwrap_or_default();
    let mut job = serde_json::from_str(&description.spec).unwrap_or_default();
    join_templates(&mut job);

    let mut scrubber = Scrubber::new();
    Monitoring::load(home).unwrap_or_default().secrets().for_each(|it| scrubber.add(&it));
    settings.etcd.iter().flat_map(|etcd| &etcd.password).for_each(|it| scrubber.add(it));
    scrubber.learn(&json!([description.env, text_variables(), job]));
    gateway_keys(&job, &description).split_whitespace().for_each(|it| scrubber.add(it));
    hide_variables(&mut job);

    let mut others = Others::of(&status, &settings, client.channel());
    let mut output = BTreeMap::<String, Excerpt>::new();
    let mut logs = RunLogs::open(home, incident.run, &mut others).await;
    while let Some((source, line)) = logs.next(&mut others).await {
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
        "missing_output": others.missing.iter().map(ToString::to_string).collect::<Vec<_>>(),
        "daemons": daemon_logs(home, &settings, incident),
    });
    scrubber.scrub(&mut bundle);

    let file = File::options().write(true).create_new(true).mode(0o600).open(path);
    file.and_then(|mut file| file.write_all(format!("{bundle:#}\n").as_bytes())).map_err(
        |error| Failure::bad_input(format_args!("cannot create {}: {error}", path.display())),
    )?;
    print::line(format_args!(
        "Wrote {}. Secrets that could be recognised are removed.\n\
         It holds host names and what the ranks printed, so read it before you share it.",
        path.display()
    ));
    Ok(())
}

async fn describe(
    client: &Client<'_>,
    home: &Home,
    settings: &Settings,
    run: u64,
) -> Option<Description> {
    let mut api = OperatorClient::new(client.channel());
    match timeout(ANSWER_WITHIN, api.describe(DescribeRequest { run })).await {
        Ok(Ok(answer)) => Some(answer.into_inner()),
        _ if settings.is_relay() => None,
        _ => Record::open(home, settings.etcd.as_ref()).ok()?.describe(run).await.ok()?,
    }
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

/// Ranks inherit the variable that holds them, whose name need not look like a secret's.
fn gateway_keys(job: &Value, description: &Description) -> String {
    let source = &job["serve"]["api_keys"];
    let in_variable = |name: &str| {
        let own = job["env"][name].as_str().map(String::from);
        own.or_else(|| description.env.get(name).cloned()).or_else(|| std::env::var(name).ok())
    };
    let in_file = || fs::read_to_string(source["file"].as_str()?).ok();
    source["variable"].as_str().and_then(in_variable).or_else(in_file).unwrap_or_default()
}

fn hide_variables(job: &mut Value) {
    for (name, value) in job.get_mut("env").and_then(Value::as_object_mut).into_iter().flatten() {
        if !TELLING.iter().any(|prefix| name.starts_with(prefix)) {
            *value = REMOVED.into();
        }
    }
    job.get_mut("roles")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
        .for_each(hide_variables);
}

/// Those of this machine.
fn daemon_logs(
    home: &Home,
    settings: &Settings,
    incident: &Incident,
) -> BTreeMap<String, VecDeque<String>> {
    let excerpt = |daemon: &str| {
        let (log, mut excerpt) = (fs::read(home.daemon_log(daemon)), Excerpt::default());
        for line in String::from_utf8_lossy(&log.unwrap_or_default()).lines() {
            let time = line.split_once(r#""time":""#).map_or(line, |(_, in_json)| in_json);
            excerpt.offer(line.into(), time, incident);
        }
        excerpt.lines
    };
    let nodes = settings.nodes().into_iter().map(|node| format!("node-{node}"));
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
