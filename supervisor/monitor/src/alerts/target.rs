//! A target for alerts, as one `[[alert]]` table gives it, and one attempt to deliver to it.

use std::error::Error;
use std::fmt;
use std::net::IpAddr;
use std::process::Stdio;
use std::time::Duration;

use reqwest::{StatusCode, Url, header, redirect};
use ringkeeper_host::Home;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::Deserialize;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::{Alert, AlertEvent, AlertPayload};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_EVENTS: [AlertEvent; 5] = [
    AlertEvent::Fault,
    AlertEvent::Recovered,
    AlertEvent::Failed,
    AlertEvent::StoreDown,
    AlertEvent::NoProgress,
];

/// A webhook, Slack channel or command that is sent alerts.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "AlertTable")]
pub struct AlertTarget {
    destination: Destination,
    /// The events that this target is told of.
    pub events: Vec<AlertEvent>,
}

#[derive(Clone, Debug, PartialEq)]
enum Destination {
    Webhook(Url),
    Slack(Url),
    /// A program and its arguments, so the list is never empty.
    Command(Vec<String>),
}

/// An `[[alert]]` table as it is written.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AlertTable {
    webhook: Option<String>,
    slack: Option<String>,
    command: Option<Vec<String>>,
    on: Option<Vec<AlertEvent>>,
}

type DeliveryResult = Result<(), DeliveryError>;

pub(super) struct DeliveryError {
    pub reason: String,
    /// Whether another attempt may succeed.
    pub is_transient: bool,
}

impl DeliveryError {
    fn transient(reason: impl fmt::Display) -> Self {
        Self { reason: reason.to_string(), is_transient: true }
    }
}

impl TryFrom<AlertTable> for AlertTarget {
    type Error = &'static str;

    fn try_from(table: AlertTable) -> Result<Self, Self::Error> {
        let url = |text: String| {
            let url = Url::parse(&text).ok().filter(|it| matches!(it.scheme(), "http" | "https"));
            url.ok_or("a webhook is a URL that starts with http:// or https://")
        };
        let destination = match (table.webhook, table.slack, table.command) {
            (Some(text), None, None) => Destination::Webhook(url(text)?),
            (None, Some(text), None) => Destination::Slack(url(text)?),
            (None, None, Some(words)) if !words.is_empty() => Destination::Command(words),
            (None, None, Some(_)) => return Err("a `command` is a program and its arguments"),
            _ => return Err("each [[alert]] takes one of `webhook`, `slack` and `command`"),
        };
        Ok(Self { destination, events: table.on.unwrap_or(DEFAULT_EVENTS.into()) })
    }
}

/// Names the target without the URL's path or the command's arguments, which may hold secrets.
impl fmt::Display for AlertTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.destination {
            Destination::Webhook(url) => {
                write!(f, "webhook {}", url.origin().ascii_serialization())
            }
            Destination::Slack(url) => write!(f, "slack {}", url.origin().ascii_serialization()),
            Destination::Command(words) => write!(f, "command {}", words[0]),
        }
    }
}

impl AlertTarget {
    /// Sends a `test` alert, once.
    pub async fn test(&self, home: &Home, machine: &str) -> Result<(), String> {
        let payload = Alert::new(AlertEvent::Test).payload(machine);
        self.deliver(&payload, home).await.map_err(|failure| failure.reason)
    }

    pub(crate) fn url(&self) -> Option<String> {
        match &self.destination {
            Destination::Webhook(url) | Destination::Slack(url) => Some(url.to_string()),
            Destination::Command(_) => None,
        }
    }

    pub(super) async fn deliver(&self, payload: &AlertPayload, home: &Home) -> DeliveryResult {
        let json = serde_json::to_string(payload).expect("it has only text keys");
        let attempt = async {
            match &self.destination {
                Destination::Webhook(url) => post(url, json).await,
                Destination::Slack(url) => post(url, for_slack(&payload.text)).await,
                Destination::Command(words) => execute(words, json, &payload.text, home).await,
            }
        };
        let too_late = format!("no answer in {} s", REQUEST_TIMEOUT.as_secs());
        timeout(REQUEST_TIMEOUT, attempt).await.map_err(|_| DeliveryError::transient(too_late))?
    }
}

/// Slack's JSON for a message, escaped so that a job's name cannot become a link or a mention.
fn for_slack(text: &str) -> String {
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    serde_json::json!({ "text": text, "mrkdwn": false }).to_string()
}

async fn post(url: &Url, json: String) -> DeliveryResult {
    #[allow(deprecated, reason = "the alternative, aws-lc, is a long C build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut client = reqwest::Client::builder().redirect(redirect::Policy::none());
    if url.scheme() == "http" {
        // Plain HTTP must work on a machine that has no certificates.
        client = client.tls_certs_only([]);
    }
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    if host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()) {
        client = client.no_proxy();
    }
    let request = client.build().map_err(root_cause)?.post(url.clone());
    let request = request.header(header::CONTENT_TYPE, "application/json").body(json);
    let status = request.send().await.map_err(root_cause)?.status();
    let is_transient = status.is_server_error()
        || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status);
    let failure = || DeliveryError { reason: format!("it answered {status}"), is_transient };
    status.is_success().then_some(()).ok_or_else(failure)
}

fn root_cause(error: reqwest::Error) -> DeliveryError {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Error), |&cause| cause.source());
    DeliveryError::transient(causes.last().unwrap_or(&error))
}

async fn execute(words: &[String], json: String, text: &str, home: &Home) -> DeliveryResult {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).current_dir(home.root()).process_group(0);
    command.env("RINGKEEPER_ALERT", text.replace('\0', " "));
    // The output is discarded, since it may hold secrets and our log goes into bug reports.
    let child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    let ProcessGroup(child) = &mut ProcessGroup(child.map_err(DeliveryError::transient)?);
    if let Some(mut input) = child.stdin.take() {
        // The command is free not to read its input.
        let _ = input.write_all((json + "\n").as_bytes()).await;
    }
    let status = child.wait().await.map_err(DeliveryError::transient)?;
    let failure = || DeliveryError::transient(format!("it ended with {status}"));
    status.success().then_some(()).ok_or_else(failure)
}

/// A running command. Dropping it kills the command and all that the command started.
struct ProcessGroup(Child);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        if let Some(leader) = self.0.id().and_then(|pid| Pid::from_raw(pid as i32)) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}
