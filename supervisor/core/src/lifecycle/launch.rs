//! Brings an epoch up: the setup commands on each node, then the ranks, role by role.

use std::time::Duration;

use super::Reconciler;
use crate::job::SetupHook;
use crate::signal::Process;
use crate::{Kind, Part, Phase};

impl Reconciler<'_> {
    pub(super) fn first_phase(&self) -> Phase {
        if self.job.hooks().next().is_some() { Phase::Preparing } else { Phase::Launching }
    }

    /// Stores the phases of the start that has just ended, also in the incidents that led to it.
    pub(super) fn record_start(&mut self) {
        let epoch_age = self.tracker.epoch_began.map(|began| self.now.steady - began);
        let phases = self.view().start_phases(epoch_age);
        self.job.open.iter_mut().for_each(|incident| incident.phases.clone_from(&phases));
        let is_warm = self.view().is_starting_warm();
        self.job.starts.record(phases, is_warm, self.job.last_ring.clone());
    }

    pub(super) fn await_hooks(&mut self) {
        let process = |hook: &SetupHook| self.nodes.process(hook.node, hook.slot);
        let done = self.job.hooks().filter(|it| process(it).is_some_and(Process::has_succeeded));
        for (node, part) in done.map(|it| (it.node.clone(), it.slot.part)).collect::<Vec<_>>() {
            match part {
                Part::Prepare => self.job.prepared.insert(node),
                _ => self.job.plan.pending_hooks.remove(&node),
            };
        }
        // A controller may have ended a setup command and died before it stored why. A slot never
        // starts twice, so that takes a new epoch.
        let was_ended =
            |hook| process(&hook).is_some_and(|it| !it.is_alive() && !it.has_succeeded());
        if self.job.hold.is_none() && self.job.hooks().any(was_ended) {
            self.start_again();
        } else if self.first_phase() == Phase::Launching {
            self.enter(Phase::Launching);
        }
    }

    /// Starts again, with no incident, if a node's daemon was replaced before it had launched its
    /// ranks. Returns whether it did. A daemon that dies at each launch gets this only once.
    pub(super) fn repeat_missed_launch(&mut self) -> bool {
        if !matches!(self.job.phase, Phase::BackingOff(_) | Phase::Preparing | Phase::Launching) {
            return false;
        }
        let view = self.tracker.view(self.job, self.nodes, self.now.steady);
        let started = view.known().filter(|seen| seen.process.pid.is_some());
        self.tracker.launched.extend(started.map(|seen| seen.rank));

        let (job, tracker) = (&self.job, &self.tracker);
        // Only the controller that began the epoch knows what has been launched in it.
        let may_repeat =
            tracker.epoch_began.is_some() && !tracker.has_repeated_launch && job.awaited.is_empty();
        let is_forgotten = |rank, it| self.nodes.has_forgotten(it, job.slot(Part::Rank(rank), it));
        let forgotten = job.ranks().filter(|(rank, it)| is_forgotten(*rank, it));
        let were_missed = forgotten
            .map(|(rank, it)| it.launch == job.epoch.0 && !tracker.launched.contains(&rank));
        // A rank that has exited is judged first, or the new epoch would hide its fault.
        let is_the_verdict = || view.judge().is_some_and(|it| it.kind == Kind::NodeLost);
        if !may_repeat || were_missed.min() != Some(true) || !is_the_verdict() {
            return false;
        }
        self.tracker.has_repeated_launch = true;
        self.start_again();
        true
    }

    /// Begins a new epoch for a start that no fault has ended.
    fn start_again(&mut self) {
        let (uses_sdk, persistent) = (self.job.uses_sdk, self.job.persistent_ranks());
        self.replan(|rank| uses_sdk || persistent.contains(&rank), Duration::ZERO);
    }

    pub(super) fn await_ranks(&mut self) {
        while self.job.plan.stage < self.job.spec.main_role() {
            let view = self.view();
            if !view.all_of(self.job.plan.stage, |seen| view.has_started(seen)) {
                return;
            }
            self.job.plan.stage += 1;
        }

        let view = self.view();
        let is_ready = view.all(|seen| {
            if self.job.uses_sdk {
                view.sdk(seen).is_some_and(|sdk| sdk.ready)
            } else {
                view.has_started(seen)
            }
        });
        if is_ready {
            self.job.plan.ready_epoch = self.job.epoch;
            if self.job.spec.serve.is_some() {
                self.enter(Phase::AwaitingEngine)
            } else {
                self.run()
            }
        } else if self.job.plan.roster.is_empty() && view.all(|seen| view.has_offered(seen)) {
            self.job.plan.roster =
                view.known().filter_map(|seen| view.sdk(seen)?.offer.clone()).collect();
        }
    }
}
