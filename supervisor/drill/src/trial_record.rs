//! What the drill did, and what it then saw. Times are on its own clock, from its start.

use std::fmt;
use std::time::Duration;

use ringkeeper_client::HasState;
use ringkeeper_core::{IncidentOutcome, Kind};
use ringkeeper_proto::operator::Incident;
use serde::Serialize;

use crate::Fault;

/// What a fault hit: a rank, or else a node or a daemon on it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Target {
    /// The rank's number, if a rank was hit.
    pub rank: Option<u32>,
    /// The node's name.
    pub node: String,
    /// The node's host name, as the fault's task found it there.
    pub host: String,
    /// The pid of the process that was hit, if a single one was.
    pub pid: Option<u32>,
}

/// A verdict that the supervisor must give.
#[derive(Clone, Debug)]
pub(crate) struct ExpectedVerdict {
    /// When the fault took effect.
    pub at: Duration,
    /// The job's timeout that applies to the fault.
    pub within: Duration,
    /// The verdict may be of any of these kinds.
    pub kinds: Vec<Kind>,
    /// The verdict must name all of these.
    pub culprits: Vec<Target>,
}

/// What a fault excuses.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tolerance {
    pub restart: bool,
    pub broken_streams: bool,
    /// Nodes that no evidence could tell from the culprit's.
    pub suspects: Vec<String>,
    /// Whether a verdict of any kind may name the suspects.
    pub any_kind: bool,
    /// How much later verdicts may come, because a daemon that gives or carries them was hit.
    pub delay: Duration,
    /// Whether a rank need not be named if the verdict on another fault has replaced it.
    pub one_verdict: bool,
}

/// An incident, and when the drill heard of it.
#[derive(Clone, Debug)]
pub(crate) struct ObservedIncident {
    pub at: Duration,
    /// When the incident's culprits last changed.
    pub blamed_at: Duration,
    /// When the supervisor stopped waiting for the fault to clear, if it did wait.
    pub waited_until: Option<Duration>,
    pub incident: Incident,
}

impl ObservedIncident {
    /// Whether the incident ends an epoch, or will unless it clears. Others are only recorded.
    pub fn is_verdict(&self) -> bool {
        !matches!(
            self.incident.state(),
            Some(Kind::Jitter | Kind::Unreachable | Kind::Straggler | Kind::GatewayFailed)
        ) && self.incident.outcome.parse() != Ok(IncidentOutcome::Cleared)
    }

    /// Whether the fault is being given time to clear.
    pub fn is_awaited(&self) -> bool {
        self.incident.outcome.parse() == Ok(IncidentOutcome::Waiting)
    }
}

impl ExpectedVerdict {
    /// Whether the incident is of a kind that this verdict may be.
    pub fn allows_kind_of(&self, incident: &Incident) -> bool {
        self.kinds.iter().any(|kind| incident.is(*kind))
    }
}

/// All that was seen over a stretch of time.
#[derive(Clone, Debug, Default)]
pub(crate) struct Observations {
    pub incidents: Vec<ObservedIncident>,
    /// Wrong sums, and answers that were lost or had the wrong text.
    pub wrong_results: Vec<String>,
    pub broken_streams: u32,
}

/// What became of the job after a fault.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum JobResult {
    /// The job runs and makes progress, or has finished its work.
    #[default]
    Continued,
    /// The job has ended, for the reason that the supervisor gives.
    Ended(String),
    /// The job hangs. The text says what the drill waited for in vain.
    Hung(String),
}

/// The record of one fault, from its injection to the job's recovery.
#[derive(Clone, Debug, Default)]
pub(crate) struct Trial {
    pub fault: Fault,
    pub target: Target,
    pub injected_at: Duration,
    /// What a storm did, and on which node, in order.
    pub hits: Vec<(String, String)>,
    pub expected: Vec<ExpectedVerdict>,
    /// The verdicts that would be right, but need not come.
    pub permitted: Vec<ExpectedVerdict>,
    /// The job's `restart.patience` when the fault was injected.
    pub restart_patience: Duration,
    pub tolerance: Tolerance,
    pub observed: Observations,
    /// When the job's status first showed trouble.
    pub seen_at: Option<Duration>,
    /// When the job was said to run again, or a harmless fault was over.
    pub restored_at: Option<Duration>,
    /// When the first step or token came after that.
    pub running_at: Option<Duration>,
    pub closed_at: Duration,
    pub restarted: bool,
    pub result: JobResult,
    /// The pids of the job's ranks and gateway at the end.
    pub final_pids: Vec<u32>,
    pub orphans: Vec<u32>,
    /// Why the fault was not the one that was meant, so that passing would prove nothing.
    pub inconclusive: Option<String>,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rank {
            Some(rank) => write!(f, "rank {rank} on {}", self.node)?,
            None => f.write_str(&self.node)?,
        }
        self.pid.map_or(Ok(()), |pid| write!(f, ", pid {pid}"))
    }
}
