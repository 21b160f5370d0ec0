//! The documents that `--json` prints, declared anew so that a renamed field fails the tests.

use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
pub struct Status {
    pub controller: Option<Controller>,
    pub nodes: Vec<Node>,
    pub jobs: Vec<Job>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Controller {
    pub pid: u32,
    pub machine: String,
    pub term: u64,
    pub store_error: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Node {
    pub name: String,
    pub state: String,
    pub pid: u32,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Job {
    pub name: String,
    pub state: String,
    pub reason: Option<String>,
    pub epoch: u64,
    pub url: Option<String>,
    pub gateway_pid: Option<u32>,
    pub ranks: Vec<Rank>,
    pub checkpoint: Option<Checkpoint>,
    pub warnings: Vec<String>,
    #[serde(default)]
    pub signals: Vec<String>,
}

impl Job {
    /// The pids in the order of the ranks. It panics unless every rank is alive.
    #[track_caller]
    pub fn pids(&self) -> Vec<u32> {
        self.ranks.iter().map(|rank| rank.pid.expect("the rank lives")).collect()
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct Rank {
    pub rank: u32,
    pub role: String,
    pub node: String,
    pub pid: Option<u32>,
    pub step: Option<u64>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Checkpoint {
    pub step: u64,
    pub age_ms: u64,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Incident {
    pub id: u64,
    pub job: String,
    pub epoch: u64,
    pub kind: String,
    pub culprits: Vec<Culprit>,
    /// The first release does not print this field.
    #[serde(default)]
    pub children: Vec<Child>,
    /// Nor does it print this one.
    #[serde(default)]
    pub phases: Vec<PhaseTime>,
    pub detected_at: String,
    pub detected_after_ms: u64,
    pub recovered_at: Option<String>,
    /// The first release prints neither this field nor the next.
    pub outage_ms: Option<u64>,
    pub restarted: Option<bool>,
    pub action: String,
    pub evidence: Vec<String>,
}

impl Incident {
    /// The incident's kind, and each culprit's rank and pid.
    #[track_caller]
    pub fn blame(&self) -> (&str, Vec<(u32, u32)>) {
        let named = |culprit: &Culprit| culprit.rank.zip(culprit.pid).expect("a rank with its pid");
        (&self.kind, self.culprits.iter().map(named).collect())
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct PhaseTime {
    pub name: String,
    pub ms: u64,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Child {
    pub rank: u32,
    pub pid: u32,
    pub title: String,
    pub signal: Option<i32>,
    pub exit_code: Option<i32>,
    pub error: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Culprit {
    pub rank: Option<u32>,
    pub node: String,
    pub host: String,
    pub pid: Option<u32>,
}
