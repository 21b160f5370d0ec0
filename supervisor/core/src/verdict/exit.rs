//! Detects `rank-exited`, and decides which of several dead ranks died first.

use std::cmp::Reverse;
use std::time::Duration;

use super::{Failure, JobView, SeenRank, Verdict, departure, frozen};
use crate::signal::{Ending, Exit};
use crate::{Kind, Phase};

/// How long a program may take from its error to its exit. Python with torch takes about a second.
const MAX_TEARDOWN: Duration = Duration::from_secs(3);

pub(super) fn exited(view: &JobView) -> Option<Verdict> {
    let failures: Vec<_> = view.known().filter_map(|seen| failure(view, seen)).collect();
    // A serving job fails as soon as a rank loses part of its engine, without waiting for the rank
    // to exit. Other jobs may start and kill engines at will, as a script that warms the caches
    // before it serves does.
    let job = view.job;
    let is_serving = job.spec.serve.is_some() && job.phase == Phase::Running && !job.uses_sdk;
    let ends_the_epoch = |it: &&Failure| {
        it.has_exited() || is_serving && it.is_certain() && it.age() <= view.watched
    };
    let age = failures.iter().filter(ends_the_epoch).map(Failure::age).max()?;

    // A program with a timeout of its own gives up on a frozen peer before we do.
    if !failures.iter().any(Failure::was_killed)
        && let Some(mut frozen) = frozen::silent_for(view, age + frozen::MIN_SILENCE)
    {
        frozen.evidence.extend(failures.iter().filter(ends_the_epoch).map(Failure::as_victim));
        return Some(frozen);
    }
    let verdict = blame_failures(&failures)?;
    let certain = || failures.iter().filter(|it| it.is_certain());
    if !certain().all(Failure::complains_of_a_peer) {
        return Some(verdict);
    }
    // A rank that fails may close its connections well before its process ends.
    let has_failed = |rank| certain().any(|it| it.rank.rank == rank);
    let may_be_dying = |seen: SeenRank| seen.process.is_alive() && !has_failed(Some(seen.rank));
    if age < MAX_TEARDOWN && view.known().any(may_be_dying) {
        return None;
    }
    let blames_a_victim = has_failed(verdict.culprits[0].rank);
    let cause = blames_a_victim.then(|| departure::blame_for_failures(view, &failures, age));
    cause.flatten().or(Some(verdict))
}

fn failure<'a>(view: &JobView<'a>, seen: SeenRank<'a>) -> Option<Failure> {
    // A rank that its node ended while it had no controller is judged by `node::abandoned`.
    let is_own_fault = |exit: &&Exit| !exit.ordered || seen.process.abandoned.is_none();
    let is_fault =
        |exit: &&Exit| exit.how != Ending::SUCCESS || exit.ordered || is_needed(view, seen);
    let exit = seen.process.exit.as_ref().filter(is_own_fault).filter(is_fault);
    Failure::of(view.culprit(seen), seen.process, exit)
}

/// Blames every rank whose end no peer's failure can explain, or else the first that failed by
/// itself.
pub(crate) fn blame_failures(failures: &[Failure]) -> Option<Verdict> {
    let certain: Vec<_> = failures.iter().filter(|it| it.is_certain()).collect();
    let explains_them =
        |it: &Failure| !certain.is_empty() && certain.iter().all(|other| it.may_explain(other));
    let failures = failures.iter().filter(|it| it.is_certain() || explains_them(it));

    let first = failures.clone().min_by_key(|it| (it.complains_of_a_peer(), Reverse(it.age())))?;
    let any_killed = failures.clone().any(Failure::was_killed);
    let (culprits, victims): (Vec<_>, Vec<_>) =
        failures.partition(|it| if any_killed { it.was_killed() } else { it.rank == first.rank });

    let mut verdict = Verdict::new(Kind::RankExited, first.age());
    for failure in &culprits {
        verdict.blame(failure.culprit(), failure.detail());
    }
    let victims = || victims.iter().filter(|it| it.is_certain());
    // A rank that exits with code 0 has no error to show, so its first victim's is shown.
    let complaint = victims().find_map(|it| it.complaint()).filter(|_| culprits[0].has_left());
    verdict
        .evidence
        .extend(culprits[0].evidence(victims().map(|it| it.as_victim()).chain(complaint)));
    Some(verdict)
}

/// Whether a rank that left without an error has left others hanging.
fn is_needed<'a>(view: &JobView<'a>, leaver: SeenRank<'a>) -> bool {
    let awaits_leaver = |peer: SeenRank<'a>| {
        let broke = view.sdk(peer).is_some_and(|sdk| sdk.breakage.is_some());
        let cannot_form = view.has_offered(peer) && !view.has_offered(leaver);
        let is_ahead = peer.process.counters.iter().filter(|at| at.is_waiting()).any(|ahead| {
            leaver.process.counters.iter().any(|behind| {
                behind.communicator == ahead.communicator && behind.entered < ahead.entered
            })
        });
        broke || cannot_form || is_ahead
    };
    view.job.spec.serve.is_some()
        || view.known().filter(|peer| peer.process.is_alive()).any(awaits_leaver)
}
