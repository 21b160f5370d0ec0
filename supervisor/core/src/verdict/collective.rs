//! Detects `rank-stuck` and `job-stalled` from the collective counters that ranks publish.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use super::waits::{Member, Wait, communicators, waiting_ranks};
use super::{JobView, SeenRank, Verdict, departure, frozen, mismatch, name_ranks, node};
use crate::signal::{CounterKind, CounterSource, Counters, Process};
use crate::{Kind, Phase, Short};

/// A live rank that has not entered the collective, send or receive in which its peers wait.
pub(crate) struct Laggard<'a> {
    pub seen: SeenRank<'a>,
    pub waited: Duration,
    pub detail: String,
    /// Whether it shows signs of work, other than spinning in a hang.
    is_at_work: bool,
}

pub(crate) fn laggards<'a>(view: &JobView<'a>) -> Vec<Laggard<'a>> {
    let communicators = communicators(view);
    let waits: Vec<_> = communicators.iter().flatten().filter(|it| it.wait != Wait::No).collect();
    let mut laggards = Vec::new();
    for members in communicators.iter().filter(|it| max_wait(view, it[0].at).is_some()) {
        let ahead: Vec<_> = members.iter().filter(|it| it.wait == Wait::Certain).collect();
        let behind = members.iter().filter(|it| it.wait == Wait::No && it.seen.process.is_alive());
        laggards.extend(behind.filter_map(|behind| laggard(view, behind, &ahead, &waits)));
    }
    laggards.sort_by_key(|it| (it.seen.rank, it.is_at_work, Reverse(it.waited)));
    laggards.dedup_by_key(|it| it.seen.rank);
    laggards
}

/// Whether `behind` holds up any of `peers`, without itself being in one of the job's `waits`.
fn laggard<'a>(
    view: &JobView<'a>,
    behind: &Member<'a>,
    peers: &[&Member<'a>],
    waits: &[&Member<'a>],
) -> Option<Laggard<'a>> {
    let Member { seen, at, .. } = *behind;
    let ahead = || peers.iter().filter(|peer| peer.awaits(at));
    let longest = ahead().max_by_key(|peer| peer.held_for())?;
    let is_gpu_behind = ahead().any(|peer| peer.at.entered <= at.enqueued);

    // A process that itself waits, on any communicator, is no first cause. But if its GPU has not
    // reached what the host has enqueued, the hook only sees the host wait for that GPU.
    let own_waits = || waits.iter().filter(|it| it.seen.rank == seen.rank);
    let is_on_host = |wait: &Member| wait.at.source == CounterSource::Hook;
    if own_waits().any(|it| it.process() == behind.process() && !(is_gpu_behind && is_on_host(it)))
    {
        return None;
    }

    // NCCL spins on the processor while anything is enqueued, in this process or another.
    let has_spinning_sibling = own_waits().any(|it| it.wait == Wait::Certain && !is_on_host(it));
    let is_at_work = if is_gpu_behind || has_spinning_sibling {
        works_without_spinning(view, seen.process)
    } else {
        is_working(view, seen.process)
    };
    let waited = match at.kind {
        CounterKind::Collectives => longest.held_for().min(at.age),
        // A receive may be posted long before it is needed, while both ends go on with other work.
        _ => still_for(longest.seen.process).min(still_for(seen.process)),
    };
    let waited = waited.min(max_wait(view, at)?);
    let ranks = name_ranks(ahead().map(|peer| peer.seen.rank).collect::<BTreeSet<_>>());
    let cause =
        if is_gpu_behind { ", which it has enqueued and its GPU has not reached" } else { "" };
    let detail =
        format!("kept {ranks} waiting for {} in {}{cause}", Short(waited), describe(longest.at));
    Some(Laggard { seen, waited, detail, is_at_work })
}

pub(super) fn stuck(view: &JobView) -> Option<Verdict> {
    // A frozen rank is left to the `rank-frozen` verdict, which has its own timeout.
    blame_laggards(view, |it| {
        it.waited >= timeout_if(view, it.is_at_work)
            && it.seen.process.silence() < frozen::MIN_SILENCE
    })
}

pub(super) fn blame_laggards(view: &JobView, is_due: impl Fn(&Laggard) -> bool) -> Option<Verdict> {
    let mut verdict = Verdict::new(Kind::RankStuck, Duration::ZERO);
    for Laggard { seen, waited, detail, .. } in laggards(view).into_iter().filter(is_due) {
        verdict.age = verdict.age.max(waited);
        verdict.blame(view.culprit(seen), detail);
    }
    verdict.if_anyone_is_blamed()
}

/// Blames each survivor that was told to abort and has not come back to the rendezvous.
pub(super) fn will_not_abort(view: &JobView) -> Option<Verdict> {
    let plan = &view.job.plan;
    if view.job.phase != Phase::Launching || !view.job.uses_sdk {
        return None;
    }
    let mut verdict = Verdict::new(Kind::RankStuck, view.watched);
    for seen in view.fresh().filter(|seen| seen.assigned.launch <= plan.ready_epoch.0) {
        if !view.has_offered(seen) && view.watched >= timeout_for(view, seen.process) {
            let detail = format!("did not leave the aborted ring within {}", Short(view.watched));
            verdict.blame(view.culprit(seen), detail);
        }
    }
    verdict.if_anyone_is_blamed()
}

/// Detects that the job as a whole makes no progress.
pub(super) fn stalled(view: &JobView) -> Option<Verdict> {
    broken(view).or_else(|| deadlocked(view)).or_else(|| engine_stalled(view))
}

/// Detects a stall that the gateway reports. A hung engine spins, so use of the processor is no
/// sign of work. A laggard is named, and never delays the verdict.
fn engine_stalled(view: &JobView) -> Option<Verdict> {
    let stall = view.stall.as_ref().filter(|_| view.job.phase == Phase::Running)?;
    let (age, recently) = (stall.age.min(view.watched), view.job.spec.timeouts.collective / 2);
    let is_at_work = view.fresh().any(|seen| works_without_spinning(view, seen.process))
        || node::is_moving(view, recently);
    if age < timeout_if(view, is_at_work) {
        return None;
    }
    let mut verdict = blame_laggards(view, |it| it.waited >= recently)
        .unwrap_or_else(|| Verdict::new(Kind::JobStalled, age));
    verdict.age = verdict.age.max(age);
    verdict.evidence.push(format!("the engine had work and did none for {}", Short(age)));
    verdict.evidence.extend(stall.evidence.iter().cloned());
    Some(verdict)
}

fn broken(view: &JobView) -> Option<Verdict> {
    // Wait long enough for a death or a lost node to show itself as the cause.
    let limit = view.job.spec.timeouts.silent + Duration::from_millis(400);
    let mut verdict = Verdict::new(Kind::JobStalled, view.broken_for.filter(|age| *age >= limit)?);
    verdict.evidence.push("the ring broke, though every rank lives".into());
    verdict.evidence.extend(view.known().filter_map(|seen| {
        Some(format!("rank {}: {}", seen.rank, view.sdk(seen)?.breakage.as_ref()?.reason))
    }));
    Some(verdict)
}

fn deadlocked(view: &JobView) -> Option<Verdict> {
    let communicators = communicators(view);
    let members = || communicators.iter().flatten();
    let waiting = || members().filter(|it| it.wait == Wait::Certain);
    let longest_wait = waiting().filter_map(|it| max_wait(view, it.at)).max()?;
    let still = members().map(Member::held_for).min()?.min(longest_wait);
    let waiters: BTreeSet<_> = waiting().map(|it| it.seen.rank).collect();
    let in_collectives = waiting().filter(|it| it.at.kind == CounterKind::Collectives);
    let in_collectives: BTreeSet<_> = in_collectives.map(|it| it.seen.rank).collect();
    let is_at_work = |seen: SeenRank| match waiters.contains(&seen.rank) {
        false => is_working(view, seen.process),
        // A rank may do long work while a receive that it has posted early is open.
        true => !in_collectives.contains(&seen.rank) && works_without_spinning(view, seen.process),
    };
    // On a GPU, a collective may be queued behind long work.
    let limit = timeout_if(view, view.fresh().any(is_at_work) || any_gpu_works(view));
    // A job with a laggard gets a `rank-stuck` verdict instead, once that rank's time is up.
    if still < limit || !laggards(view).is_empty() {
        return None;
    }
    let mut verdict = Verdict::new(Kind::JobStalled, still);
    if let Some(mismatch) = mismatch::by_notes(view, still) {
        verdict = mismatch;
    } else if let Some(seen) = awaited_sender(view, &communicators) {
        verdict.kind = Kind::RankStuck;
        let detail = format!("is the only rank that waited for no other for {}", Short(still));
        verdict.blame(view.culprit(seen), detail);
    } else {
        departure::blame_for_stall(view, &mut verdict);
    }
    verdict.evidence.push(format!("no collective moved for {}", Short(still)));
    verdict.evidence.extend(waiting().map(|Member { seen, at, .. }| match at.kind {
        CounterKind::OtherWaits => format!("rank {} waits for a message", seen.rank),
        _ => format!("rank {} waits in {}", seen.rank, describe(at)),
    }));
    Some(verdict)
}

/// Finds by elimination the rank that holds up a pipeline whose counters do not say who waits for
/// whom: the only live one that waits for nothing.
fn awaited_sender<'a>(view: &JobView<'a>, communicators: &[Vec<Member>]) -> Option<SeenRank<'a>> {
    let (mut for_unknown, mut for_known) = (BTreeSet::new(), BTreeSet::new());
    for members in communicators {
        let is_unknown = members.len() == 1 && members[0].at.kind != CounterKind::Collectives;
        let waiters = members.iter().filter(|it| it.wait == Wait::Certain).map(Member::process);
        if is_unknown { &mut for_unknown } else { &mut for_known }.extend(waiters);
    }
    let waiting = waiting_ranks(view);
    let mut others = view.known().filter(|it| it.process.is_alive() && !waiting.contains(&it.rank));
    let only = others.next().filter(|_| others.next().is_none())?;
    // The waits of a rank that has no counters, or whose node is not heard, would not show.
    let is_seen = communicators.iter().flatten().any(|it| it.seen.rank == only.rank);
    let is_awake = only.process.silence() < frozen::MIN_SILENCE;
    (is_seen && is_awake && !for_unknown.is_subset(&for_known)).then_some(only)
}

/// The longest that a wait on these counters can have been a fault, if it can be one at all. A
/// server's later stages may wait for a message whenever it has no request.
fn max_wait(view: &JobView, at: &Counters) -> Option<Duration> {
    if at.kind == CounterKind::Collectives || view.job.spec.serve.is_none() {
        return Some(view.watched);
    }
    Some(view.stall.as_ref()?.age.min(view.watched))
}

fn still_for(process: &Process) -> Duration {
    process.counters.iter().map(|at| at.age).min().unwrap_or_default()
}

fn timeout_for(view: &JobView, process: &Process) -> Duration {
    timeout_if(view, is_working(view, process))
}

fn timeout_if(view: &JobView, is_at_work: bool) -> Duration {
    let timeouts = &view.job.spec.timeouts;
    let timeout = if is_at_work { timeouts.for_work() } else { timeouts.collective };
    if view.looks_ahead { timeout - super::ras::lead(timeout) } else { timeout }
}

fn is_working(view: &JobView, process: &Process) -> bool {
    process.idle < view.job.spec.timeouts.collective / 2 || gpu_works(view, process)
}

fn works_without_spinning(view: &JobView, process: &Process) -> bool {
    process.long_work_age.is_some_and(|age| age < view.job.spec.timeouts.collective / 2)
        || gpu_works(view, process)
}

fn any_gpu_works(view: &JobView) -> bool {
    view.fresh().any(|seen| gpu_works(view, seen.process))
}

fn gpu_works(view: &JobView, process: &Process) -> bool {
    process.gpu_idle.is_some_and(|idle| idle < view.job.spec.timeouts.collective / 2)
}

pub(super) fn describe(counters: &Counters) -> String {
    let call = match counters.kind {
        CounterKind::Collectives => "collective",
        CounterKind::Sends => "send",
        CounterKind::Receives => "receive",
        CounterKind::OtherWaits => "message",
    };
    match &counters.latest {
        Some(latest) => format!("{call} {} ({latest})", counters.entered),
        None => format!("{call} {}", counters.entered),
    }
}
