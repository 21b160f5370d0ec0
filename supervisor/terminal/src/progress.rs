//! Follows a run, and says each change in its state and each incident once.

use std::collections::{BTreeMap, BTreeSet};

use ringkeeper_client::{Client, Failure, HasState};
use ringkeeper_core::{IncidentOutcome, JobState, Kind};
use ringkeeper_proto::operator::{Incident, Job, Start, Update};

use crate::print::{self, plain};

const REMEMBERED_INCIDENTS: usize = 256;

/// Follows a run until `is_enough`, and passes each piece of news to `say`.
pub async fn follow(
    client: &Client,
    run: u64,
    say: impl Fn(String),
    mut is_enough: impl FnMut(&Job) -> bool,
) -> Result<Job, Failure> {
    let (mut updates, mut progress, mut was_connected) =
        (client.follow(run), Progress::default(), true);
    loop {
        let update = updates.next().await?;
        if std::mem::replace(&mut was_connected, update.is_some()) && update.is_none() {
            say("no controller answers; the job goes on, but cannot recover until one does".into());
        }
        let Some(update) = update else { continue };
        progress.news(&update).into_iter().for_each(&say);
        if let Some(job) = update.job.filter(&mut is_enough) {
            return Ok(job);
        }
    }
}

/// What has been said of a run so far.
#[derive(Default)]
struct Progress {
    job: Job,
    incidents: BTreeMap<u64, Incident>,
    announced_epoch: u64,
    /// The phases of the start under way that have been said. An engine may enter one twice.
    announced_phases: BTreeSet<String>,
}

impl Progress {
    fn news(&mut self, update: &Update) -> Vec<String> {
        let mut news: Vec<_> = update.incidents.iter().flat_map(|it| self.incident(it)).collect();
        if let Some(job) = &update.job {
            news.extend(self.job(job));
            self.job = job.clone();
        }
        news
    }

    fn incident(&mut self, incident: &Incident) -> Vec<String> {
        let before = self.incidents.insert(incident.id, incident.clone());
        if self.incidents.len() > REMEMBERED_INCIDENTS {
            self.incidents.pop_first();
        }
        let (id, mut news) = (incident.id, Vec::new());
        match &before {
            None => {
                news.push(format!("{}\n{}", print::headline(incident), print::details(incident)))
            }
            Some(before) if before.culprits != incident.culprits => {
                news.push(format!(
                    "incident {id}, with all the evidence in\n{}",
                    print::details(incident)
                ));
            }
            Some(before)
                if before.outcome.parse() == Ok(IncidentOutcome::Waiting)
                    && before.outcome != incident.outcome =>
            {
                news.push(format!("incident {id}, action: {}", plain(&incident.action)));
            }
            Some(_) => {}
        }
        if !incident.is(Kind::Jitter)
            && before.is_none_or(|before| before.recovered_at.is_none())
            && let Some(after) = incident.outage_ms.or(incident.recovered_after_ms)
        {
            news.push(format!("recovered from incident {id} in {}", print::millis(after)));
            if !incident.phases.is_empty() {
                news.push(format!("its start: {}", print::phases(&incident.phases)));
            }
        }
        news
    }

    fn job(&mut self, job: &Job) -> Vec<String> {
        let (name, mut news) = (plain(&job.name), Vec::new());
        let pids: Option<Vec<_>> =
            job.ranks.iter().map(|rank| Some(rank.pid?.to_string())).collect();
        let is_new_state = (&job.state, &job.reason) != (&self.job.state, &self.job.reason);
        let reason = plain(job.reason.as_deref().unwrap_or_default());
        match job.state() {
            _ if !is_new_state => {}
            Some(JobState::Starting) => news.push(format!("starting {name}")),
            Some(JobState::Running) => news.push(match &job.url {
                Some(url) => format!("{name} is serving at {url}/v1"),
                None => format!("{name} is running"),
            }),
            Some(JobState::Waiting) if !job.ending => {
                news.push(format!("{name} is waiting: {reason}"))
            }
            Some(JobState::Succeeded) => news.push(format!("{name} succeeded")),
            Some(JobState::Failed | JobState::Stopped) => {
                news.push(format!("{name} {}: {reason}", job.state))
            }
            _ => {}
        }
        news.extend(self.start_phase(job));
        // A warning that differs only in its numbers is not said again.
        let gist = |warning: &str| warning.replace(|c: char| c.is_ascii_digit() || c == '.', "");
        let is_new =
            |warning: &&String| !self.job.warnings.iter().any(|old| gist(old) == gist(warning));
        news.extend(job.warnings.iter().filter(is_new).map(|it| format!("warning: {}", plain(it))));
        if let Some(pids) =
            pids.filter(|_| job.is(JobState::Running) && self.announced_epoch < job.epoch)
        {
            self.announced_epoch = job.epoch;
            news.push(format!("epoch {}, pids by rank: {}", job.epoch, pids.join(" ")));
        }
        news
    }

    fn start_phase(&mut self, job: &Job) -> Option<String> {
        if job.epoch != self.job.epoch {
            self.announced_phases.clear();
        }
        let Start { phase, estimate_ms } = job.start.as_ref()?;
        self.announced_phases.insert(phase.clone()).then_some(())?;
        let estimate = estimate_ms.map(|ms| format!(", about {} to go", print::millis(ms)));
        let (name, phase) = (plain(&job.name), plain(phase));
        Some(format!("{name} is starting: {phase}{}", estimate.unwrap_or_default()))
    }
}
