//! What a drill found, as one document. It is the JSON, and the other formats are made from it.

mod files;
mod resource_usage;
mod suggested_timeouts;

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use ringkeeper_core::spec::JobSpec;
use ringkeeper_proto::millis;
use ringkeeper_proto::operator::Incident;
use serde::Serialize;

use self::resource_usage::ResourceUsage;
pub use self::resource_usage::Trend;
pub use self::suggested_timeouts::Suggestion;
use crate::Fault;
pub use crate::compat::in_report::*;
use crate::observe::JobView;
pub use crate::score::{Outcome, Problem, ProblemKind};
use crate::score::{Rules, score};
use crate::trial_record::{JobResult, Target, Trial};

const FORMAT: u32 = 1;

/// All that a drill found.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The version of this document's shape.
    pub format: u32,
    /// Whether the drill ran to its end, nothing failed, and at least one fault passed.
    pub passed: bool,
    /// Whether the drill ran to the end of its schedule.
    pub complete: bool,
    /// The seed that repeats the drill.
    pub seed: u64,
    /// The job's name.
    pub job: String,
    /// When the drill began, in RFC 3339.
    pub started_at: String,
    /// How long the drill took, without stopping the job.
    pub duration_ms: u64,
    /// The totals over all faults.
    pub summary: Summary,
    /// Each fault, in the order of injection.
    pub faults: Vec<Entry>,
    /// The problems that came between faults, or at the end.
    pub problems: Vec<Problem>,
    /// What limits the worth of the result.
    pub notes: Vec<String>,
    /// Timeouts that would leave ample room for the gaps that were seen.
    pub suggested_timeouts: Vec<Suggestion>,
    /// How the resources of this machine's daemons changed.
    pub trends: Vec<Trend>,
    /// The job's progress over time, if it showed any.
    pub throughput: Option<Throughput>,
}

/// The totals of a drill.
#[derive(Debug, Serialize)]
pub struct Summary {
    /// The faults that passed.
    pub passed: usize,
    /// The faults that failed.
    pub failed: usize,
    /// The faults that were skipped.
    pub skipped: usize,
    /// The faults that got the right verdict, or rightly none.
    pub blamed_right: usize,
    /// The restarts that nothing called for, during and between faults.
    pub false_restarts: usize,
    /// The share of the time since the job first ran that no restart took.
    pub useful_time: f64,
}

/// One fault. All times but `injected_ms` count from its injection.
#[derive(Debug, Default, Serialize)]
pub struct Entry {
    /// The fault that was injected or skipped.
    pub fault: Fault,
    /// What the fault hit, if it was injected.
    pub target: Option<Target>,
    /// All that a verdict had to name.
    pub culprits: Vec<Target>,
    /// How the fault came out.
    pub outcome: Outcome,
    /// Whether the fault passed. It is absent if the fault was skipped.
    pub passed: Option<bool>,
    /// Why the fault was skipped.
    pub skipped: Option<String>,
    /// When the fault took effect, from the drill's start.
    pub injected_ms: Option<u64>,
    /// When the job's status first showed trouble.
    pub seen_ms: Option<u64>,
    /// When the verdict came.
    pub detected_ms: Option<u64>,
    /// When the verdict's culprits were final.
    pub blamed_ms: Option<u64>,
    /// When the job was running again, or a harmless fault was over.
    pub recovered_ms: Option<u64>,
    /// When the first progress came after that.
    pub running_ms: Option<u64>,
    /// Whether the fault got the right verdict, or rightly none.
    pub blamed_right: Option<bool>,
    /// Whether NCCL's RAS named only ranks that were hit. It is absent if RAS named nobody.
    pub ras_right: Option<bool>,
    /// Why the fault failed.
    pub problems: Vec<Problem>,
    /// The incidents that the supervisor recorded during the fault.
    pub incidents: Vec<Incident>,
}

/// The job's rate of progress over the drill.
#[derive(Debug, Serialize)]
pub struct Throughput {
    /// What is counted: "steps", "collectives" or "tokens".
    pub unit: &'static str,
    /// The time that each rate spans.
    pub every_ms: u64,
    /// The rates, from the drill's start.
    pub per_second: Vec<f64>,
}

/// A report in the making.
#[derive(Default)]
pub(crate) struct ReportBuilder {
    seed: u64,
    started_at: String,
    pub entries: Vec<Entry>,
    pub problems: Vec<Problem>,
    pub resource_usage: ResourceUsage,
    /// When the job first ran.
    pub began: Option<Duration>,
    pub is_complete: bool,
    pub slowest_start: Option<Duration>,
    /// The longest jitter that the job had while it was left alone.
    pub longest_jitter: Option<Duration>,
    /// How often a storm has hit each kind of process in each way.
    pub hits: BTreeMap<String, usize>,
    /// The time that restarts took.
    downtime: Duration,
}

impl ReportBuilder {
    pub fn new(seed: u64, started_at: SystemTime) -> Self {
        let started_at = humantime::format_rfc3339_millis(started_at).to_string();
        Self { seed, started_at, ..Self::default() }
    }

    /// The time since the job first ran.
    pub fn elapsed(&self, now: Duration) -> Duration {
        now.saturating_sub(self.began.unwrap_or(now))
    }

    /// Scores a trial, and adds its entry.
    pub fn add(&mut self, trial: &Trial, rules: Rules) -> &Entry {
        let mut score = score(trial, rules);
        if !trial.hits.is_empty() {
            let hits: Vec<_> =
                trial.hits.iter().map(|(it, node)| format!("{it} on {node}")).collect();
            for problem in &mut score.problems {
                problem.detail = format!("after {}: {}", hits.join(" and "), problem.detail);
            }
        }
        for (label, _) in &trial.hits {
            *self.hits.entry(label.clone()).or_default() += 1;
        }
        let since = |at: Option<Duration>| Some(millis(at?.saturating_sub(trial.injected_at)));
        if trial.restarted || trial.result != JobResult::Continued {
            self.downtime +=
                trial.running_at.unwrap_or(trial.closed_at).saturating_sub(trial.injected_at);
        }
        let counts = score.outcome != Outcome::Skipped;
        self.entries.push_mut(Entry {
            fault: trial.fault,
            target: Some(trial.target.clone()),
            culprits: trial.expected.iter().flat_map(|verdict| verdict.culprits.clone()).collect(),
            outcome: score.outcome,
            passed: counts.then_some(score.outcome != Outcome::Failed),
            skipped: trial.inconclusive.clone().filter(|_| !counts),
            injected_ms: Some(millis(trial.injected_at)),
            seen_ms: since(trial.seen_at),
            detected_ms: since(score.detected_at),
            blamed_ms: since(score.blamed_at),
            recovered_ms: since(trial.restored_at),
            running_ms: since(trial.running_at),
            blamed_right: counts.then_some(score.blamed_right),
            ras_right: score.ras_right,
            problems: score.problems,
            incidents: trial.observed.incidents.iter().map(|it| it.incident.clone()).collect(),
        })
    }

    pub fn skip(&mut self, fault: Fault, reason: String) -> &Entry {
        self.entries.push_mut(Entry { fault, skipped: Some(reason), ..Entry::default() })
    }

    pub fn into_report(self, spec: &JobSpec, view: &JobView, end: Duration) -> Report {
        let count = |is: fn(&Entry) -> bool| self.entries.iter().filter(|it| is(it)).count();
        let problems = self.entries.iter().flat_map(|it| &it.problems).chain(&self.problems);
        let elapsed = self.elapsed(end).max(Duration::from_millis(1));
        let summary = Summary {
            passed: count(|it| it.passed == Some(true)),
            failed: count(|it| it.passed == Some(false)),
            skipped: count(|it| it.passed.is_none()),
            blamed_right: count(|it| it.blamed_right == Some(true)),
            false_restarts: problems.filter(|it| it.kind == ProblemKind::FalseRestart).count(),
            useful_time: elapsed.saturating_sub(self.downtime).div_duration_f64(elapsed),
        };
        let throughput = view.progress.last.map(|_| Throughput {
            unit: match (&spec.serve, view.progress.counts_collectives) {
                (Some(_), _) => "tokens",
                (None, true) => "collectives",
                (None, false) => "steps",
            },
            every_ms: millis(view.progress.width()),
            per_second: view.progress.rates(end),
        });
        let notes = [
            (!self.is_complete, "The drill was cut short."),
            (summary.passed + summary.failed == 0, "No fault was injected, so nothing is proven."),
            (
                throughput.is_none(),
                "No step or token was seen, nor a collective, so only time and the job's status say \
                 that it recovered.",
            ),
        ];
        let notes = notes.into_iter().filter(|it| it.0).map(|it| it.1.into());
        let notes = notes.chain(self.describe_hits());
        Report {
            format: FORMAT,
            passed: self.is_complete
                && self.problems.is_empty()
                && summary.failed == 0
                && summary.passed > 0,
            complete: self.is_complete,
            seed: self.seed,
            job: spec.name.clone(),
            started_at: self.started_at.clone(),
            duration_ms: millis(end),
            summary,
            notes: notes.chain(view.notes.iter().cloned()).collect(),
            suggested_timeouts: suggested_timeouts::suggest(&self, &spec.timeouts, &view.progress),
            trends: self.resource_usage.trends(),
            faults: self.entries,
            problems: self.problems,
            throughput,
        }
    }

    fn describe_hits(&self) -> Option<String> {
        let hits: Vec<_> = self.hits.iter().map(|(it, count)| format!("{it} {count}")).collect();
        let total: usize = self.hits.values().sum();
        (total > 0).then(|| format!("The storm's hits, {total} in all: {}.", hits.join(", ")))
    }
}
