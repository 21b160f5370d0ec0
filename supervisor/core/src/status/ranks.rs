//! What each rank is doing, and who is waiting for whom. It is only shown, and decides nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use strum::{Display, EnumIter, EnumString, IntoStaticStr};

use crate::signal::Process;
use crate::verdict::{JobView, SeenRank};
use crate::{NodeName, Phase, Rank};

/// The shortest wait that is shown. Shorter ones are normal in a healthy ring.
const NOTABLE_WAIT: Duration = Duration::from_millis(500);
const MAX_AWAITED: usize = 16;

/// A rank as an operator sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RankStatus {
    /// The rank's number.
    pub rank: Rank,
    /// The name of its role, or `main` in a job without roles.
    pub role: String,
    /// The node that it is assigned to.
    pub node: NodeName,
    /// What it is doing.
    pub state: RankState,
    /// Its process id, while it is alive.
    pub pid: Option<u32>,
    /// The last step that it reported.
    pub step: Option<u64>,
    /// The most collectives that it has finished on one communicator. Unknown without counters.
    pub collectives: Option<u64>,
    /// By how many collectives the rank trails the foremost of its peers. Unknown without counters.
    pub lag: Option<u64>,
    /// How long the rank's peers have been waiting for it.
    pub late_for: Duration,
    /// The first few ranks that this one is waiting for.
    pub waits_for: Vec<Rank>,
    /// The total time that the rank has spent in collectives.
    pub waited: Duration,
}

/// What a rank is doing. It prints as, and parses from, the name that the API uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[derive(Display, EnumIter, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum RankState {
    /// The rank is not launched or not ready yet.
    Starting,
    /// The rank is working normally.
    Running,
    /// The rank is in a collective that does not finish.
    Waiting,
    /// The rank has not entered the collective in which its peers wait.
    Late,
    /// The rank is stopped, or gives no heartbeat.
    Silent,
    /// The rank's process has ended.
    Exited,
    /// The rank's node is not heard.
    #[default]
    Unknown,
}

impl JobView<'_> {
    pub(super) fn rank_statuses(&self, late: &[(SeenRank, Duration)]) -> Vec<RankStatus> {
        let known: BTreeMap<_, _> = self.known().map(|seen| (seen.rank, seen.process)).collect();
        let mut fronts = BTreeMap::new();
        for counters in known.values().flat_map(|process| &process.counters) {
            let front = fronts.entry(counters.communicator).or_default();
            *front = counters.entered.max(*front);
        }
        let statuses = self.job.ranks().map(|(rank, assigned)| {
            let process = known.get(&rank).copied();
            let live = process.filter(|it| it.is_alive());
            let late = late.iter().find(|(seen, _)| seen.rank == rank);
            let late_for = late.map_or(Duration::ZERO, |(_, waited)| *waited);
            let counters = live.into_iter().flat_map(|it| &it.counters);
            RankStatus {
                rank,
                role: self.job.spec.role_name(assigned.role).into(),
                node: assigned.node.clone(),
                state: self.rank_state(&assigned.node, process, late_for),
                pid: live.and_then(|it| it.pid),
                step: live.and_then(|it| it.step),
                collectives: live.filter(|it| !it.counters.is_empty()).map(Process::collectives),
                lag: counters.map(|it| fronts[&it.communicator] - it.entered).max(),
                late_for,
                waits_for: Vec::new(),
                waited: live.map(|it| it.waited).unwrap_or_default(),
            }
        });
        let mut statuses: Vec<_> = statuses.collect();
        let holds_up = |it: &&RankStatus| {
            !matches!(it.state, RankState::Starting | RankState::Running | RankState::Waiting)
        };
        let awaited: Vec<_> =
            statuses.iter().filter(holds_up).map(|it| it.rank).take(MAX_AWAITED).collect();
        for status in statuses.iter_mut().filter(|it| it.state == RankState::Waiting) {
            let own = known[&status.rank];
            let is_peer = |rank: &&Rank| known.get(rank).is_none_or(|it| may_await(own, it));
            status.waits_for = awaited.iter().filter(is_peer).copied().collect();
        }
        statuses
    }

    fn rank_state(&self, node: &NodeName, process: Option<&Process>, late: Duration) -> RankState {
        let suspect_after = self.job.spec.timeouts.silent / 2;
        let is_heard =
            self.nodes.report(node).is_some() && self.nodes.silence(self.now, node) < suspect_after;
        match process {
            _ if self.job.has_ended() => RankState::Exited,
            Some(it) if !it.is_alive() => RankState::Exited,
            _ if !is_heard => RankState::Unknown,
            Some(it) if it.stopped.is_some() || it.silence() >= suspect_after => RankState::Silent,
            None | Some(Process { pid: None, .. }) => RankState::Starting,
            Some(_) if late >= NOTABLE_WAIT => RankState::Late,
            Some(_) if self.job.phase == Phase::Launching => RankState::Starting,
            Some(it) if it.counters.iter().any(|at| at.is_waiting() && at.age >= NOTABLE_WAIT) => {
                RankState::Waiting
            }
            Some(_) => RankState::Running,
        }
    }
}

/// Whether `own` may be waiting for `other`. It is not if counters show that `other` is no part of
/// the communicator on which `own` waits.
fn may_await(own: &Process, other: &Process) -> bool {
    let is_shared = |communicator| other.counters.iter().any(|it| it.communicator == communicator);
    other.counters.is_empty()
        || own.counters.iter().any(|it| it.is_waiting() && is_shared(it.communicator))
}
