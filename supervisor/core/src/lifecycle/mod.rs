//! Moves one job through its phases, as far as the evidence allows.

mod fault;
mod gateway;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::incident::Docket;
use crate::jitter::Episodes;
use crate::job::Plan;
use crate::nodes::Nodes;
use crate::placement::Placer;
use crate::signal::{self, Ending, Process};
use crate::verdict::Scene;
use crate::{Epoch, Job, Now, Outcome, Phase, Rank, RunId};

/// A rank that has lived this long without turning to the SDK is taken for an unmodified program,
/// of which we can only know that it runs.
const SETTLE: Duration = Duration::from_millis(250);

/// What the controller keeps in mind about a job. A new controller starts it afresh.
#[derive(Debug, Default)]
pub(crate) struct Watch {
    pub gateway: signal::Gateway,
    phase_began: Duration,
    /// Waits count from here: the phase's start, or the end of an excuse.
    timers_began: Duration,
    broken_since: Option<Duration>,
    episodes: Episodes,
    gathering: Option<fault::Gathering>,
    /// When each open incident was detected, by id.
    detected: BTreeMap<u64, Duration>,
}

impl Watch {
    pub fn scene<'a>(&self, job: &'a Job, nodes: &'a Nodes, now: Duration) -> Scene<'a> {
        let broken_for = self.broken_since.map(|since| now - since);
        Scene { job, nodes, now, watched: now - self.timers_began, broken_for }
    }
}

/// One look at one job.
pub(crate) struct Turn<'a> {
    pub now: Now,
    pub job: &'a mut Job,
    pub watch: &'a mut Watch,
    pub docket: &'a mut Docket,
    pub nodes: &'a Nodes,
    pub other_jobs: &'a BTreeMap<RunId, Job>,
}

impl Turn<'_> {
    pub fn take(&mut self) {
        self.amend_blame();
        match self.job.phase.clone() {
            Phase::Ended(_) => {}
            Phase::Ending(outcome) => self.finish(outcome),
            Phase::Waiting(_) => {
                self.replan(|_| false, Duration::ZERO);
            }
            _ => {
                self.keep_time();
                match self.scene().judge() {
                    Some(verdict) => self.recover(verdict),
                    None => {
                        self.record_jitter();
                        self.advance();
                    }
                }
            }
        }
        if !self.job.is_over() {
            self.tend_gateway();
        }
    }

    pub fn end(&mut self, outcome: Outcome) {
        if !self.job.is_over() {
            self.enter(Phase::Ending(outcome));
        }
    }

    fn scene(&self) -> Scene<'_> {
        self.watch.scene(self.job, self.nodes, self.now.steady)
    }

    fn enter(&mut self, phase: Phase) {
        self.job.checkpoint = self.scene().newest_checkpoint();
        self.job.phase = phase;
        self.watch.phase_began = self.now.steady;
        self.watch.timers_began = self.now.steady;
    }

    fn in_phase(&self) -> Duration {
        self.now.steady - self.watch.phase_began
    }

    fn keep_time(&mut self) {
        let scene = self.scene();
        let is_broken =
            scene.known().any(|it| scene.sdk(it).is_some_and(|it| it.breakage.is_some()));
        let is_excused = scene.waiting_for().is_some();
        if is_broken {
            self.watch.broken_since.get_or_insert(self.now.steady);
        }
        if is_excused {
            self.watch.timers_began = self.now.steady;
        }
    }

    fn record_jitter(&mut self) {
        let scene = self.watch.scene(self.job, self.nodes, self.now.steady);
        for verdict in self.watch.episodes.follow(&scene) {
            let mut incident = self.docket.draft(self.job, verdict, self.now.wall);
            incident.action = "none: it cleared in time".into();
            incident.recovered_at = Some(self.now.wall);
            incident.recovered_after = Some(Duration::ZERO);
            self.docket.file(incident);
        }
    }

    /// Begins the next epoch, or waits, without ranks, until there can be one.
    fn replan(&mut self, survives: impl Fn(Rank) -> bool, backoff: Duration) {
        let placer =
            Placer { nodes: self.nodes, other_jobs: self.other_jobs, now: self.now.steady };
        let planned = placer.plan(self.job, survives);
        if let (Err(reason), Phase::Waiting(old_reason)) = (&planned, &mut self.job.phase) {
            return old_reason.clone_from(reason);
        }
        self.job.checkpoint = self.scene().newest_checkpoint();
        self.job.epoch = Epoch(self.job.epoch.0 + 1);
        self.watch.broken_since = None;
        self.watch.episodes = Episodes::default();
        match planned {
            Ok(plan) => {
                self.job.plan = plan;
                self.enter(if backoff.is_zero() {
                    self.first_phase()
                } else {
                    Phase::BackingOff(backoff)
                });
            }
            Err(reason) => {
                self.job.plan = Plan::default();
                self.enter(Phase::Waiting(reason));
            }
        }
    }

    fn first_phase(&self) -> Phase {
        if self.job.unprepared().next().is_some() { Phase::Preparing } else { Phase::Launching }
    }

    fn advance(&mut self) {
        if self.scene().all(|seen| succeeded(seen.process)) {
            return self.end(Outcome::Succeeded);
        }
        if !self.job.cooperative && self.scene().known().any(|seen| seen.process.sdk.is_some()) {
            self.job.cooperative = true;
            self.job.plan.proven = Epoch(0);
            self.enter(Phase::Launching);
        }
        match self.job.phase {
            Phase::BackingOff(wait) if self.in_phase() >= wait => self.enter(self.first_phase()),
            Phase::Preparing => self.await_prepare(),
            Phase::Launching => self.await_ranks(),
            Phase::AwaitingEngine if self.watch.gateway.answered == self.job.epoch => self.run(),
            _ => {}
        }
    }

    fn await_prepare(&mut self) {
        let slot = self.job.prepare_slot();
        let is_done = |node: &&_| self.nodes.process(node, slot).is_some_and(succeeded);
        let done: Vec<_> = self.job.unprepared().filter(is_done).cloned().collect();
        self.job.prepared.extend(done);
        if self.first_phase() == Phase::Launching {
            self.enter(Phase::Launching);
        }
    }

    fn await_ranks(&mut self) {
        let scene = self.scene();
        let is_ready = scene.all(|seen| {
            if self.job.cooperative {
                scene.sdk(seen).is_some_and(|sdk| sdk.ready)
            } else {
                seen.process.age >= SETTLE || succeeded(seen.process)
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

    fn run(&mut self) {
        self.enter(Phase::Running);
        self.close_incidents();
    }

    fn close_incidents(&mut self) {
        for mut incident in std::mem::take(&mut self.job.open) {
            let detected = self.watch.detected.remove(&incident.id);
            incident.recovered_at = Some(self.now.wall);
            incident.recovered_after = detected.map(|at| self.now.steady - at);
            self.docket.file(incident);
        }
    }

    /// A run has ended once its processes have, or once waiting for them is of no use.
    fn finish(&mut self, outcome: Outcome) {
        const SIGKILL_TAKES: Duration = Duration::from_secs(10);
        let (run, timeouts) = (self.job.run, &self.job.spec.timeouts);
        let heard = |node| self.nodes.silence(self.now.steady, node) < timeouts.silent;
        let lingers = self.nodes.reports().filter(|report| heard(&report.name)).any(|report| {
            report.processes.iter().any(|(slot, process)| slot.run == run && process.is_alive())
        });
        let unheard_of =
            self.job.nodes().any(|node| self.nodes.report(node).is_none() && heard(node));
        if (lingers || unheard_of) && self.in_phase() < timeouts.stop + SIGKILL_TAKES {
            return;
        }
        if outcome == Outcome::Succeeded {
            self.close_incidents();
        }
        self.enter(Phase::Ended(outcome));
        self.job.origin = Arc::default();
        self.job.plan = Plan::default();
        self.job.gateway = None;
        self.job.open.clear();
    }
}

fn succeeded(process: &Process) -> bool {
    process.exit.as_ref().is_some_and(|exit| exit.how == Ending::SUCCESS && !exit.ordered)
}
