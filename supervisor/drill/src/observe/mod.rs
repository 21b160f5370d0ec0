//! What the drill sees of its job, stamped by its own clock as it arrives.

pub(crate) mod controller;
pub(crate) mod output;
mod progress;
pub(crate) mod traffic;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ringkeeper_client::HasState;
use ringkeeper_core::JobState;
use ringkeeper_host::{Home, Lock};
use ringkeeper_proto::operator::{Incident, Job, Status};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

pub(crate) use self::progress::Progress;
use crate::inject::unix_millis;
use crate::trial_record::{Observations, ObservedIncident};

/// A job that fails without end must not fill the drill's memory, so only this many are kept.
const MAX_OBSERVATIONS: usize = 64;
/// How often the status is asked for.
pub(crate) const POLL: Duration = Duration::from_millis(50);

/// The drill's clock, and a shared [`JobView`] whose changes can be waited for.
#[derive(Clone)]
pub(crate) struct Observer {
    origin: Instant,
    view: Arc<watch::Sender<JobView>>,
}

/// All that is known of the drilled job. Times count from the drill's start.
#[derive(Default)]
pub(crate) struct JobView {
    /// The job as it was last followed. Its steps and checkpoint are only in `status`.
    pub job: Job,
    /// The leader's last status, and when it was asked for. It is absent while no leader answers.
    pub status: Option<(Status, Duration)>,
    /// Whether the first update has come, and with it the run's earlier incidents.
    pub is_followed: bool,
    pub observed: Observations,
    /// Incidents up to this id have been taken for scoring, and are not recorded again.
    last_taken_id: u64,
    /// When the job first showed trouble since the observations were last taken.
    pub first_trouble: Option<Duration>,
    /// Since when the job has been running in its present epoch.
    pub running_since: Option<Duration>,
    pub progress: Progress,
    /// The step of the slowest rank.
    pub step: Option<u64>,
    /// The highest that `step` has been in this run.
    pub best_step: u64,
    /// The most collectives that a living rank has finished, if any has counters.
    pub collectives: Option<u64>,
    /// When the last new checkpoint showed.
    pub saved_at: Option<Duration>,
    /// The shortest time that was seen between two checkpoints.
    pub saves_every: Option<Duration>,
    /// How many answers each of the drill's streams has finished.
    pub answers: [u64; traffic::STREAMS],
    pub last_stream_error: Option<String>,
    /// What the reader of the report should know.
    pub notes: Vec<String>,
}

impl Observer {
    pub fn new() -> Self {
        Self { origin: Instant::now(), view: Arc::default() }
    }

    pub fn now(&self) -> Duration {
        self.origin.elapsed()
    }

    /// Places a node's Unix time on the drill's clock. The result is never before `earliest`,
    /// whatever the node's clock says.
    pub fn place(&self, at_unix_ms: u64, earliest: Duration) -> Duration {
        let age = unix_millis(SystemTime::now()).saturating_sub(at_unix_ms);
        self.now().saturating_sub(Duration::from_millis(age)).max(earliest)
    }

    pub fn read<T>(&self, read: impl FnOnce(&JobView) -> T) -> T {
        read(&self.view.borrow())
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut JobView, Duration) -> T) -> T {
        let mut answer = None;
        self.view.send_modify(|view| answer = Some(change(view, self.now())));
        answer.expect("the closure has run")
    }

    /// Waits up to `limit` for a condition, and returns whether it holds. Once the job has ended,
    /// nothing more is waited for.
    pub async fn until(&self, limit: Duration, holds: impl Fn(&JobView) -> bool) -> bool {
        let mut views = self.view.subscribe();
        let _ = timeout(limit, views.wait_for(|view| holds(view) || view.job.has_ended())).await;
        self.read(holds)
    }

    /// Waits until this time, or until the job has ended.
    pub async fn sleep_until(&self, due: Duration) {
        self.until(due.saturating_sub(self.now()), |_| false).await;
    }
}

impl JobView {
    /// Starts the view of a new run. Only the progress and the notes are kept from the run before.
    pub fn begin(&mut self, run: u64) {
        let Self { progress, notes, .. } = std::mem::take(self);
        *self = Self { job: Job { run, ..Job::default() }, progress, notes, ..Self::default() };
        self.progress.undisturbed_since = None;
    }

    pub fn is_running(&self) -> bool {
        self.job.is(JobState::Running) && self.job.ranks.iter().all(|rank| rank.pid.is_some())
    }

    /// The job's nodes and address, for a sentence: `on n0 n1, at http://127.0.0.1:8000`.
    pub fn place(&self) -> String {
        let nodes: BTreeSet<_> = self.job.ranks.iter().map(|rank| rank.node.as_str()).collect();
        let address = self.job.url.as_ref().map(|url| format!(", at {url}")).unwrap_or_default();
        format!("on {}{address}", Vec::from_iter(nodes).join(" "))
    }

    /// The pids of the job's ranks and gateway.
    pub fn pids(&self) -> Vec<u32> {
        self.job.ranks.iter().filter_map(|rank| rank.pid).chain(self.job.gateway_pid).collect()
    }

    pub fn take_observations(&mut self) -> Observations {
        let ids = self.observed.incidents.iter().map(|it| it.incident.id);
        self.last_taken_id = ids.fold(self.last_taken_id, u64::max);
        self.first_trouble = None;
        std::mem::take(&mut self.observed)
    }

    pub fn note_wrong_result(&mut self, what: String) {
        if self.observed.wrong_results.len() < MAX_OBSERVATIONS {
            self.observed.wrong_results.push(what);
        }
    }

    pub fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    fn see_job(&mut self, job: Job, now: Duration) {
        // A warning that stands, such as one on how the engine resumes, is no sign of a fault.
        if !job.is(JobState::Running)
            || job.warnings.iter().any(|it| !self.job.warnings.contains(it))
        {
            self.first_trouble.get_or_insert(now);
        }
        let since = self.running_since.filter(|_| job.epoch == self.job.epoch);
        if since.is_none() {
            self.progress.first_since = None;
        }
        self.running_since = job.is(JobState::Running).then(|| since.unwrap_or(now));
        self.job = job;
    }

    fn see_incident(&mut self, incident: Incident, now: Duration) {
        let incidents = &mut self.observed.incidents;
        if let Some(known) = incidents.iter_mut().find(|it| it.incident.id == incident.id) {
            if known.incident.culprits != incident.culprits {
                known.blamed_at = now;
            }
            if known.is_awaited() {
                known.waited_until = Some(now);
            }
            known.incident = incident;
        } else if incident.id > self.last_taken_id {
            self.first_trouble.get_or_insert(now);
            let seen = ObservedIncident { at: now, blamed_at: now, waited_until: None, incident };
            if incidents.len() < MAX_OBSERVATIONS || seen.is_verdict() {
                incidents.push(seen);
            }
        }
    }
}

/// Whether a node's daemon runs in this home.
pub(crate) fn is_local(home: &Home, node: &str) -> bool {
    Lock::is_held(&home.node_lock(node))
}
