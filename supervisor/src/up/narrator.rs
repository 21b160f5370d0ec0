//! Puts what changes about a run into words, each thing once.

use std::collections::BTreeMap;

use ringkeeper_proto::operator::{Incident, Job, Update};

use crate::print::{self, plain};

const REMEMBERED_INCIDENTS: usize = 256;

#[derive(Default)]
pub struct Narrator {
    job: Job,
    incidents: BTreeMap<u64, Incident>,
    launch_told_for: u64,
}

impl Narrator {
    pub fn tell(&mut self, update: &Update) -> Vec<String> {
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
            None => news.push(format!("{}\n{}", print::headline(incident), print::story(incident))),
            Some(before) if before.culprits != incident.culprits => {
                news.push(format!(
                    "incident {id}, with all the evidence in\n{}",
                    print::story(incident)
                ));
            }
            Some(_) => {}
        }
        if incident.kind != "jitter"
            && before.is_none_or(|before| before.recovered_at.is_none())
            && let Some(after) = incident.recovered_after_ms
        {
            news.push(format!("recovered from incident {id} in {}", print::millis(after)));
        }
        news
    }

    fn job(&mut self, job: &Job) -> Vec<String> {
        let (name, mut news) = (plain(&job.name), Vec::new());
        let pids: Option<Vec<_>> =
            job.ranks.iter().map(|rank| Some(rank.pid?.to_string())).collect();
        let is_new_state = (&job.state, &job.reason) != (&self.job.state, &self.job.reason);
        let reason = plain(job.reason.as_deref().unwrap_or_default());
        match job.state.as_str() {
            _ if !is_new_state => {}
            "starting" => news.push(format!("starting {name}")),
            "running" => news.push(match &job.url {
                Some(url) => format!("{name} is serving at {url}/v1"),
                None => format!("{name} is running"),
            }),
            "waiting" if !job.ending => news.push(format!("{name} is waiting: {reason}")),
            "succeeded" => news.push(format!("{name} succeeded")),
            "failed" | "stopped" => news.push(format!("{name} {}: {reason}", job.state)),
            _ => {}
        }
        // One that only counts up is the same warning.
        let gist = |warning: &str| warning.replace(|c: char| c.is_ascii_digit() || c == '.', "");
        let is_new =
            |warning: &&String| !self.job.warnings.iter().any(|old| gist(old) == gist(warning));
        news.extend(job.warnings.iter().filter(is_new).map(|it| format!("warning: {}", plain(it))));
        if let Some(pids) =
            pids.filter(|_| job.state == "running" && self.launch_told_for < job.epoch)
        {
            self.launch_told_for = job.epoch;
            news.push(format!("epoch {}, pids by rank: {}", job.epoch, pids.join(" ")));
        }
        news
    }
}
