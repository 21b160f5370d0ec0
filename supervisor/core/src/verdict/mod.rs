//! Decides what the signals from one epoch mean.
//!
//! The detectors run in order of cause: a dead rank explains its peers' waiting, never the reverse.

mod alarm;
mod collective;
mod corruption;
mod departure;
mod evidence;
mod exit;
mod failure;
mod frozen;
mod idle;
mod link;
mod mismatch;
mod node;
mod notes;
mod ras;
mod rendezvous;
mod start;
mod waits;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::time::Duration;

pub(crate) use collective::laggards;
pub(crate) use exit::blame_failures;
pub(crate) use failure::Failure;
pub(crate) use idle::is_busy_without_progress;
pub(crate) use node::unreachable;
pub(crate) use ras::RasPlanner;
pub use ras::RasQuery;
pub(crate) use rendezvous::RendezvousTimer;
pub(crate) use start::not_started;

use crate::job::Assignment;
use crate::nodes::Nodes;
use crate::signal::{Corruption, Process, Sdk, Stall};
use crate::{Culprit, Job, Kind, NodeName, Part, Phase, Rank, Slot};

/// A fault that has been detected, with its culprits and evidence.
#[derive(Clone, Debug)]
pub(crate) struct Verdict {
    pub kind: Kind,
    pub culprits: Vec<Culprit>,
    pub evidence: Vec<String>,
    pub ras_suspects: Vec<crate::signal::Suspect>,
    /// The time since the fault's first sign.
    pub age: Duration,
    /// Whether a restart would only fail in the same way.
    pub is_permanent: bool,
    /// Whether the ranks hang outside any collective, where aborting the ring would not reach them.
    pub needs_new_ranks: bool,
    /// The nodes that the fault shows to be unfit for any job.
    pub unfit: Vec<NodeName>,
}

impl Verdict {
    pub fn new(kind: Kind, age: Duration) -> Self {
        let (culprits, evidence, ras_suspects, is_permanent, needs_new_ranks, unfit) =
            Default::default();
        Self { kind, culprits, evidence, ras_suspects, age, is_permanent, needs_new_ranks, unfit }
    }

    /// Names a culprit, and what it did.
    pub fn blame(&mut self, culprit: Culprit, detail: impl Display) {
        self.evidence.push(format!("{culprit} {detail}"));
        self.culprits.push(culprit);
    }

    /// Names a node, and with it each of the job's ranks there.
    fn blame_node(&mut self, view: &JobView, node: &NodeName, detail: impl Display) {
        self.evidence.push(format!("{} {detail}", view.nodes.culprit(node, None, None)));
        for (rank, assigned) in view.job.ranks().filter(|(_, assigned)| assigned.node == *node) {
            let process = view.nodes.process(node, view.job.slot(Part::Rank(rank), assigned));
            self.culprits.push(view.nodes.culprit(node, Some(rank), process.and_then(|it| it.pid)));
        }
    }

    fn if_anyone_is_blamed(self) -> Option<Self> {
        (!self.culprits.is_empty()).then_some(self)
    }
}

/// A read-only view of one epoch of one job, joined with what its nodes have reported.
pub(crate) struct JobView<'a> {
    pub job: &'a Job,
    pub nodes: &'a Nodes,
    pub now: Duration,
    /// How long this phase has been watched. No wait counts for longer.
    pub watched: Duration,
    /// The time since the last step or finished collective, or `watched` if that is shorter.
    pub since_progress: Duration,
    /// The time since a rank first said that the ring broke.
    pub broken_for: Option<Duration>,
    /// How long ranks have waited in `init_process_group` with no other arriving.
    pub rendezvous_for: Option<Duration>,
    /// What the gateway says of this epoch's engine.
    pub stall: Option<Stall>,
    /// The gateway's proof that this epoch's engine is corrupt.
    pub corruption: Option<Corruption>,
    /// Whether the timeouts of hangs are cut short, to find a verdict that is about to come.
    pub looks_ahead: bool,
}

/// A rank that its node has reported.
#[derive(Clone, Copy)]
pub(crate) struct SeenRank<'a> {
    pub rank: Rank,
    pub assigned: &'a Assignment,
    pub slot: Slot,
    pub process: &'a Process,
}

impl SeenRank<'_> {
    /// A line of evidence, if the rank's node ended it while it had no controller.
    pub fn abandonment(self) -> Option<String> {
        let (node, reason) = (&self.assigned.node, &self.process.abandoned.as_ref()?.reason);
        Some(format!("with no controller, node {node} ended its ranks: {reason}"))
    }
}

impl<'a> JobView<'a> {
    pub fn judge(&self) -> Option<Verdict> {
        let judges = [
            start::refused,
            alarm::raised,
            exit::exited,
            node::forgotten,
            frozen::frozen,
            node::lost,
            link::down,
            node::abandoned,
            mismatch::incompatible,
            mismatch::diverged,
            corruption::reported,
            rendezvous::stuck,
            collective::stuck,
            collective::will_not_abort,
            collective::stalled,
            idle::stalled,
            start::timed_out,
            start::hung,
        ];
        let mut verdict = judges.iter().find_map(|judge| judge(self))?;
        verdict
            .evidence
            .extend(self.known().filter_map(SeenRank::abandonment).collect::<BTreeSet<_>>());
        evidence::attach(self, &mut verdict);
        Some(verdict)
    }

    /// The ranks as last reported, however long ago.
    pub fn known(&self) -> impl Iterator<Item = SeenRank<'a>> + use<'a> {
        let (job, nodes) = (self.job, self.nodes);
        job.ranks().filter_map(move |(rank, assigned)| {
            let slot = job.slot(Part::Rank(rank), assigned);
            Some(SeenRank { rank, assigned, slot, process: nodes.process(&assigned.node, slot)? })
        })
    }

    /// The ranks whose nodes have reported recently. The ages in older reports cannot be trusted.
    pub fn fresh(&self) -> impl Iterator<Item = SeenRank<'a>> {
        self.known().filter(|seen| self.nodes.is_fresh(self.now, &seen.assigned.node))
    }

    /// What a rank says of this epoch, once it has heard of it.
    pub fn sdk(&self, seen: SeenRank<'a>) -> Option<&'a Sdk> {
        seen.process.sdk.as_ref().filter(|sdk| sdk.epoch == self.job.epoch)
    }

    pub fn has_offered(&self, seen: SeenRank<'a>) -> bool {
        self.sdk(seen).is_some_and(|sdk| sdk.offer.is_some())
    }

    pub fn all(&self, holds: impl Fn(SeenRank<'a>) -> bool) -> bool {
        self.known().filter(|seen| holds(*seen)).count() == self.job.plan.assignments.len()
    }

    pub fn all_of(&self, role: usize, holds: impl Fn(SeenRank<'a>) -> bool) -> bool {
        let size = self.job.plan.assignments.iter().filter(|it| it.role == role).count();
        self.known().filter(|seen| seen.assigned.role == role && holds(*seen)).count() == size
    }

    /// Whether a rank of the main role has exited with code 0.
    pub fn has_a_finished_rank(&self) -> bool {
        let main_role = self.job.spec.main_role();
        self.known().any(|seen| seen.assigned.role == main_role && seen.process.has_succeeded())
    }

    /// Whether a rank has come far enough for those of the next role to start.
    pub fn has_started(&self, seen: SeenRank<'a>) -> bool {
        /// How long a rank may take to call the SDK. After that it is taken for an unmodified
        /// program, of which we can only know that it runs.
        const SETTLE_TIME: Duration = Duration::from_millis(250);
        let process = seen.process;
        let is_up = match self.job.awaited_port(seen.assigned) {
            Some(_) => process.listens,
            None => process.age >= SETTLE_TIME,
        };
        process.pid.is_some() && is_up || process.has_succeeded()
    }

    /// Whether an engine has been woken in this epoch, and has yet to answer.
    pub fn is_starting_warm(&self) -> bool {
        matches!(self.job.phase, Phase::Launching | Phase::AwaitingEngine)
            && self.job.spec.serve.is_some()
            && !self.job.uses_sdk
            && self.known().any(|seen| seen.process.started_warm)
    }

    pub fn waiting_for(&self) -> Option<String> {
        self.known().find_map(|seen| {
            Some(format!("rank {}: {}", seen.rank, self.sdk(seen)?.waiting_for.as_ref()?))
        })
    }

    pub fn culprit(&self, seen: SeenRank<'_>) -> Culprit {
        self.nodes.culprit(&seen.assigned.node, Some(seen.rank), seen.process.pid)
    }
}

/// Lists ranks for a sentence: "rank 2", "ranks 0 and 2", "ranks 0, 1 and 2".
pub(crate) fn name_ranks(ranks: impl IntoIterator<Item = Rank>) -> String {
    let ranks: Vec<_> = ranks.into_iter().map(|rank| rank.to_string()).collect();
    match ranks.split_last() {
        None => "no rank".into(),
        Some((only, [])) => format!("rank {only}"),
        Some((last, others)) => format!("ranks {} and {last}", others.join(", ")),
    }
}
