//! Detects `job-stalled` in a training job that has made progress and now does nothing.
//!
//! No rank need be waiting for another, so no counter shows such a hang. Any output, I/O or use of
//! a processor or GPU, by any rank, counts as a sign of life.

use std::time::Duration;

use super::{JobView, SeenRank, Verdict, collective};
use crate::spec::{IdleTimeout, Intent};
use crate::{Epoch, Kind, Phase, Short, StartPhase};

/// The least time that a rank gets by default once it has closed its groups. It may be waiting for
/// an upload, and it keeps no peer waiting.
const MIN_WIND_DOWN: Duration = Duration::from_secs(60);

pub(super) fn stalled(view: &JobView) -> Option<Verdict> {
    let limit = limit(view).filter(|limit| view.since_progress >= *limit)?;
    let age = inactive_for(view)?.min(view.since_progress);
    if living(view).any(|seen| age < limit_of(view, seen, limit)) {
        return None;
    }
    let mut verdict = collective::blame_laggards(view, |_| true).unwrap_or_else(|| Verdict {
        needs_new_ranks: true,
        ..Verdict::new(Kind::JobStalled, age)
    });
    if verdict.kind == Kind::JobStalled && view.has_a_finished_rank() {
        for seen in living(view).filter(|seen| seen.assigned.role == view.job.spec.main_role()) {
            verdict.blame(view.culprit(seen), "did not exit after its peers had finished");
        }
    }
    verdict.evidence.push(format!(
        "for {} (`timeouts.idle`) no rank has made progress, printed, or used a processor, a disk \
         or a GPU",
        Short(age)
    ));
    Some(verdict)
}

/// Whether the ranks were still at work `timeouts.idle` after their last progress.
pub(crate) fn is_busy_without_progress(view: &JobView) -> bool {
    let busy_for = || Some(view.since_progress.saturating_sub(inactive_for(view)?));
    limit(view).is_some_and(|limit| view.since_progress >= limit && busy_for() >= Some(limit))
}

/// `timeouts.idle`, if it applies to the job now.
fn limit(view: &JobView) -> Option<Duration> {
    let (job, spec) = (view.job, &view.job.spec);
    let applies = (spec.intent == Intent::Training && spec.serve.is_none())
        && (job.progress_epoch > Epoch(0) || job.budget.has_seen_progress())
        && matches!(job.phase, Phase::Launching | Phase::Running)
        && !(spec.timeouts.idle == IdleTimeout::Auto && is_only_an_engine(view));
    spec.timeouts.idle_limit().filter(|_| applies)
}

/// Whether the job is an engine, which makes collectives as it starts and then waits for requests,
/// also with no gateway. A trainer may start an engine too, to generate its samples.
fn is_only_an_engine(view: &JobView) -> bool {
    let has_engine = |seen: SeenRank| {
        seen.process.start.marks.iter().any(|(phase, _)| *phase == StartPhase::FirstToken)
    };
    let trains = |seen: SeenRank| seen.process.has_hook_counters() || seen.process.step.is_some();
    view.known().any(has_engine) && !view.known().any(trains)
}

/// How long one rank may do nothing.
fn limit_of(view: &JobView, SeenRank { process, .. }: SeenRank, limit: Duration) -> Duration {
    let timeouts = &view.job.spec.timeouts;
    if process.long_work_age.is_some_and(|age| age < limit) {
        limit.max(timeouts.busy)
    } else if timeouts.idle == IdleTimeout::Auto && process.has_closed_its_groups() {
        limit.max(MIN_WIND_DOWN)
    } else {
        limit
    }
}

/// How long all living ranks have done nothing. `None` unless all are launched and heard.
fn inactive_for(view: &JobView) -> Option<Duration> {
    let is_seen = |seen: SeenRank| {
        seen.process.pid.is_some() && view.nodes.is_fresh(view.now, &seen.assigned.node)
    };
    let inactivity = |SeenRank { process, .. }: SeenRank| {
        // A program that uses the SDK says by itself when it is busy, and is believed.
        let reports = process.heartbeat_age.is_some() || process.step.is_some();
        let declared = process.long_work_age.filter(|_| reports);
        process.inactive_for().min(declared.unwrap_or(Duration::MAX))
    };
    living(view).map(inactivity).min().filter(|_| view.all(is_seen))
}

fn living<'a>(view: &JobView<'a>) -> impl Iterator<Item = SeenRank<'a>> + use<'a> {
    view.known().filter(|seen| seen.process.is_alive())
}
