//! Begins epochs: after a fault, after a wait, or to move a healthy job to better nodes.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Reconciler;
use crate::jitter::JitterDetector;
use crate::job::Plan;
use crate::placement::Placer;
use crate::straggler::StragglerDetector;
use crate::{Epoch, NodeName, Part, Phase, Rank};

/// How long a job waits for more nodes. Nodes that are started together attach within this time.
const JOIN_WINDOW: Duration = Duration::from_secs(2);
/// How long spare capacity must last before a job grows onto it, since growing costs a restart.
const GROW_AFTER: Duration = Duration::from_secs(5);

impl Reconciler<'_> {
    /// Begins the next epoch. If the job cannot be placed, the epoch has no ranks and the job
    /// waits.
    pub(super) fn replan(&mut self, survives: impl Fn(Rank) -> bool, backoff: Duration) {
        let placer = self.placer();
        let planned = placer.choose().and_then(|choice| placer.plan(choice, survives));
        self.begin(planned, backoff);
    }

    pub(super) fn await_nodes(&mut self) {
        let placer = self.placer();
        let planned = placer.choose().and_then(|choice| {
            if choice.size() < self.max_nodes() && self.in_phase() < JOIN_WINDOW {
                return Err("more nodes may be about to attach".into());
            }
            placer.plan(choice, |_| false)
        });
        match planned {
            Ok(plan) => self.begin(Ok(plan), Duration::ZERO),
            Err(reason) => self.job.phase = Phase::Waiting(reason),
        }
    }

    /// Leaves a node that is drained or cannot launch, or grows, if there is somewhere to go. A
    /// quarantine moves no job, since that would restart a healthy one.
    pub(super) fn consider_moving(&mut self) {
        let size = self.job.nodes().count();
        let must_leave = self.job.nodes().find(|node| self.must_leave(node));
        let may_grow = size < self.max_nodes() && self.job.phase == Phase::Running;
        let choice = (must_leave.is_some() || may_grow).then(|| self.placer().choose().ok());
        let better = choice.flatten().filter(|it| it.is_healthy()).map(|it| it.size());
        let Some(new_size) = better.filter(|new| must_leave.is_some() || *new > size) else {
            self.tracker.could_grow_since = None;
            return;
        };

        let reason = match must_leave {
            Some(node) => format!("it is moving off node {node}"),
            None if self.now.steady
                - *self.tracker.could_grow_since.get_or_insert(self.now.steady)
                < GROW_AFTER =>
            {
                return;
            }
            None => format!("it is growing to {new_size} nodes"),
        };
        if self.job.uses_sdk && new_size == size {
            self.replan(|_| true, Duration::ZERO);
        } else {
            self.enter(Phase::Vacating(reason));
        }
    }

    pub(super) fn await_vacancy(&mut self) {
        let persistent = self.job.persistent_ranks();
        let is_vacant =
            self.view().fresh().all(|it| !it.process.is_alive() || persistent.contains(&it.rank));
        if is_vacant || self.in_phase() > self.job.spec.timeouts.stop {
            self.replan(|rank| persistent.contains(&rank), Duration::ZERO);
        }
    }

    fn begin(&mut self, planned: Result<Plan, String>, backoff: Duration) {
        self.job.checkpoint = self.view().newest_checkpoint();
        self.job.epoch = Epoch(self.job.epoch.0 + 1);
        self.job.lacks_progress = false;
        self.tracker.epoch_began = Some(self.now.steady);
        self.tracker.broken_since = None;
        self.tracker.collectives = 0;
        self.tracker.launched.clear();
        self.tracker.could_grow_since = None;
        self.tracker.jitter = JitterDetector::default();
        self.tracker.stragglers = StragglerDetector::default();
        self.close_straggler();
        match planned {
            Ok(plan) => {
                let mut met = BTreeSet::new();
                let nodes = plan.assignments.iter().map(|it| &it.node);
                self.job.last_ring = nodes.filter(|node| met.insert(*node)).cloned().collect();
                self.job.plan = plan;
                self.job.peak_nodes = self.job.peak_nodes.max(self.job.last_ring.len());
                let wait = (!backoff.is_zero()).then_some(Phase::BackingOff(backoff));
                self.enter(wait.unwrap_or_else(|| self.first_phase()));
            }
            Err(reason) => {
                self.job.plan = Plan::default();
                self.enter(Phase::Waiting(reason));
            }
        }
    }

    pub(super) fn placer(&self) -> Placer<'_> {
        let Self { job, nodes, other_jobs, now, .. } = self;
        Placer { job, nodes, other_jobs, now: now.steady }
    }

    fn max_nodes(&self) -> usize {
        self.job.spec.nodes.last().map_or(1, |size| *size as usize)
    }

    fn must_leave(&self, node: &NodeName) -> bool {
        self.nodes.members.get(node).is_some_and(|it| it.is_drained) || self.is_blocked_on(node)
    }

    /// Whether the job needs a launch on a node that waits for a process which cannot be killed.
    fn is_blocked_on(&self, node: &NodeName) -> bool {
        let ranks = self.job.ranks().map(|(rank, it)| (Part::Rank(rank), it));
        let parts = ranks.chain(self.job.gateway.iter().map(|it| (Part::Gateway, it)));
        let mut here = parts.filter(|(_, it)| it.node == *node);
        self.nodes.report(node).is_some_and(|report| report.unkillable.is_some())
            && here.any(|(part, it)| self.nodes.process(node, self.job.slot(part, it)).is_none())
    }
}
