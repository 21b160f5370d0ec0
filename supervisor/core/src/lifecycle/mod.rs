//! Moves one job through its phases, as far as the evidence allows.

mod fault;
mod gateway;
mod harmless_faults;
mod launch;
mod patience;
mod progress;
mod replan;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::incident::PendingIncidents;
use crate::jitter::JitterDetector;
use crate::job::Plan;
use crate::nodes::Nodes;
use crate::signal::{self, Report};
use crate::straggler::StragglerDetector;
use crate::verdict::{JobView, RasPlanner, RendezvousTimer};
use crate::{Epoch, Incident, Job, NodeName, Now, Outcome, Phase, Rank, RunId};

/// How many incidents a run keeps open. Older ones stay on record as never recovered.
const MAX_OPEN: usize = 32;

/// The timers and detectors of one job. They are not stored, so a new controller starts them
/// afresh.
#[derive(Debug, Default)]
pub(crate) struct JobTracker {
    pub gateway: signal::Gateway,
    pub ras: RasPlanner,
    /// When this controller launched a gateway that has yet to report.
    gateway_awaited_since: Option<Duration>,
    /// When the epoch began, if this controller began it.
    epoch_began: Option<Duration>,
    /// The ranks that have been seen with a process in this epoch.
    launched: BTreeSet<Rank>,
    /// Whether a launch that a node missed has been repeated since the job last ran.
    has_repeated_launch: bool,
    phase_began: Duration,
    /// When waits began to count: at the phase's start, or when a hold or a declared wait ended.
    timers_began: Duration,
    broken_since: Option<Duration>,
    rendezvous: RendezvousTimer,
    /// When the first of the faults that are being given time to clear began.
    wait_began: Option<Duration>,
    /// When such faults last cleared.
    cleared_at: Option<Duration>,
    /// When the gateway's count of tokens last changed.
    last_token: Option<Duration>,
    /// The most collectives that a rank has finished on one communicator in this epoch. Counters
    /// vanish with their communicator, which a script may close before it fails.
    collectives: u64,
    /// When a rank last reported a step or finished a collective.
    progressed_at: Duration,
    held_since: Duration,
    could_grow_since: Option<Duration>,
    jitter: JitterDetector,
    stragglers: StragglerDetector,
    /// The incident of a rank that straggles, and when it was detected.
    straggler: Option<(Incident, Duration)>,
    /// The incident of each node that is unreachable, and when it was detected.
    unreachable: BTreeMap<NodeName, (Incident, Duration)>,
    blame_window: Option<fault::BlameWindow>,
    /// When each open incident was detected, by id.
    detected: BTreeMap<u64, Duration>,
}

impl JobTracker {
    pub fn new(now: Duration) -> Self {
        Self { phase_began: now, timers_began: now, held_since: now, ..Self::default() }
    }

    pub fn hear_gateway(&mut self, now: Duration, news: signal::Gateway) {
        if self.gateway.url.is_some() && news.tokens > self.gateway.tokens {
            self.last_token = Some(now);
        }
        self.gateway.update(news);
        self.gateway_awaited_since = None;
    }

    pub fn hold_left(&self, job: &Job, now: Duration) -> Option<Duration> {
        job.hold?.checked_sub(now - self.held_since).filter(|left| !left.is_zero())
    }

    pub fn view<'a>(&self, job: &'a Job, nodes: &'a Nodes, now: Duration) -> JobView<'a> {
        let broken_for = self.broken_since.map(|since| now - since);
        let stall = self.gateway.stall.clone().filter(|stall| stall.epoch == job.epoch);
        JobView {
            job,
            nodes,
            now,
            watched: now - self.timers_began,
            since_progress: now - self.progressed_at.max(self.timers_began),
            broken_for,
            rendezvous_for: self.rendezvous.waited(now),
            stall,
            corruption: self.gateway.corruption.clone().filter(|it| it.epoch == job.epoch),
            looks_ahead: false,
        }
    }
}

/// Borrows all that is needed to move one job on by one step.
pub(crate) struct Reconciler<'a> {
    pub now: Now,
    /// The time since the controller's own last pause ended.
    pub since_pause: Option<Duration>,
    pub job: &'a mut Job,
    pub tracker: &'a mut JobTracker,
    pub incidents: &'a mut PendingIncidents,
    pub nodes: &'a mut Nodes,
    pub other_jobs: &'a BTreeMap<RunId, Job>,
}

impl Reconciler<'_> {
    pub fn reconcile(&mut self) {
        self.amend_blame();
        match self.job.phase.clone() {
            Phase::Ended(_) => {}
            Phase::Ending(outcome) => self.finish(outcome),
            Phase::Waiting(_) => self.await_nodes(),
            Phase::Vacating(_) => self.await_vacancy(),
            _ if self.awaits_first_reports() => {}
            _ => self.supervise(),
        }
        if !self.job.is_over() {
            self.supervise_gateway();
        }
        self.close_blame_window();
        let view = self.tracker.view(self.job, self.nodes, self.now.steady);
        self.tracker.ras.follow(view);
    }

    /// Restarts the job's timers while a commit is under way, so that a slow store counts against
    /// no rank. Deaths in that time still change the blame.
    pub fn await_store(&mut self) {
        self.restart_timers();
        self.amend_blame();
    }

    /// Suspends verdicts for `duration`. Zero ends a hold.
    pub fn hold(&mut self, duration: Duration) {
        self.job.hold = Some(duration).filter(|duration| !duration.is_zero());
        self.tracker.held_since = self.now.steady;
    }

    pub fn end(&mut self, outcome: Outcome) {
        if !self.job.is_over() {
            self.abandon_wait();
            self.enter(Phase::Ending(outcome));
        }
    }

    fn restart_timers(&mut self) {
        self.tracker.phase_began = self.now.steady;
        self.tracker.timers_began = self.now.steady;
    }

    fn view(&self) -> JobView<'_> {
        self.tracker.view(self.job, self.nodes, self.now.steady)
    }

    fn enter(&mut self, phase: Phase) {
        self.job.checkpoint = self.view().newest_checkpoint();
        self.job.phase = phase;
        self.restart_timers();
    }

    fn in_phase(&self) -> Duration {
        self.now.steady - self.tracker.phase_began
    }

    /// Whether a new controller should wait for the job's nodes to report before it judges
    /// anything.
    fn awaits_first_reports(&self) -> bool {
        let (job, now) = (&self.job, self.now.steady);
        let is_unheard = |node| self.nodes.report(node).is_none();
        let is_new = now < job.spec.timeouts.silent;
        is_new && job.nodes().any(is_unheard) || self.nodes.has_yet_to_check_owner(now, job)
    }

    fn supervise(&mut self) {
        self.update_timers();
        self.note_progress();
        if self.job.hold.is_some() {
            self.notice_clearing();
            return self.advance();
        }
        if self.merge_abandonments() || self.repeat_missed_launch() {
            return;
        }
        if let Some(verdict) = self.apply_patience(self.view().judge()) {
            return self.recover(verdict);
        }
        if !self.job.awaited.is_empty() {
            return;
        }
        if let Some(verdict) = self.record_straggler() {
            return self.recover(verdict);
        }
        // Store the fact that a checkpoint exists, or a moved rank would start from nothing after a
        // failover.
        self.job.checkpoint = self.job.checkpoint.or_else(|| self.view().newest_checkpoint());
        self.record_jitter();
        self.record_lack_of_progress();
        self.record_unreachable();
        self.advance();
        if !self.job.is_over() {
            self.consider_moving();
        }
    }

    fn update_timers(&mut self) {
        if self.tracker.hold_left(self.job, self.now.steady).is_none() {
            self.job.hold = None;
        }
        let view = self.tracker.view(self.job, self.nodes, self.now.steady);
        self.tracker.rendezvous.follow(&view);
        let is_broken = view.known().any(|it| view.sdk(it).is_some_and(|it| it.breakage.is_some()));
        // An engine cannot answer while there is no gateway to ask it.
        let is_unasked = self.job.phase == Phase::AwaitingEngine && self.is_gateway_down();
        let is_excused = view.waiting_for().is_some() || self.job.hold.is_some() || is_unasked;
        if is_broken {
            self.tracker.broken_since.get_or_insert(self.now.steady);
        }
        if is_excused {
            self.tracker.timers_began = self.now.steady;
        }
    }

    fn advance(&mut self) {
        // Earlier roles only serve the main one, and are stopped once it is done.
        if self.view().all_of(self.job.spec.main_role(), |seen| seen.process.has_succeeded()) {
            return self.end(Outcome::Succeeded);
        }
        if !self.job.uses_sdk && self.view().known().any(|seen| seen.process.sdk.is_some()) {
            self.job.uses_sdk = true;
            self.job.plan.ready_epoch = Epoch(0);
            self.enter(Phase::Launching);
        }
        match self.job.phase {
            Phase::BackingOff(wait) if self.in_phase() >= wait => self.enter(self.first_phase()),
            Phase::Preparing => self.await_hooks(),
            Phase::Launching => self.await_ranks(),
            Phase::AwaitingEngine if self.tracker.gateway.answered == self.job.epoch => self.run(),
            _ => {}
        }
        self.follow_progress();
    }

    fn run(&mut self) {
        self.record_start();
        self.tracker.has_repeated_launch = false;
        self.enter(Phase::Running);
        // The start of a job that shows steps or collectives ends only at the first of them.
        if self.job.spec.serve.is_some() || self.job.progress_epoch == Epoch(0) {
            self.measure_restart(Duration::ZERO);
        }
        for incident in std::mem::take(&mut self.job.open) {
            self.await_progress(incident);
        }
    }

    /// Marks the run as ended once its processes are gone, or once waiting for them is of no use.
    fn finish(&mut self, outcome: Outcome) {
        const SIGKILL_GRACE: Duration = Duration::from_secs(10);
        let (run, timeouts) = (self.job.run, &self.job.spec.timeouts);
        let heard = |node| self.nodes.silence(self.now.steady, node) < timeouts.silent;
        let holds_any = |report: &Report| {
            report.parked.contains(&run)
                || report.processes.iter().any(|(slot, it)| slot.run == run && it.is_alive())
        };
        let lingers = self.nodes.reports().filter(|report| heard(&report.name)).any(holds_any);
        let unheard_of =
            self.job.nodes().any(|node| self.nodes.report(node).is_none() && heard(node));
        if (lingers || unheard_of) && self.in_phase() < timeouts.stop + SIGKILL_GRACE {
            return;
        }
        if outcome == Outcome::Succeeded {
            self.job.resuming.append(&mut self.job.open);
            self.close_incidents(Duration::ZERO);
        }
        self.enter(Phase::Ended(outcome));
        self.job.origin = Arc::default();
        self.job.plan = Plan::default();
        self.job.gateway = None;
        self.job.gateway_outage = None;
        self.job.healthy_answers.clear();
        self.job.open.clear();
        self.job.resuming.clear();
    }
}
