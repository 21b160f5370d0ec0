//! Jobs and nodes as an operator sees them.

mod ranks;
mod signals;

use std::collections::BTreeSet;
use std::time::Duration;

use serde::Serialize;
use strum::{Display, EnumIter, EnumString, IntoStaticStr};

pub use self::ranks::{RankState, RankStatus};
pub use self::signals::SignalSource;
use crate::nodes::{MAX_REPORT_AGE, Nodes};
use crate::signal::Checkpoint;
use crate::verdict::{JobView, SeenRank, laggards};
use crate::{
    Epoch, Incident, Job, Member, NodeName, Outcome, Part, Phase, RunId, Short, transport,
};

const ENDING: &str = "its processes are ending";

/// A run as an operator sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobStatus {
    /// The run's number.
    pub run: RunId,
    /// The job's name.
    pub name: String,
    /// What the run is doing.
    pub state: JobState,
    /// Why the run waits, or why it ended.
    pub reason: Option<String>,
    /// Whether the run's processes are being ended, after which its state is final.
    pub is_ending: bool,
    /// For how much longer the run's verdicts are suspended.
    pub held_for: Option<Duration>,
    /// How long after its start a fault that can clear would restart the run.
    pub patience: Duration,
    /// The present epoch.
    pub epoch: Epoch,
    /// The gateway's URL, until the run ends.
    pub url: Option<String>,
    /// The gateway's process id, while it is alive.
    pub gateway_pid: Option<u32>,
    /// The status of each rank.
    pub ranks: Vec<RankStatus>,
    /// The start of an engine that is under way.
    pub start: Option<crate::StartProgress>,
    /// The phases of the engine's last start, which may be that of an earlier run.
    pub last_start: Vec<crate::PhaseTime>,
    /// The newest checkpoint.
    pub checkpoint: Option<Checkpoint>,
    /// Problems that are not faults. A warning's text stays the same for as long as it holds.
    pub warnings: Vec<String>,
    /// Whether the ranks have been busy for `timeouts.idle`, and have made no progress since.
    pub lacks_progress: bool,
    /// The signals that the live ranks give.
    pub signals: Vec<SignalSource>,
}

/// What a run is doing. It prints as, and parses from, the name that the API uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[derive(Display, EnumIter, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum JobState {
    /// The ranks are starting, and no fault is open.
    Starting,
    /// The job is up.
    Running,
    /// The ranks are restarting after a fault.
    Recovering,
    /// The job is waiting for something, which the status's reason names.
    Waiting,
    /// The run ended because its ranks finished.
    Succeeded,
    /// The run ended because recovery was given up.
    Failed,
    /// The run was stopped on request.
    Stopped,
}

/// A node as an operator sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeStatus {
    /// The node's name.
    pub name: NodeName,
    /// The host name of its machine.
    pub host: String,
    /// The process id of its daemon.
    pub pid: u32,
    /// Its IP address on the ring's network.
    pub address: String,
    /// Whether it can take jobs.
    pub state: NodeState,
    /// Why the node is in quarantine.
    pub reason: Option<String>,
    /// Its GPUs.
    pub gpus: Vec<String>,
    /// Whether its machine's owner has forbidden drills.
    pub forbids_drills: bool,
}

/// Whether a node can take jobs. It prints as, and parses from, the name that the API uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[derive(Display, EnumIter, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum NodeState {
    /// The node can take any job.
    Ready,
    /// The node only stands in for nodes that a job has lost.
    Spare,
    /// The node was told to drain, and still has processes.
    Draining,
    /// The node was told to drain, and has no processes left.
    Drained,
    /// The node is avoided because of its faults.
    Quarantined,
    /// The controller does not hear the node, but its peers do.
    Unreachable,
    /// Nobody hears the node.
    Lost,
}

impl JobState {
    /// Whether the run has ended for good.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Stopped)
    }
}

impl JobStatus {
    /// Corrects a stored status by the draft. Ranks are ended without waiting for the store, and a
    /// job without them must not show as running.
    pub(crate) fn amended_by(self, draft: &Job) -> Self {
        match self.state {
            JobState::Running if draft.is_over() => Self {
                state: JobState::Waiting,
                reason: Some(ENDING.into()),
                is_ending: true,
                ..self
            },
            JobState::Running if !draft.open.is_empty() => {
                Self { state: JobState::Recovering, ..self }
            }
            _ => self,
        }
    }
}

impl Nodes {
    pub(crate) fn status(&self, now: Duration, member: &Member) -> NodeStatus {
        /// How recent a report must be for its node to show as heard.
        const MAX_REPORT_AGE: Duration = Duration::from_secs(2);
        let Member { name, host, pid, address, is_drained, quarantine, .. } = member.clone();
        let report = self.report(&name);
        let unkillable = report.and_then(|report| report.unkillable);
        let reason =
            unkillable.map(|pid| format!("even SIGKILL does not end pid {pid}")).or(quarantine);
        let state = match report.filter(|_| self.silence(now, &name) < MAX_REPORT_AGE) {
            None if self.witness(now, &name, MAX_REPORT_AGE / 2).is_some() => {
                NodeState::Unreachable
            }
            None => NodeState::Lost,
            Some(it) if is_drained && it.processes.values().any(|it| it.is_alive()) => {
                NodeState::Draining
            }
            Some(_) if is_drained => NodeState::Drained,
            Some(_) if reason.is_some() => NodeState::Quarantined,
            Some(report) if report.is_spare => NodeState::Spare,
            Some(_) => NodeState::Ready,
        };
        let gpus = report.map(|report| report.gpus.clone()).unwrap_or_default();
        let forbids_drills = report.is_some_and(|report| report.forbids_drills);
        NodeStatus { name, host, pid, address, state, reason, gpus, forbids_drills }
    }
}

impl JobView<'_> {
    pub(crate) fn status(&self, held_for: Option<Duration>) -> JobStatus {
        let job = self.job;
        let live = |part, assigned: &crate::job::Assignment| {
            self.nodes.process(&assigned.node, job.slot(part, assigned)).filter(|it| it.is_alive())
        };
        let late: Vec<_> = laggards(self).into_iter().map(|it| (it.seen, it.waited)).collect();
        let (state, reason) = self.state();
        JobStatus {
            run: job.run,
            name: job.spec.name.clone(),
            state,
            reason,
            is_ending: matches!(job.phase, Phase::Ending(_)),
            held_for,
            patience: job.patience(),
            epoch: job.epoch,
            url: job.url.filter(|_| !job.has_ended()).map(String::from),
            gateway_pid: job.gateway.as_ref().and_then(|it| live(Part::Gateway, it)?.pid),
            ranks: self.rank_statuses(&late),
            start: self.start_progress(),
            last_start: job.starts.last.clone(),
            checkpoint: self.newest_checkpoint(),
            warnings: self.warnings(&late),
            lacks_progress: self.lacks_progress(),
            signals: self.signals(),
        }
    }

    fn lacks_progress(&self) -> bool {
        self.job.lacks_progress && !self.job.is_over()
    }

    fn warnings(&self, late: &[(SeenRank, Duration)]) -> Vec<String> {
        const LONG_WAIT: Duration = Duration::from_secs(5);
        let late = late.iter().filter(|(_, waited)| *waited >= LONG_WAIT).map(|(seen, _)| {
            format!("the ring has waited over {} for {}", Short(LONG_WAIT), self.culprit(*seen))
        });
        let holdups = self.job.nodes().filter_map(|node| {
            Some(format!("node {node} {}", self.nodes.report(node)?.holdups.get(&self.job.run)?))
        });
        let findings = self.known().flat_map(|seen| {
            seen.process.warnings.iter().map(move |it| format!("node {}: {it}", seen.assigned.node))
        });
        let busy =
            self.job.spec.timeouts.idle_limit().filter(|_| self.lacks_progress()).map(|it| {
                format!(
                    "the ranks have been busy for over {} without progress (`timeouts.idle`)",
                    Short(it)
                )
            });
        late.chain(busy)
            .chain(holdups)
            .chain(findings.collect::<BTreeSet<_>>())
            .chain(self.uncounted_warning())
            .chain(transport::warning(&self.job.plan.roster))
            .collect()
    }

    pub(crate) fn newest_checkpoint(&self) -> Option<Checkpoint> {
        let reported = self.known().filter_map(|seen| seen.process.sdk.as_ref()?.checkpoint);
        reported.max_by_key(|checkpoint| checkpoint.at.0).or(self.job.checkpoint)
    }

    fn state(&self) -> (JobState, Option<String>) {
        let under_way =
            if self.job.open.is_empty() { JobState::Starting } else { JobState::Recovering };
        let awaited = self.job.awaited.first().map(|Incident { id, kind, .. }| {
            format!("incident {id}, {kind}, has up to {} to clear", Short(self.job.patience()))
        });
        let outage = self.job.gateway_outage.as_ref().filter(|it| !it.failed_starts.is_empty());
        let no_gateway = outage.map(|it| {
            format!("its gateway cannot start; see `supervisor incidents {}`", it.incident.id)
        });
        match (&self.job.phase, awaited.or(no_gateway).or_else(|| self.waiting_for())) {
            (Phase::Ended(Outcome::Succeeded), _) => (JobState::Succeeded, None),
            (Phase::Ended(Outcome::Failed(why)), _) => (JobState::Failed, Some(why.clone())),
            (Phase::Ended(Outcome::Stopped(why)), _) => (JobState::Stopped, Some(why.clone())),
            // A final state promises that its processes are gone.
            (Phase::Ending(_), _) => (JobState::Waiting, Some(ENDING.into())),
            // A controller that has only just started has yet to hear its nodes.
            (Phase::Waiting(_), _) if self.job.epoch == Epoch(0) && self.now < MAX_REPORT_AGE => {
                (under_way, None)
            }
            (Phase::Waiting(why) | Phase::Vacating(why), _) => {
                (JobState::Waiting, Some(why.clone()))
            }
            (_, Some(why)) => (JobState::Waiting, Some(why)),
            (Phase::Running, None) => (JobState::Running, None),
            (_, None) => (under_way, None),
        }
    }
}
