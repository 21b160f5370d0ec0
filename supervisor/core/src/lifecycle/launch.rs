//! Brings an epoch up: the setup commands on each node, then the ranks, role by role.

use std::time::Duration;

use super::Reconciler;
use crate::job::SetupHook;
use crate::signal::Process;
use crate::{Part, Phase};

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
            let (uses_sdk, persistent) = (self.job.uses_sdk, self.job.persistent_ranks());
            self.replan(|rank| uses_sdk || persistent.contains(&rank), Duration::ZERO);
        } else if self.first_phase() == Phase::Launching {
            self.enter(Phase::Launching);
        }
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
