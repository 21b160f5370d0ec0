//! What the monitor remembers of the controller's events, and which of them raise an alert.
//!
//! System jobs, which our own commands submit, are neither counted nor alerted.

use std::collections::BTreeMap;
use std::time::Instant;

use ringkeeper_client::HasState;
use ringkeeper_core::{IncidentOutcome, JobState, Kind};
use ringkeeper_proto::is_system_job;
use ringkeeper_proto::operator::{Incident, Job};

use crate::ControllerEvent;
use crate::alerts::{Alert, AlertEvent};
use crate::run_stats::RunStats;

/// Faults and jitter are bounded separately, so that jitter never pushes a fault off the timeline.
const MAX_FAULTS: usize = 200;
const MAX_JITTER: usize = 50;
const MAX_ENDED_RUNS: usize = 500;

/// The recent incidents and the counters of the present term.
#[derive(Default)]
pub(crate) struct History {
    /// The counters of each run, by its number.
    run_stats: BTreeMap<u64, RunStats>,
    /// The newest incidents, by id.
    incidents: BTreeMap<u64, Incident>,
    /// The highest id seen so far. An incident with a higher one is new.
    last_incident: u64,
    /// Whether the incidents of earlier terms are loaded. The dashboard's first visitor loads them.
    pub is_backfilled: bool,
    pub alerts_delivered: u64,
    pub alerts_lost: u64,
}

impl History {
    /// Records an event, and returns the alerts that it raises.
    pub fn apply(&mut self, event: ControllerEvent) -> Vec<Alert> {
        let mut alerts = Vec::new();
        let (jobs, incidents) = match event {
            ControllerEvent::TermStarted { jobs, last_incident } => {
                *self = Self { last_incident, ..Self::default() };
                (jobs, Vec::new())
            }
            ControllerEvent::Committed { jobs, incidents } => (jobs, incidents),
            ControllerEvent::StoreDown(error) => return vec![Alert::of_store(error)],
        };
        // Incidents come first, because the same commit may hold the epoch that recovers from one.
        for incident in incidents.into_iter().filter(|incident| !is_system_job(&incident.job)) {
            self.record_incident(incident, &mut alerts);
        }
        let jobs = jobs.iter().filter(|job| !is_system_job(&job.name));
        alerts.extend(jobs.flat_map(|job| self.record_job(job)));
        self.evict_oldest();
        alerts
    }

    /// Adds incidents from the store. A version that came as an event is newer, and stays.
    pub fn backfill(&mut self, stored: Vec<Incident>) {
        for incident in stored.into_iter().filter(|incident| !is_system_job(&incident.job)) {
            // An incident whose event is still on its way must count as new when that arrives.
            if incident.id <= self.last_incident {
                self.incidents.entry(incident.id).or_insert(incident);
            }
        }
        self.is_backfilled = true;
        self.evict_oldest();
    }

    pub fn incident(&self, id: u64) -> Option<&Incident> {
        self.incidents.get(&id)
    }

    pub fn newest_incidents(&self) -> impl Iterator<Item = &Incident> {
        self.incidents.values().rev()
    }

    /// The counters of each run, with their times counted up to this moment.
    pub fn run_stats(&mut self) -> &BTreeMap<u64, RunStats> {
        let now = Instant::now();
        self.run_stats.values_mut().for_each(|stats| stats.advance(now));
        &self.run_stats
    }

    fn record_incident(&mut self, incident: Incident, alerts: &mut Vec<Alert>) {
        let stats = self.run_stats.entry(incident.run).or_default();
        let is_jitter = is_jitter(&incident);
        if incident.id > self.last_incident {
            self.last_incident = incident.id;
            stats.count_incident(&incident);
            let event = if is_jitter { AlertEvent::Jitter } else { AlertEvent::Fault };
            alerts.push(Alert::of_incident(event, &incident));
        } else if let Some(before) = self.incidents.get(&incident.id)
            && before.outcome.parse() == Ok(IncidentOutcome::Waiting)
        {
            stats.count_interruption(&incident);
        }
        let was_open = self.incidents.get(&incident.id).is_none_or(|it| it.recovered_at.is_none());
        if incident.recovered_at.is_some() && was_open && !is_jitter {
            stats.count_recovery(&incident);
            alerts.push(Alert::of_incident(AlertEvent::Recovered, &incident));
        }
        self.incidents.insert(incident.id, incident);
    }

    /// Returns an alert if the run has just ended, or has just been found busy without progress.
    fn record_job(&mut self, job: &Job) -> Option<Alert> {
        let stats = self.run_stats.entry(job.run).or_default();
        let before = stats.state;
        stats.update(job, Instant::now());
        let lacked_progress = std::mem::replace(&mut stats.lacks_progress, job.lacks_progress);
        if job.lacks_progress && !lacked_progress && before.is_some() {
            return Some(Alert::of_job(AlertEvent::NoProgress, job));
        }
        let event = match stats.state? {
            JobState::Failed => AlertEvent::Failed,
            JobState::Succeeded => AlertEvent::Succeeded,
            JobState::Stopped => AlertEvent::Stopped,
            _ => return None,
        };
        (before != stats.state).then(|| Alert::of_job(event, job))
    }

    fn evict_oldest(&mut self) {
        for (jitter, kept) in [(false, MAX_FAULTS), (true, MAX_JITTER)] {
            let alike = self.newest_incidents().filter(|it| is_jitter(it) == jitter);
            let newest_evicted = alike.map(|it| it.id).nth(kept);
            if let Some(last) = newest_evicted {
                self.incidents.retain(|id, it| *id > last || is_jitter(it) != jitter);
            }
        }
        let ended = self.run_stats.iter().rev().filter(|(_, it)| it.has_ended());
        if let Some(last) = ended.map(|(run, _)| *run).nth(MAX_ENDED_RUNS) {
            self.run_stats.retain(|run, it| *run > last || !it.has_ended());
        }
    }
}

fn is_jitter(incident: &Incident) -> bool {
    incident.is(Kind::Jitter)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn events(history: &mut History, incident: &Incident) -> Vec<AlertEvent> {
        let event =
            ControllerEvent::Committed { jobs: Vec::new(), incidents: vec![incident.clone()] };
        history.apply(event).iter().map(|alert| alert.event).collect()
    }

    #[test]
    fn a_new_leader_tells_of_a_recovery_but_not_again_of_its_fault() {
        let mut history = History::default();
        history.apply(ControllerEvent::TermStarted { jobs: Vec::new(), last_incident: 7 });
        let mut incident = Incident { id: 7, ..Incident::default() };
        assert_eq!(events(&mut history, &incident), []);
        incident.recovered_at = Some("now".into());
        assert_eq!(events(&mut history, &incident), [AlertEvent::Recovered]);
        assert_eq!(events(&mut history, &incident), []);
    }

    #[test]
    fn a_job_that_is_busy_without_progress_raises_one_alert_each_time() {
        let mut history = History::default();
        let alerts = [false, true, true, false, true].map(|lacks_progress| {
            let job = Job { state: "running".into(), lacks_progress, ..Job::default() };
            history.record_job(&job).map(|alert| alert.event)
        });
        let alert = Some(AlertEvent::NoProgress);
        assert_eq!(alerts, [None, alert, None, None, alert]);
    }

    #[test]
    fn jitter_pushes_no_fault_off_the_timeline() {
        let mut history = History::default();
        assert_eq!(
            events(&mut history, &Incident { id: 1, ..Incident::default() }),
            [AlertEvent::Fault]
        );
        for id in 2..1000 {
            events(&mut history, &Incident { id, kind: "jitter".into(), ..Incident::default() });
        }
        assert!(history.incident(1).is_some());
        assert_eq!(history.newest_incidents().count(), MAX_JITTER + 1);
    }
}
