//! Follows a job's progress, which is a token, a step or a finished collective.
//!
//! An outage runs from the last progress before a fault to the first after it, and only then has the
//! job recovered. Nodes report progress as ages, so a restart is timed even if no controller saw it.

use std::time::Duration;

use super::{MAX_OPEN, Reconciler};
use crate::verdict::{SeenRank, Verdict};
use crate::{Epoch, Incident, Phase, WallTime};

impl Reconciler<'_> {
    /// Creates the incident of a fault that interrupts the job, with the start of its outage.
    pub(super) fn create_incident(&mut self, verdict: Verdict) -> Incident {
        let job = &self.job;
        let began = self.now.wall.earlier_by(self.outage_age(&verdict));
        // If the job has not recovered from earlier faults, its last progress came before those.
        let earlier = job.resuming.iter().chain(&job.open).chain(&job.awaited);
        let began = earlier.filter_map(|it| it.outage_began).fold(began, WallTime::min);
        let incident = self.incidents.create(self.job, verdict, self.now.wall);
        self.tracker.detected.insert(incident.id, self.now.steady);
        Incident { outage_began: Some(began), ..incident }
    }

    /// Keeps an incident open until the job makes progress.
    pub(super) fn await_progress(&mut self, incident: Incident) {
        self.job.resuming.push(incident);
        if self.job.resuming.len() > MAX_OPEN {
            self.tracker.detected.remove(&self.job.resuming.remove(0).id);
        }
    }

    /// Remembers how far the epoch has come, and when it last moved.
    pub(super) fn note_progress(&mut self) {
        let view = self.view();
        // A survivor's counters are from an earlier epoch until it offers.
        let is_current =
            |it: &SeenRank| it.assigned.launch == self.job.epoch.0 || view.has_offered(*it);
        let counts = self.working_ranks().filter(is_current).map(|it| it.process.collectives());
        self.tracker.collectives = counts.fold(self.tracker.collectives, u64::max);
        if let Some(age) = self.last_progress_age() {
            let at = self.now.steady.saturating_sub(age);
            self.tracker.progressed_at = self.tracker.progressed_at.max(at);
        }
    }

    /// Notes the first progress of an epoch, and closes the incidents that the job is now over.
    pub(super) fn follow_progress(&mut self) {
        if self.job.phase != Phase::Running || !self.job.awaited.is_empty() {
            return;
        }
        if !self.job.has_made_progress()
            && let Some(age) = self.first_progress_age().or(self.first_token_age())
        {
            self.job.progress_epoch = self.job.epoch;
            // A server's first token may have waited for a request, so its start ends at its answer.
            if self.job.spec.serve.is_none() {
                self.measure_restart(age);
            }
        }
        if self.job.spec.serve.is_some() || self.job.has_made_progress() {
            self.job.budget.note_going();
        }
        if !self.job.resuming.is_empty()
            && let Some(age) = self.recovery_age()
        {
            self.close_incidents(age);
        }
    }

    /// Stores how long the epoch's new ranks took until `age` ago. A ring that only re-formed says
    /// nothing of what a restart costs.
    pub(super) fn measure_restart(&mut self, age: Duration) {
        let new = self.working_ranks().filter(|seen| seen.assigned.launch == self.job.epoch.0);
        let oldest = new.map(|seen| seen.process.age + self.report_age(seen)).max();
        self.job.restart_time = oldest.map_or(self.job.restart_time, |it| it.saturating_sub(age));
    }

    /// Records that the job recovered `age` ago.
    pub(super) fn close_incidents(&mut self, age: Duration) {
        for incident in std::mem::take(&mut self.job.resuming) {
            let detected = self.tracker.detected.remove(&incident.id);
            let after = detected.map(|at| (self.now.steady - at).saturating_sub(age));
            let at = self.now.wall.earlier_by(age).max(incident.detected_at);
            self.incidents.close(incident, at, after);
        }
    }

    /// How long ago the job recovered, if it has.
    fn recovery_age(&self) -> Option<Duration> {
        let (job, tracker) = (&self.job, &self.tracker);
        let at_once = |holds: bool| holds.then_some(Duration::ZERO);
        let has_restarted = job.resuming.iter().all(|incident| incident.epoch < job.epoch);
        // A new controller has not seen the fault clear, and its clock starts at zero.
        let cleared_at = tracker.cleared_at.unwrap_or_default();
        if job.spec.serve.is_some() {
            let has_new_token = match has_restarted {
                true => self.first_token_age().is_some(),
                false => tracker.last_token > Some(cleared_at),
            };
            // A server that answers, and of which nothing is asked, keeps nobody waiting.
            let is_idle = tracker.gateway.url.is_some() && !tracker.gateway.has_requests;
            at_once(has_new_token || is_idle)
        } else if job.progress_epoch == Epoch(0) {
            // The job has never shown progress, so only time can tell.
            let age = if has_restarted { self.in_phase() } else { Duration::ZERO };
            (self.in_phase() >= job.budget.time_to_outlive()).then_some(age)
        } else if has_restarted {
            self.first_progress_age()
        } else {
            at_once(self.has_progressed_since(cleared_at))
        }
    }

    /// The time since the last progress before a fault, or since its first sign if that is longer.
    fn outage_age(&self, verdict: &Verdict) -> Duration {
        // A new controller's timers are younger than the fault, but its observers' are not.
        let unheard = verdict.culprits.iter().filter_map(|culprit| {
            let witnesses = self.nodes.witnesses(self.now.steady, &culprit.node);
            witnesses.into_iter().filter_map(|(_, silence)| silence).min()
        });
        // A server makes progress only when it is asked to, so its idle time is no outage.
        let progress = match self.job.spec.serve {
            Some(_) => self.view().stall.map(|stall| stall.age),
            None => self.last_progress_age(),
        };
        unheard.chain(progress).fold(verdict.age, Duration::max)
    }

    fn first_token_age(&self) -> Option<Duration> {
        (self.tracker.gateway.gave_token == self.job.epoch).then_some(Duration::ZERO)
    }

    /// The time since the first step or finished collective of this epoch.
    fn first_progress_age(&self) -> Option<Duration> {
        let view = self.view();
        let age = |seen: SeenRank| {
            let (process, has_finished) =
                (seen.process, seen.process.counters.iter().any(|it| it.finished > 0));
            if seen.assigned.launch == self.job.epoch.0 {
                let age = process.first_progress_age.unwrap_or_default() + self.report_age(seen);
                (has_finished || process.step.is_some()).then_some(age)
            } else {
                // A survivor's step is from an earlier epoch, as are its counters until it offers.
                (has_finished && view.has_offered(seen)).then_some(Duration::ZERO)
            }
        };
        let first = self.working_ranks().filter_map(age).max();
        first.or_else(|| {
            self.has_progressed_since(self.tracker.phase_began).then_some(Duration::ZERO)
        })
    }

    fn has_progressed_since(&self, moment: Duration) -> bool {
        self.last_progress_age().is_some_and(|age| age < self.now.steady - moment)
    }

    pub(super) fn last_progress_age(&self) -> Option<Duration> {
        let age = |seen: SeenRank| {
            let finished = seen.process.counters.iter().filter(|it| it.finished > 0);
            let step = seen.process.step.map(|_| seen.process.step_age);
            Some(finished.map(|it| it.finished_age).chain(step).min()? + self.report_age(seen))
        };
        self.working_ranks().filter_map(age).min()
    }

    /// The ranks whose progress is the job's. Persistent ones only serve them.
    pub(super) fn working_ranks(&self) -> impl Iterator<Item = SeenRank<'_>> {
        self.view().known().filter(|seen| !self.job.spec.persists(seen.assigned.role))
    }

    fn report_age(&self, seen: SeenRank) -> Duration {
        self.nodes.silence(self.now.steady, &seen.assigned.node)
    }
}
