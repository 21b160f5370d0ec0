//! Gives a fault that can clear by itself the time to do so, before a restart is paid for.
//!
//! The fault is named at once, and its incident is stored in `Job::awaited`. So a new controller
//! carries on with the same wait and the same incident.

use std::time::Duration;

use super::Reconciler;
use crate::jitter::JitterDetector;
use crate::nodes::{MAX_REPORT_AGE, MAX_SKEW};
use crate::straggler::StragglerDetector;
use crate::verdict::{SeenRank, Verdict};
use crate::{Culprit, Incident, IncidentOutcome, Kind, Part, Phase, Short};

impl Reconciler<'_> {
    /// Returns the verdict if the job must recover from it now. Otherwise a wait begins, goes on,
    /// or ends because its faults have cleared.
    pub(super) fn apply_patience(&mut self, verdict: Option<Verdict>) -> Option<Verdict> {
        let is_waiting = !self.job.awaited.is_empty();
        let has_just_cleared = self.has_cleared_within(MAX_REPORT_AGE);
        let has_just_resumed = self.since_pause.is_some_and(|it| it < MAX_REPORT_AGE + MAX_SKEW);
        match verdict {
            // A daemon that died while the controller was paused still seems to be heard, and its
            // peers' reports then make a dead link of it.
            Some(verdict) if verdict.kind == Kind::LinkDown && has_just_resumed && !is_waiting => {
                None
            }
            // A report that was on its way may still tell of the silence that has just ended.
            Some(verdict) if verdict.kind == Kind::LinkDown && has_just_cleared => None,
            Some(verdict) if can_clear(verdict.kind) && self.is_intact() => self.wait_for(verdict),
            // Ranks that wait for the culprit run into their own timeouts, and are not to blame.
            Some(verdict) if !(is_waiting && is_timeout(verdict.kind) && self.is_intact()) => {
                Some(verdict)
            }
            _ if !is_waiting => None,
            _ if self.have_culprits_returned() => {
                self.record_clearing();
                None
            }
            // A verdict also lapses while reports are missing, which does not show that it cleared.
            _ => self.has_run_out(Duration::ZERO).then(|| self.first_awaited_verdict()),
        }
    }

    /// Ends a wait whose faults have cleared during a hold, in which no verdict is acted on.
    pub(super) fn notice_clearing(&mut self) {
        let lasts = || self.view().judge().is_some_and(|verdict| can_clear(verdict.kind));
        if !self.job.awaited.is_empty() && self.have_culprits_returned() && !lasts() {
            self.record_clearing();
        }
    }

    /// Ends the wait for a recovery, which then answers for the awaited faults too. Returns the
    /// incident that has already named the fault of `verdict`, if one has.
    pub(super) fn stop_waiting(&mut self, verdict: Option<&Verdict>) -> Option<Incident> {
        self.tracker.wait_began = None;
        let mut awaited = std::mem::take(&mut self.job.awaited);
        let same = verdict.and_then(|verdict| {
            let mut same = awaited.extract_if(.., |it| it.records(verdict)).next()?;
            same.take_evidence(verdict);
            Some(same)
        });
        self.job.open.splice(..0, awaited);
        same
    }

    pub(super) fn has_cleared_within(&self, age: Duration) -> bool {
        self.tracker.cleared_at.is_some_and(|at| self.now.steady - at < age)
    }

    /// Records that the job ended while it waited.
    pub(super) fn abandon_wait(&mut self) {
        for incident in std::mem::take(&mut self.job.awaited) {
            let why = "the job ended while the fault lasted";
            self.incidents.record(incident.without_action(IncidentOutcome::Tolerated, why));
        }
    }

    fn wait_for(&mut self, verdict: Verdict) -> Option<Verdict> {
        if self.has_run_out(verdict.age) {
            return Some(verdict);
        }
        let awaited = &mut self.job.awaited;
        if let Some(incident) = awaited.iter_mut().find(|it| it.records(&verdict)) {
            // What RAS and the ranks say of a fault may come seconds after its verdict.
            if verdict.evidence.len() > incident.evidence.len() {
                incident.take_evidence(&verdict);
                self.incidents.record(incident.clone());
            }
            return None;
        }
        let is_covered_by = |incident: &Incident| {
            let is_named = |new: &Culprit| incident.culprits.iter().any(|old| old.rank == new.rank);
            // A node that returns looks like a cut link until the next probes arrive.
            (incident.kind, verdict.kind) == (Kind::NodeLost, Kind::LinkDown)
                || verdict.culprits.iter().any(is_named)
        };
        if !awaited.iter().any(is_covered_by) {
            let patience = Short(self.job.patience());
            let incident = Incident {
                outcome: IncidentOutcome::Waiting,
                action: format!("restart only if the fault lasts {patience} (`restart.patience`)"),
                ..self.create_incident(verdict)
            };
            self.incidents.record(incident.clone());
            self.job.awaited.push(incident);
        }
        None
    }

    fn first_awaited_verdict(&self) -> Verdict {
        let Incident { kind, culprits, evidence, ras_suspects, .. } = self.job.awaited[0].clone();
        Verdict { culprits, evidence, ras_suspects, ..Verdict::new(kind, self.job.patience()) }
    }

    /// Whether the patience is used up. It counts from the start of the wait's first fault, so
    /// faults that overlap cannot prolong the wait.
    fn has_run_out(&mut self, fault_age: Duration) -> bool {
        let now = self.now.steady;
        let began = self.tracker.wait_began.get_or_insert(now.saturating_sub(fault_age));
        fault_age.max(now - *began) >= self.job.patience()
    }

    /// Whether the ranks could all go on from where they are.
    fn is_intact(&self) -> bool {
        let (job, view) = (&self.job, self.view());
        let can_go_on = |SeenRank { process, .. }: SeenRank| {
            let has_lost_engine = job.spec.serve.is_some()
                && process.dead_child.as_ref().is_some_and(|child| child.is_fatal);
            process.is_alive() && !has_lost_engine || process.has_succeeded()
        };
        let is_forgotten =
            |(rank, it)| self.nodes.has_forgotten(it, job.slot(Part::Rank(rank), it));
        matches!(job.phase, Phase::Launching | Phase::AwaitingEngine | Phase::Running)
            && (view.broken_for.is_none() && view.known().all(can_go_on))
            && !job.ranks().any(is_forgotten)
    }

    fn have_culprits_returned(&self) -> bool {
        let (now, view) = (self.now.steady, self.view());
        let has_returned = |kind, Culprit { rank, node, .. }: &Culprit| match kind {
            Kind::RankFrozen => view.fresh().any(|seen| {
                let SeenRank { process, .. } = seen;
                Some(seen.rank) == *rank
                    && (process.stopped.is_none() && process.silence() < MAX_REPORT_AGE)
            }),
            _ if self.last_progress_age().is_some_and(|age| age < MAX_REPORT_AGE) => true,
            Kind::NodeLost if self.nodes.witness(now, node, MAX_REPORT_AGE).is_some() => true,
            _ => self.nodes.is_fresh(now, node),
        };
        let mut awaited = self.job.awaited.iter();
        awaited.all(|it| it.culprits.iter().all(|culprit| has_returned(it.kind, culprit)))
    }

    fn record_clearing(&mut self) {
        for incident in std::mem::take(&mut self.job.awaited) {
            let incident = incident.without_action(IncidentOutcome::Cleared, "it cleared in time");
            self.incidents.record(incident.clone());
            self.await_progress(incident);
        }
        (self.tracker.wait_began, self.tracker.cleared_at) = (None, Some(self.now.steady));
        // The time that the fault took counts toward no other verdict.
        self.tracker.timers_began = self.now.steady;
        self.tracker.jitter = JitterDetector::default();
        self.tracker.stragglers = StragglerDetector::default();
    }
}

fn can_clear(kind: Kind) -> bool {
    matches!(kind, Kind::RankFrozen | Kind::LinkDown | Kind::NodeLost)
}

fn is_timeout(kind: Kind) -> bool {
    matches!(kind, Kind::RankStuck | Kind::JobStalled | Kind::StartFailed)
}
