//! What the monitor remembers of the news, and which of it is worth an alert.

use std::collections::BTreeMap;
use std::time::Instant;

use ringkeeper_proto::is_errand;
use ringkeeper_proto::operator::{Incident, Job, is_final};

use super::News;
use super::alerts::{Alert, Event};
use super::tally::Tally;

/// Jitter is counted apart, so that it never pushes a real fault off the timeline.
const FAULTS_KEPT: usize = 200;
const JITTER_KEPT: usize = 50;
const ENDED_RUNS_KEPT: usize = 500;

#[derive(Default)]
pub(super) struct Board {
    /// By run.
    tallies: BTreeMap<u64, Tally>,
    /// The newest, by id.
    incidents: BTreeMap<u64, Incident>,
    last_incident: u64,
    /// Whether the incidents from before this term are here. They are read for the first visitor.
    pub has_history: bool,
    pub alerts_delivered: u64,
    pub alerts_lost: u64,
}

impl Board {
    pub fn hear(&mut self, news: News) -> Vec<Alert> {
        let mut alerts = Vec::new();
        let (jobs, incidents) = match news {
            News::Term { jobs, last_incident } => {
                *self = Self { last_incident, ..Self::default() };
                (jobs, Vec::new())
            }
            News::Committed { jobs, incidents } => (jobs, incidents),
            News::StoreDown(error) => return vec![Alert::of_store(error)],
        };
        // Incidents first: the epoch that answers one may come in the same commit.
        for incident in incidents.into_iter().filter(|incident| !is_errand(&incident.job)) {
            self.file(incident, &mut alerts);
        }
        alerts.extend(jobs.iter().filter(|it| !is_errand(&it.name)).flat_map(|it| self.follow(it)));
        self.forget_the_oldest();
        alerts
    }

    /// What has been heard meanwhile is newer, and stays.
    pub fn recall(&mut self, history: Vec<Incident>) {
        for incident in history.into_iter().filter(|incident| !is_errand(&incident.job)) {
            // One that the news has yet to bring must still be new when it does.
            if incident.id <= self.last_incident {
                self.incidents.entry(incident.id).or_insert(incident);
            }
        }
        self.has_history = true;
        self.forget_the_oldest();
    }

    pub fn incident(&self, id: u64) -> Option<&Incident> {
        self.incidents.get(&id)
    }

    pub fn newest_incidents(&self) -> impl Iterator<Item = &Incident> {
        self.incidents.values().rev()
    }

    /// By run, brought up to this moment.
    pub fn tallies(&mut self) -> &BTreeMap<u64, Tally> {
        let now = Instant::now();
        self.tallies.values_mut().for_each(|tally| tally.advance(now));
        &self.tallies
    }

    fn file(&mut self, incident: Incident, alerts: &mut Vec<Alert>) {
        let (tally, is_jitter) =
            (self.tallies.entry(incident.run).or_default(), is_jitter(&incident));
        if incident.id > self.last_incident {
            self.last_incident = incident.id;
            tally.count(&incident);
            let event = if is_jitter { Event::Jitter } else { Event::Fault };
            alerts.push(Alert::of_incident(event, &incident));
        }
        let was_open = self.incidents.get(&incident.id).is_none_or(|it| it.recovered_at.is_none());
        if incident.recovered_at.is_some() && was_open && !is_jitter {
            tally.count_recovery(&incident);
            alerts.push(Alert::of_incident(Event::Recovered, &incident));
        }
        self.incidents.insert(incident.id, incident);
    }

    fn follow(&mut self, job: &Job) -> Option<Alert> {
        let tally = self.tallies.entry(job.run).or_default();
        let is_new = tally.state != job.state;
        tally.follow(job, Instant::now());
        let event = match job.state.as_str() {
            "failed" => Event::Failed,
            "succeeded" => Event::Succeeded,
            "stopped" => Event::Stopped,
            _ => return None,
        };
        is_new.then(|| Alert::of_job(event, job))
    }

    fn forget_the_oldest(&mut self) {
        for (jitter, kept) in [(false, FAULTS_KEPT), (true, JITTER_KEPT)] {
            let alike = self.newest_incidents().filter(|it| is_jitter(it) == jitter);
            let surplus = alike.map(|it| it.id).nth(kept);
            if let Some(last) = surplus {
                self.incidents.retain(|id, it| *id > last || is_jitter(it) != jitter);
            }
        }
        let ended = self.tallies.iter().rev().filter(|(_, it)| is_final(&it.state));
        if let Some(last) = ended.map(|(run, _)| *run).nth(ENDED_RUNS_KEPT) {
            self.tallies.retain(|run, it| *run > last || !is_final(&it.state));
        }
    }
}

fn is_jitter(incident: &Incident) -> bool {
    incident.kind == "jitter"
}

#[cfg(test)]
mod tests {
    use super::*;

    fn events(board: &mut Board, incident: &Incident) -> Vec<Event> {
        let news = News::Committed { jobs: Vec::new(), incidents: vec![incident.clone()] };
        board.hear(news).iter().map(|alert| alert.event).collect()
    }

    #[test]
    fn a_new_leader_tells_of_a_recovery_but_not_again_of_its_fault() {
        let mut board = Board::default();
        board.hear(News::Term { jobs: Vec::new(), last_incident: 7 });
        let mut incident = Incident { id: 7, ..Incident::default() };
        assert_eq!(events(&mut board, &incident), []);
        incident.recovered_at = Some("now".into());
        assert_eq!(events(&mut board, &incident), [Event::Recovered]);
        assert_eq!(events(&mut board, &incident), []);
    }

    #[test]
    fn jitter_pushes_no_fault_off_the_timeline() {
        let mut board = Board::default();
        assert_eq!(events(&mut board, &Incident { id: 1, ..Incident::default() }), [Event::Fault]);
        for id in 2..1000 {
            events(&mut board, &Incident { id, kind: "jitter".into(), ..Incident::default() });
        }
        assert!(board.incident(1).is_some());
        assert_eq!(board.newest_incidents().count(), JITTER_KEPT + 1);
    }
}
