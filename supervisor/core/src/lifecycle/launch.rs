//! Brings an epoch up: the chores on each node, then the ranks, role by role.

use std::time::Duration;

use super::Turn;
use crate::job::Chore;
use crate::signal::Process;
use crate::{Part, Phase};

impl Turn<'_> {
    pub(super) fn first_phase(&self) -> Phase {
        if self.job.chores().next().is_some() { Phase::Preparing } else { Phase::Launching }
    }

    pub(super) fn await_chores(&mut self) {
        let process = |chore: &Chore| self.nodes.process(chore.node, chore.slot);
        let done = self.job.chores().filter(|it| process(it).is_some_and(Process::has_succeeded));
        for (node, part) in done.map(|it| (it.node.clone(), it.slot.part)).collect::<Vec<_>>() {
            match part {
                Part::Prepare => self.job.prepared.insert(node),
                _ => self.job.plan.unhooked.remove(&node),
            };
        }
        // A controller that died before it could store its reason may have ended one.
        let was_ended =
            |chore| process(&chore).is_some_and(|it| !it.is_alive() && !it.has_succeeded());
        if self.job.hold.is_none() && self.job.chores().any(was_ended) {
            let is_cooperative = self.job.cooperative;
            self.replan(|_| is_cooperative, Duration::ZERO);
        } else if self.first_phase() == Phase::Launching {
            self.enter(Phase::Launching);
        }
    }

    pub(super) fn await_ranks(&mut self) {
        while self.job.plan.stage < self.job.spec.main_role() {
            let scene = self.scene();
            if !scene.all_of(self.job.plan.stage, |seen| scene.has_started(seen)) {
                return;
            }
            self.job.plan.stage += 1;
        }

        let scene = self.scene();
        let is_ready = scene.all(|seen| {
            if self.job.cooperative {
                scene.sdk(seen).is_some_and(|sdk| sdk.ready)
            } else {
                scene.has_started(seen)
            }
        });
        if is_ready {
            self.job.plan.proven = self.job.epoch;
            if self.job.spec.serve.is_some() {
                self.enter(Phase::AwaitingEngine)
            } else {
                self.run()
            }
        } else if self.job.plan.roster.is_empty() && scene.all(|seen| scene.has_offered(seen)) {
            self.job.plan.roster =
                scene.known().filter_map(|seen| scene.sdk(seen)?.offer.clone()).collect();
        }
    }
}
