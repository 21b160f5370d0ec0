//! Records the faults that restart nothing: jitter, tolerated stragglers, unreachable nodes, and
//! ranks that are busy without progress.

use std::time::Duration;

use super::Reconciler;
use crate::IncidentOutcome::{Cleared, Tolerated};
use crate::verdict::{Verdict, is_busy_without_progress, unreachable};

impl Reconciler<'_> {
    pub(super) fn record_jitter(&mut self) {
        let view = self.tracker.view(self.job, self.nodes, self.now.steady);
        for verdict in self.tracker.jitter.follow(&view) {
            let incident = self.incidents.create(self.job, verdict, self.now.wall);
            let incident = incident.without_action(Cleared, "it cleared in time");
            self.incidents.close(incident, self.now.wall, Some(Duration::ZERO));
        }
    }

    /// Stores that the ranks are busy without progress, so that the commit raises one alert. Only
    /// progress or a new epoch ends that.
    pub(super) fn record_lack_of_progress(&mut self) {
        let is_recent = |age| Some(age) < self.job.spec.timeouts.idle_limit();
        self.job.lacks_progress = match self.job.lacks_progress {
            true => !self.last_progress_age().is_some_and(is_recent),
            false => is_busy_without_progress(&self.view()),
        };
    }

    /// Returns a straggler that is to be evicted, and records any other.
    pub(super) fn record_straggler(&mut self) -> Option<Verdict> {
        let now = self.now.steady;
        let view = self.tracker.view(self.job, self.nodes, now);
        let verdict = self.tracker.stragglers.follow(&view);
        if !self.tracker.stragglers.has_straggler() {
            self.close_straggler();
        }
        let mut verdict = verdict?;
        // A quarantined node is only used when the job has nowhere else to go, so evicting from it
        // again would only cost time.
        let node = verdict.culprits[0].node.clone();
        let has_been_tried =
            self.nodes.members.get(&node).is_some_and(|it| it.quarantine.is_some());
        if self.job.spec.evicts_stragglers && !has_been_tried {
            verdict.unfit.push(node);
            return Some(verdict);
        }
        let incident = self.incidents.create(self.job, verdict, self.now.wall);
        let incident = incident.without_action(Tolerated, "the job goes on at its pace");
        self.incidents.record(incident.clone());
        self.tracker.straggler = Some((incident, now));
        None
    }

    pub(super) fn close_straggler(&mut self) {
        if let Some((incident, since)) = self.tracker.straggler.take() {
            self.incidents.close(incident, self.now.wall, Some(self.now.steady - since));
        }
    }

    pub(super) fn record_unreachable(&mut self) {
        let now = self.now.steady;
        let view = self.tracker.view(self.job, self.nodes, now);
        // A node that returns is heard by its peers before it has connected to the controller again.
        let may_be_returning = self.has_cleared_within(self.job.spec.timeouts.silent);
        for (node, verdict) in unreachable(&view) {
            if !may_be_returning && !self.tracker.unreachable.contains_key(node) {
                let incident = self.incidents.create(self.job, verdict, self.now.wall);
                let incident = incident.without_action(Tolerated, "its ranks go on");
                self.incidents.record(incident.clone());
                self.tracker.unreachable.insert(node.clone(), (incident, now));
            }
        }
        let heard =
            self.tracker.unreachable.extract_if(.., |node, _| self.nodes.is_fresh(now, node));
        for (_, (incident, since)) in heard {
            self.incidents.close(incident, self.now.wall, Some(now - since));
        }
    }
}
