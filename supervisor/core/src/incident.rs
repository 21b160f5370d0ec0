//! The stored record of a verdict, its evidence and the recovery.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use strum::{Display, EnumIter, EnumString, IntoStaticStr};

use crate::verdict::Verdict;
use crate::{Epoch, Job, NodeName, Rank, RunId, WallTime};

/// The record of one fault: who is to blame, the evidence, and what was done.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
// `remote` makes serde derive inherent functions, which the trait implementations below wrap.
#[serde(remote = "Self")]
pub struct Incident {
    /// The incident's number, which is unique in the cluster.
    pub id: u64,
    /// The run that had the fault.
    pub run: RunId,
    /// The name of the run's job.
    pub job: String,
    /// The epoch in which the fault happened.
    pub epoch: Epoch,
    /// The kind of fault.
    pub kind: Kind,
    /// The ranks or nodes to blame. Empty if the evidence points to none.
    pub culprits: Vec<Culprit>,
    /// Lines for a person. The first says what happened, and the rest support it.
    pub evidence: Vec<String>,
    /// The processes that NCCL's RAS named.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ras_suspects: Vec<crate::signal::Suspect>,
    /// The phases of the engine's start that ended the outage.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub phases: Vec<crate::PhaseTime>,
    /// What was done about the fault, in words for a person. Code asks `outcome` instead.
    pub action: String,
    /// What was done about the fault.
    #[serde(skip_deserializing)]
    pub outcome: IncidentOutcome,
    /// When the verdict was given.
    pub detected_at: WallTime,
    /// The time from the fault's first sign, as its observer saw it, to the verdict.
    pub detected_after: Duration,
    /// When the job last made progress before the fault. `None` unless the fault interrupted it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outage_began: Option<WallTime>,
    /// When the job made progress again, or a fault that did not interrupt it ended.
    pub recovered_at: Option<WallTime>,
    /// The time from the verdict to the recovery. Unknown if another controller gave the verdict.
    pub recovered_after: Option<Duration>,
}

/// What the controller did about an incident's fault.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
#[derive(Display, EnumIter, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum IncidentOutcome {
    /// The fault cleared by itself in time, so nothing was done.
    Cleared,
    /// The job goes on while the fault lasts, so nothing was done.
    Tolerated,
    /// A new epoch began, in which ranks restart or re-form their ring, or wait for nodes.
    #[default]
    Restarted,
    /// The job was stopped for good.
    Stopped,
    /// The fault may still clear, and is being given `restart.patience` to do so.
    Waiting,
}

impl IncidentOutcome {
    /// Whether the fault ended the job's epoch. Other incidents are only recorded.
    pub fn interrupts(self) -> bool {
        matches!(self, Self::Restarted | Self::Stopped)
    }

    /// The outcome of an incident that release 0.1.0 recorded, which has only its `action`. This is
    /// only for migrating such incidents where they are loaded.
    pub fn from_legacy_action(action: &str) -> Self {
        match action.split_once(": ") {
            Some(("none", "it cleared in time")) => Self::Cleared,
            Some(("none", _)) => Self::Tolerated,
            Some(("stop the job", _)) => Self::Stopped,
            _ => Self::Restarted,
        }
    }
}

impl Incident {
    /// The time from the last progress before the fault to the first after it, once that has come.
    /// It is taken from the time of day, since two controllers may have seen its two ends.
    pub fn outage(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.recovered_at?.0.saturating_sub(self.outage_began?.0)))
    }

    /// Whether this is the record of the fault that `verdict` names.
    pub(crate) fn records(&self, verdict: &Verdict) -> bool {
        self.kind == verdict.kind && self.culprits == verdict.culprits
    }

    /// Replaces the evidence by that of a later verdict on the same fault.
    pub(crate) fn take_evidence(&mut self, verdict: &Verdict) {
        self.evidence.clone_from(&verdict.evidence);
        self.ras_suspects.clone_from(&verdict.ras_suspects);
    }

    /// Notes that nothing was done about the fault, and why.
    pub(crate) fn without_action(self, outcome: IncidentOutcome, why: &str) -> Self {
        Self { outcome, action: format!("none: {why}"), ..self }
    }
}

impl Serialize for Incident {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, serializer)
    }
}

/// Loading migrates an incident that was stored without an outcome.
impl<'de> Deserialize<'de> for Incident {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Stored {
            outcome: Option<IncidentOutcome>,
            #[serde(flatten, with = "Incident")]
            rest: Incident,
        }
        let Stored { outcome, rest } = Stored::deserialize(deserializer)?;
        let outcome = outcome.unwrap_or_else(|| IncidentOutcome::from_legacy_action(&rest.action));
        Ok(Self { outcome, ..rest })
    }
}

/// A rank or a node that an incident blames.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Culprit {
    /// The rank. `None` if the node itself, or a setup command or gateway on it, is blamed.
    pub rank: Option<Rank>,
    /// The node that the culprit is on.
    pub node: NodeName,
    /// The host name of that node's machine.
    pub host: String,
    /// The culprit's process id, if it had a process.
    pub pid: Option<u32>,
    /// The rank's child process that died first or froze. `None` if the rank's own process did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub child: Option<Child>,
}

/// A descendant of a rank's process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Child {
    /// The child's process id.
    pub pid: u32,
    /// The first word of the child's command line. An older node leaves it empty.
    pub title: String,
    /// The signal that killed the child.
    pub signal: Option<i32>,
    /// The code that the child exited with.
    pub exit_code: Option<i32>,
    /// The line of output that states the child's exception.
    pub error: Option<String>,
}

/// The kind of fault that an incident records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[derive(Display, EnumIter, EnumString, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Kind {
    /// A rank, or a child that it needs, ended.
    RankExited,
    /// A rank was stopped, or gave no heartbeat, for `timeouts.silent`.
    RankFrozen,
    /// A live rank did not enter the collective in which its peers wait.
    RankStuck,
    /// Ranks entered different collectives, or cannot form a ring together.
    Mismatch,
    /// Neither the controller nor any peer hears a node, or it came back without its ranks.
    NodeLost,
    /// Two live nodes of the ring cannot reach each other.
    LinkDown,
    /// A rank's GPU needs a reset.
    GpuFault,
    /// A node has less memory available than the job's `memory.floor`.
    MemoryPressure,
    /// The job makes no progress, and no one rank is to blame.
    JobStalled,
    /// A rank, a setup command or the gateway could not start, or was not ready in time.
    StartFailed,
    /// The controller does not hear a node that is alive. The job goes on.
    Unreachable,
    /// One rank keeps the others waiting again and again.
    Straggler,
    /// A pause that cleared before its timeout.
    Jitter,
    /// An engine lives, but answers every request with garbage.
    EngineCorrupt,
    /// A gateway died, froze or cannot start again. The ranks go on.
    GatewayFailed,
}

impl fmt::Display for Culprit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rank {
            Some(rank) => write!(f, "rank {rank} (")?,
            None => write!(f, "node {} (", self.node)?,
        }
        write!(f, "host {}", self.host)?;
        if let Some(pid) = self.pid {
            write!(f, ", pid {pid}")?;
        }
        f.write_str(")")
    }
}

impl fmt::Display for Child {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.title.as_str() {
            "" => write!(f, "pid {}", self.pid),
            title => write!(f, "pid {} ({title})", self.pid),
        }
    }
}

/// Numbers incidents, and holds those that the store does not have yet.
#[derive(Debug)]
pub(crate) struct PendingIncidents {
    pub last_id: u64,
    pub unsaved: BTreeMap<u64, Incident>,
}

impl PendingIncidents {
    /// How many wait for a store that is down before the oldest is dropped.
    const MAX_UNSAVED: usize = 1000;

    pub fn create(&mut self, job: &Job, verdict: Verdict, at: WallTime) -> Incident {
        self.last_id += 1;
        Incident {
            id: self.last_id,
            run: job.run,
            job: job.spec.name.clone(),
            epoch: job.epoch,
            kind: verdict.kind,
            culprits: verdict.culprits,
            evidence: verdict.evidence,
            ras_suspects: verdict.ras_suspects,
            phases: Vec::new(),
            action: String::new(),
            outcome: IncidentOutcome::Restarted,
            detected_at: at,
            detected_after: verdict.age,
            outage_began: None,
            recovered_at: None,
            recovered_after: None,
        }
    }

    pub fn close(&mut self, incident: Incident, at: WallTime, after: Option<Duration>) {
        self.record(Incident { recovered_at: Some(at), recovered_after: after, ..incident });
    }

    pub fn record(&mut self, incident: Incident) {
        self.unsaved.insert(incident.id, incident);
        if self.unsaved.len() > Self::MAX_UNSAVED {
            self.unsaved.pop_first();
        }
    }
}
