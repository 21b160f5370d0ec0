//! Jobs and nodes as an operator sees them.

use std::fmt;

use serde::Serialize;

use crate::nodes::FRESH;
use crate::signal::Checkpoint;
use crate::verdict::Scene;
use crate::{Epoch, NodeName, Outcome, Part, Phase, Rank, RunId};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobStatus {
    pub run: RunId,
    pub name: String,
    pub state: JobState,
    /// Why it waits, or why it ended.
    pub reason: Option<String>,
    /// Its processes are being ended, after which its state is final.
    pub is_ending: bool,
    pub epoch: Epoch,
    pub url: Option<String>,
    pub gateway_pid: Option<u32>,
    pub ranks: Vec<RankStatus>,
    pub checkpoint: Option<Checkpoint>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    Starting,
    Running,
    Recovering,
    Waiting,
    Succeeded,
    Failed,
    Stopped,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RankStatus {
    pub rank: Rank,
    pub node: NodeName,
    /// While it lives.
    pub pid: Option<u32>,
    pub step: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeStatus {
    pub name: NodeName,
    pub host: String,
    pub pid: u32,
    pub state: NodeState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeState {
    Ready,
    Silent,
}

impl fmt::Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for NodeState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Scene<'_> {
    pub(crate) fn status(&self) -> JobStatus {
        let job = self.job;
        let live = |part, seat: &crate::job::Seat| {
            self.nodes.process(&seat.node, job.slot(part, seat)).filter(|it| it.is_alive())
        };
        let ranks = job.seats().map(|(rank, seat)| {
            let process = live(Part::Rank(rank), seat);
            let (pid, step) = process.map_or((None, None), |it| (it.pid, it.step));
            RankStatus { rank, node: seat.node.clone(), pid, step }
        });
        let (state, reason) = self.state();
        JobStatus {
            run: job.run,
            name: job.spec.name.clone(),
            state,
            reason,
            is_ending: matches!(job.phase, Phase::Ending(_)),
            epoch: job.epoch,
            url: job.url.clone().filter(|_| !job.has_ended()),
            gateway_pid: job.gateway.as_ref().and_then(|seat| live(Part::Gateway, seat)?.pid),
            ranks: ranks.collect(),
            checkpoint: self.newest_checkpoint(),
        }
    }

    pub(crate) fn newest_checkpoint(&self) -> Option<Checkpoint> {
        let reported = self.known().filter_map(|seen| seen.process.sdk.as_ref()?.checkpoint);
        reported.max_by_key(|checkpoint| checkpoint.at.0).or(self.job.checkpoint)
    }

    fn state(&self) -> (JobState, Option<String>) {
        let under_way =
            if self.job.open.is_empty() { JobState::Starting } else { JobState::Recovering };
        match (&self.job.phase, self.waiting_for()) {
            (Phase::Ended(Outcome::Succeeded), _) => (JobState::Succeeded, None),
            (Phase::Ended(Outcome::Failed(why)), _) => (JobState::Failed, Some(why.clone())),
            (Phase::Ended(Outcome::Stopped(why)), _) => (JobState::Stopped, Some(why.clone())),
            // A final state promises that its processes are gone.
            (Phase::Ending(_), _) => (JobState::Waiting, Some("its processes are ending".into())),
            // A controller that has only just started has yet to hear its nodes.
            (Phase::Waiting(_), _) if self.job.epoch == Epoch(0) && self.now < FRESH => {
                (under_way, None)
            }
            (Phase::Waiting(why), _) => (JobState::Waiting, Some(why.clone())),
            (_, Some(why)) => (JobState::Waiting, Some(why)),
            (Phase::Running, None) => (JobState::Running, None),
            (_, None) => (under_way, None),
        }
    }
}
