//! Renders the page that Prometheus scrapes, from the status and the monitor's counters.
//!
//! A job's label is `job_name`, since Prometheus uses `job` itself. The encoder adds `_total` to
//! the name of each counter.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, prometheus_text};
use prometheus_client::metrics::counter::ConstCounter as Counter;
use prometheus_client::metrics::gauge::ConstGauge as Gauge;
use prometheus_client::registry::{Metric, Registry};
use ringkeeper_core::{IntoEnumIterator, JobState, Kind, NodeState, RankState};
use ringkeeper_proto::operator::{Job, Rank, Status};

use crate::history::History;
use crate::run_stats::RunStats;

type Name = &'static str;
type Labels<'a> = [(Name, &'a str)];

/// Renders all metrics. A controller that does not lead has no `status`, and tells only of itself.
pub(crate) fn render(status: Option<&Status>, history: &mut History) -> String {
    let mut page = Page::default();
    let version = &[("version", env!("CARGO_PKG_VERSION"))];
    page.add("build_info", "The controller's version.", version, flag(true));
    page.add("leader", "Whether this controller leads.", &[], flag(status.is_some()));
    for (name, count) in [("delivered", history.alerts_delivered), ("lost", history.alerts_lost)] {
        let labels = &[("outcome", name)];
        page.add("alerts", "Alerts, once for each target.", labels, Counter::new(count));
    }
    if let Some(status) = status {
        page.cluster(status, history.run_stats());
    }
    let (mut registry, mut text) = (Registry::with_prefix("ringkeeper"), String::new());
    registry.register_collector(Box::new(page));
    prometheus_text::encode(&mut text, &registry).expect("writing to a string does not fail");
    text
}

/// The samples of one scrape, by the name and help text of their family.
#[derive(Debug, Default)]
struct Page(BTreeMap<(Name, Name), Vec<Sample>>);

type Sample = (Vec<(Name, String)>, Box<dyn Metric>);

impl Collector for Page {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for ((name, help), samples) in &self.0 {
            let mut family =
                encoder.encode_descriptor(name, help, None, samples[0].1.metric_type())?;
            for (labels, metric) in samples {
                metric.encode(family.encode_family(labels)?)?;
            }
        }
        Ok(())
    }
}

impl Page {
    fn cluster(&mut self, status: &Status, run_stats: &BTreeMap<u64, RunStats>) {
        let is_up = status.controller.as_ref().is_some_and(|it| it.store_error.is_none());
        self.add("store_up", "Whether the store takes commits.", &[], flag(is_up));
        for node in &status.nodes {
            let help = "1 for the state that the node is in.";
            self.states::<NodeState>("node_state", help, &[("node", &node.name)], &node.state);
        }
        for job in &status.jobs {
            self.job(job);
            run_stats.get(&job.run).inspect(|stats| self.run_stats(&job.name, stats));
        }
    }

    fn job(&mut self, job: &Job) {
        let own = &[("job_name", job.name.as_str())];
        let help = "1 for the state that the job is in.";
        self.states::<JobState>("job_state", help, own, &job.state);
        if job.has_ended() {
            return;
        }
        let help = "The number of the ring's current formation.";
        self.add("job_epoch", help, own, Gauge::new(job.epoch));
        if let Some(it) = &job.checkpoint {
            let (age, step) = (Gauge::new(seconds(it.age_ms)), Gauge::new(it.step));
            self.add("checkpoint_age_seconds", "The age of the newest checkpoint.", own, age);
            self.add("checkpoint_step", "The step of the newest checkpoint.", own, step);
        }
        if let Some(it) = &job.traffic {
            let (queued, active) = (Gauge::new(it.queued), Gauge::new(it.active));
            self.add("gateway_queued_requests", "Requests waiting for an engine.", own, queued);
            self.add("gateway_active_requests", "Requests that an engine has.", own, active);
            self.add("gateway_tokens", "Tokens generated.", own, Counter::new(it.tokens));
        }
        job.ranks.iter().for_each(|rank| self.rank(&job.name, rank));
    }

    fn run_stats(&mut self, job: &str, stats: &RunStats) {
        let own = &[("job_name", job)];
        let help = "Time spent running, less that between a fault and its verdict.";
        self.add("useful_seconds", help, own, Counter::new(stats.useful.as_secs_f64()));
        let help = "Time since the job first ran.";
        self.add("watched_seconds", help, own, Counter::new(stats.watched.as_secs_f64()));
        // Every kind is listed from the start, or `increase` would miss its first incident.
        for kind in Kind::iter() {
            let labels = &[own[0], ("kind", kind.into())];
            let count = |all: &BTreeMap<_, u64>| Counter::new(*all.get(&kind).unwrap_or(&0));
            let help = "Incidents, including those that restart nothing.";
            self.add("incidents", help, labels, count(&stats.incidents));
            self.add("restarts", "Restarts after a fault.", labels, count(&stats.restarts));
        }
        let help = "From a fault's first sign to its verdict.";
        self.add("detection_seconds", help, own, stats.detection.0.clone());
        let help = "From a verdict to running again.";
        self.add("recovery_seconds", help, own, stats.recovery.0.clone());
    }

    fn rank(&mut self, job: &str, rank: &Rank) {
        let number = rank.rank.to_string();
        let own = &[("job_name", job), ("rank", &number), ("node", &rank.node)];
        let help = "1 for the state that the rank is in.";
        self.states::<RankState>("rank_state", help, own, &rank.state);
        if let Some(step) = rank.step {
            self.add("rank_step", "The last step that the rank reported.", own, Gauge::new(step));
        }
        if let Some(lag) = rank.lag.map(Gauge::new) {
            self.add("rank_lag_collectives", "How far it trails its foremost peer.", own, lag);
            let help = "For how long its peers have been waiting for it.";
            self.add("rank_lag_seconds", help, own, Gauge::new(seconds(rank.late_ms)));
            let help = "Time spent in collectives. A straggler spends the least.";
            self.add("rank_wait_seconds", help, own, Counter::new(seconds(rank.waited_ms)));
        }
    }

    /// Adds a gauge for each state of `S`, which is 1 for the `current` state and 0 for the rest.
    fn states<S>(&mut self, name: Name, help: Name, own: &Labels, current: &str)
    where
        S: IntoEnumIterator + Display,
    {
        for state in S::iter().map(|state| state.to_string()) {
            self.add(name, help, &[own, &[("state", &state)]].concat(), flag(state == current));
        }
    }

    fn add(&mut self, name: Name, help: Name, labels: &Labels, metric: impl Metric) {
        let labels = labels.iter().map(|&(key, value)| (key, value.into())).collect();
        self.0.entry((name, help)).or_default().push((labels, Box::new(metric)));
    }
}

fn flag(is_set: bool) -> Gauge {
    Gauge::new(is_set.into())
}

fn seconds(millis: u64) -> f64 {
    millis as f64 / 1000.0
}

#[cfg(test)]
mod tests {
    use ringkeeper_proto::operator::{Checkpoint, Controller, Incident, Node, Traffic};

    use super::*;
    use crate::ControllerEvent;

    /// Each line, with the value of a sample as a number, since `0` and `0.0` are the same.
    fn lines(page: &str) -> Vec<String> {
        let normalise = |line: &str| match line.rsplit_once(' ').map(|it| (it.0, it.1.parse())) {
            Some((series, Ok::<f64, _>(value))) => format!("{series} {value}"),
            _ => line.into(),
        };
        let mut lines: Vec<_> = page.lines().map(normalise).collect();
        lines.sort();
        lines
    }

    #[test]
    fn every_name_type_and_label_is_as_the_first_release_wrote_it() {
        let rank = Rank {
            node: "n0".into(),
            state: "late".into(),
            step: Some(7),
            lag: Some(2),
            late_ms: 1500,
            waited_ms: 250,
            ..Rank::default()
        };
        let job = Job {
            name: "a \"b\" \\ é\n".into(),
            run: 1,
            epoch: 2,
            state: "recovering".into(),
            ranks: vec![rank],
            checkpoint: Some(Checkpoint { step: 5, age_ms: 2000, ..Checkpoint::default() }),
            traffic: Some(Traffic { active: 1, queued: 2, tokens: 3 }),
            ..Job::default()
        };
        let incident = Incident {
            id: 1,
            run: 1,
            epoch: 1,
            kind: "rank-exited".into(),
            outcome: "restarted".into(),
            detected_after_ms: 250,
            recovered_at: Some("now".into()),
            recovered_after_ms: Some(3000),
            ..Incident::default()
        };
        let (jobs, incidents, mut history) = (vec![job], vec![incident], History::default());
        history.apply(ControllerEvent::Committed { jobs: jobs.clone(), incidents });
        let nodes = vec![Node { name: "n0".into(), state: "ready".into(), ..Node::default() }];
        let status = Status { controller: Some(Controller::default()), nodes, jobs };

        let released = include_str!("../tests/metrics-0.1.0.txt");
        let released = released.replace("0.1.0", env!("CARGO_PKG_VERSION"));
        let mut lines_now = lines(&render(Some(&status), &mut history));
        let newer_kinds = [Kind::EngineCorrupt, Kind::GatewayFailed].map(<&str>::from);
        lines_now.retain(|line| !newer_kinds.iter().any(|kind| line.contains(kind)));
        assert_eq!(lines_now, lines(&released));
    }
}
