//! What an alert says, as a sentence and as JSON.

mod senders;
mod target;

use std::time::Duration;

use ringkeeper_core::Short;
use ringkeeper_proto::operator::{Incident, Job};
use serde::{Deserialize, Serialize};

pub(crate) use self::senders::AlertSenders;
pub use self::target::AlertTarget;
use crate::wall_time;

/// The version of the JSON that targets get.
const FORMAT: u32 = 1;

/// What an alert is about. The `on` key of an `[[alert]]` table lists these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[derive(strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum AlertEvent {
    /// An incident other than jitter has been recorded.
    Fault,
    /// Such an incident is over.
    Recovered,
    /// A rank paused, and went on before its timeout.
    Jitter,
    /// A job has failed for good.
    Failed,
    /// A job has finished its work.
    Succeeded,
    /// A job has been stopped on request.
    Stopped,
    /// The store has stopped taking commits.
    StoreDown,
    /// `supervisor alerts --test` is trying the target.
    #[serde(skip_deserializing)]
    Test,
    /// A job's ranks have been busy for `timeouts.idle` without making progress.
    NoProgress,
}

/// An alert that has been raised and has not left yet.
#[derive(Clone, Serialize)]
pub(crate) struct Alert {
    pub event: AlertEvent,
    at: String,
    job: Option<String>,
    run: Option<u64>,
    #[serde(skip)]
    reason: Option<String>,
    pub incident: Option<Incident>,
}

/// The JSON that a target gets.
#[derive(Serialize)]
struct AlertPayload {
    format: u32,
    /// The id is the same in every attempt, so that a receiver can recognise a repeat.
    id: String,
    text: String,
    machine: String,
    #[serde(flatten)]
    alert: Alert,
}

impl Alert {
    fn new(event: AlertEvent) -> Self {
        let at = wall_time().to_string();
        Self { event, at, job: None, run: None, reason: None, incident: None }
    }

    pub fn of_incident(event: AlertEvent, incident: &Incident) -> Self {
        let (job, run) = (Some(incident.job.clone()), Some(incident.run));
        Self { job, run, incident: Some(incident.clone()), ..Self::new(event) }
    }

    pub fn of_job(event: AlertEvent, job: &Job) -> Self {
        let reason = job.reason.clone();
        Self { job: Some(job.name.clone()), run: Some(job.run), reason, ..Self::new(event) }
    }

    pub fn of_store(error: String) -> Self {
        Self { reason: Some(error), ..Self::new(AlertEvent::StoreDown) }
    }

    fn payload(&self, machine: &str) -> AlertPayload {
        let subject = self.incident.as_ref().map(|incident| incident.id).or(self.run).unwrap_or(0);
        let id = format!("{}/{subject}/{}", self.event, self.at);
        let text = self.text(self.job.as_deref().unwrap_or(machine));
        AlertPayload { format: FORMAT, id, text, machine: machine.into(), alert: self.clone() }
    }

    fn text(&self, name: &str) -> String {
        let reason = self.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        match (self.event, &self.incident) {
            (AlertEvent::Recovered, Some(incident @ Incident { id, kind, .. })) => {
                let after = |millis| format!(" after {}", Short(Duration::from_millis(millis)));
                let outage = incident.outage_ms.or(incident.recovered_after_ms);
                let after = outage.map(after).unwrap_or_default();
                format!("{name} recovered{after} from incident {id}, {kind}")
            }
            (_, Some(Incident { id, kind, evidence, action, .. })) => {
                let what = evidence.first().map_or("", String::as_str);
                format!("{name} has incident {id}, {kind}: {what}. Action: {action}")
            }
            (AlertEvent::StoreDown, _) => {
                format!("the controller on {name} can start nothing{reason}")
            }
            (AlertEvent::NoProgress, _) => {
                format!("{name} has been busy for its `timeouts.idle` without making progress")
            }
            (AlertEvent::Test, _) => format!("a test of Ringkeeper's alerts from {name}"),
            (outcome, None) => format!("{name} {outcome}{reason}"),
        }
    }
}
