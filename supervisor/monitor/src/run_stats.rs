//! The counters of one run, since this controller began to lead.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use prometheus_client::metrics::histogram::Histogram;
use ringkeeper_client::HasState;
use ringkeeper_core::{IncidentOutcome, JobState, Kind};
use ringkeeper_proto::operator::{Incident, Job};

/// A histogram in seconds, whose buckets reach from replacing a process to an hour of loading.
pub(crate) struct Latencies(pub Histogram);

impl Default for Latencies {
    fn default() -> Self {
        let bounds = [0.01, 0.05, 0.25, 1.0, 2.5, 5.0, 15.0, 60.0, 120.0, 300.0, 900.0, 3600.0];
        Self(Histogram::new(bounds))
    }
}

#[derive(Default)]
pub(crate) struct RunStats {
    /// The run's state in the last commit that had it.
    pub state: Option<JobState>,
    /// Whether that commit said that the run is busy without progress.
    pub lacks_progress: bool,
    /// The moment up to which the times below are counted.
    counted_until: Option<Instant>,
    /// The time since the run first ran.
    pub watched: Duration,
    /// The time `running`, less the time `undetected`. It never falls.
    pub useful: Duration,
    running: Duration,
    /// The time between faults and their verdicts, in which the run only seemed to be running.
    undetected: Duration,
    pub incidents: BTreeMap<Kind, u64>,
    /// The incidents after which a new epoch began.
    pub restarts: BTreeMap<Kind, u64>,
    pub detection: Latencies,
    pub recovery: Latencies,
    /// The epoch and kind of each fault after which no new epoch has begun yet.
    awaiting_restart: Vec<(u64, Kind)>,
}

impl RunStats {
    pub fn has_ended(&self) -> bool {
        self.state.is_some_and(JobState::is_final)
    }

    /// Counts the time up to `now` as spent in the present state.
    pub fn advance(&mut self, now: Instant) {
        let passed = now - self.counted_until.replace(now).unwrap_or(now);
        if self.state == Some(JobState::Running) {
            self.running += passed;
        }
        if !self.running.is_zero() && !self.has_ended() {
            self.watched += passed;
        }
        // A fault may be older than this controller, but only time that was counted can be lost.
        self.undetected = self.undetected.min(self.running);
        self.useful = self.useful.max(self.running - self.undetected);
    }

    /// Takes the run's new state, and counts a restart for each epoch that a fault ended.
    pub fn update(&mut self, job: &Job, now: Instant) {
        self.advance(now);
        self.state = job.state();
        for (_, kind) in self.awaiting_restart.extract_if(.., |(epoch, _)| *epoch < job.epoch) {
            *self.restarts.entry(kind).or_default() += 1;
        }
    }

    pub fn count_incident(&mut self, incident: &Incident) {
        let Some(kind) = incident.state() else { return };
        *self.incidents.entry(kind).or_default() += 1;
        self.count_interruption(incident);
    }

    /// Counts the restart and the lost time of an incident that ends its epoch.
    pub fn count_interruption(&mut self, incident: &Incident) {
        if let Some(kind) = incident.state().filter(|_| interrupts(incident)) {
            let undetected = Duration::from_millis(incident.detected_after_ms);
            self.detection.0.observe(undetected.as_secs_f64());
            self.undetected += undetected;
            // Several faults may end one epoch, and the last of them caused the restart.
            self.awaiting_restart.retain(|(epoch, _)| *epoch != incident.epoch);
            self.awaiting_restart.push((incident.epoch, kind));
        }
    }

    pub fn count_recovery(&mut self, incident: &Incident) {
        if let Some(millis) = incident.recovered_after_ms.filter(|_| interrupts(incident)) {
            self.recovery.0.observe(Duration::from_millis(millis).as_secs_f64());
        }
    }
}

fn interrupts(incident: &Incident) -> bool {
    incident.outcome.parse().is_ok_and(IncidentOutcome::interrupts)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(state: JobState, epoch: u64) -> Job {
        Job { state: state.to_string(), epoch, ..Job::default() }
    }

    /// An incident of the first epoch that took a minute to detect.
    fn incident(kind: Kind, outcome: IncidentOutcome) -> Incident {
        let (kind, outcome) = (kind.to_string(), outcome.to_string());
        Incident { kind, outcome, epoch: 1, detected_after_ms: 60_000, ..Incident::default() }
    }

    #[test]
    fn neither_loading_nor_an_unseen_hang_nor_a_recovery_is_useful_time() {
        let (start, secs, mut stats) = (Instant::now(), Duration::from_secs, RunStats::default());
        stats.update(&job(JobState::Starting, 1), start);
        stats.update(&job(JobState::Running, 1), start + secs(900));

        // The run hangs after 40 s, which is seen a minute later. A scrape comes in between.
        stats.advance(start + secs(950));
        stats.count_incident(&incident(Kind::RankStuck, IncidentOutcome::Restarted));
        stats.update(&job(JobState::Recovering, 2), start + secs(1000));
        assert_eq!(stats.useful, secs(50));

        stats.update(&job(JobState::Running, 2), start + secs(1020));
        stats.update(&job(JobState::Succeeded, 2), start + secs(1100));
        stats.advance(start + secs(5000));
        assert_eq!((stats.useful, stats.watched), (secs(120), secs(200)));
        assert_eq!(stats.restarts, [(Kind::RankStuck, 1)].into());
    }

    #[test]
    fn old_faults_cost_no_later_useful_time_and_one_epoch_is_one_restart() {
        let (start, secs, mut stats) = (Instant::now(), Duration::from_secs, RunStats::default());
        stats.count_incident(&incident(Kind::RankFrozen, IncidentOutcome::Restarted));
        stats.count_incident(&incident(Kind::NodeLost, IncidentOutcome::Restarted));
        stats.update(&job(JobState::Running, 2), start);
        stats.advance(start + secs(10));
        assert_eq!((stats.useful, stats.restarts), (secs(10), [(Kind::NodeLost, 1)].into()));
    }

    #[test]
    fn the_outcome_and_not_the_wording_of_the_action_decides_what_is_a_restart() {
        let mut stats = RunStats::default();
        let tolerated = incident(Kind::Straggler, IncidentOutcome::Tolerated);
        stats.count_incident(&Incident { action: "let it be".into(), ..tolerated });
        stats.update(&job(JobState::Recovering, 2), Instant::now());
        assert_eq!((stats.incidents, stats.restarts), ([(Kind::Straggler, 1)].into(), [].into()));
    }
}
