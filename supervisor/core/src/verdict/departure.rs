//! Finds the rank whose departure made its peers fail or wait, though it shows no failure itself.
//!
//! Such a rank has exited with code 0, or has closed its connections and is still cleaning up.

use std::time::Duration;

use super::failure::label_errors;
use super::waits::waiting_ranks;
use super::{Failure, JobView, SeenRank, Verdict, blame_failures, evidence, notes};
use crate::Kind;

const CLOSED_ITS_GROUPS: &str = "closed its process groups while it was still needed";

/// Blames the rank that `victims` complain of. The first of them failed `age` ago.
pub(super) fn blame_for_failures(
    view: &JobView,
    victims: &[Failure],
    age: Duration,
) -> Option<Verdict> {
    let is_victim = |seen: &SeenRank| {
        victims.iter().any(|it| it.is_certain() && it.rank.rank == Some(seen.rank))
            || notes::has_lost_a_peer(seen.process)
    };
    let others = || view.known().filter(|seen| !is_victim(seen));
    let living = || others().filter(|seen| seen.process.is_alive());

    let raised = || {
        let (seen, errors) = living().find_map(|seen| Some((seen, own_errors(seen)?)))?;
        let mut verdict = Verdict::new(Kind::RankExited, age);
        verdict.blame(view.culprit(seen), "raised an exception, and was slow to exit");
        verdict.evidence.extend(label_errors(&errors));
        Some(verdict)
    };
    let left = || {
        let mut verdict = Verdict::new(Kind::RankExited, age);
        let seen = living().find(|seen| seen.process.has_closed_its_groups())?;
        verdict.blame(view.culprit(seen), CLOSED_ITS_GROUPS);
        Some(verdict)
    };
    let with_victims = |mut verdict: Verdict| {
        verdict
            .evidence
            .extend(victims.iter().filter(|it| it.is_certain()).map(Failure::as_victim));
        evidence::attach_notes(view, &mut verdict);
        verdict
    };
    let exited = || {
        // A rank that finished long before its peer failed was not what that peer missed.
        let recently = age + view.job.spec.timeouts.collective;
        let leavers = others().filter(|seen| is_main(view, *seen) && seen.process.has_succeeded());
        let exits = leavers
            .filter_map(|it| Failure::of(view.culprit(it), it.process, it.process.exit.as_ref()));
        let leaver = exits.filter(|it| it.age() <= recently).max_by_key(Failure::age)?;
        blame_failures(&[&[leaver], victims].concat())
    };
    // A rank that shows no error of its own is blamed only if a victim surely missed a rank.
    let departed = || {
        victims.iter().find(|it| it.has_lost_a_rank())?;
        exited().or_else(|| left().map(with_victims))
    };
    raised().map(with_victims).or_else(departed)
}

/// Turns a stall that has no culprit into a verdict on the ranks that have closed their groups.
/// Their counters went with those, so they do not show as late.
pub(super) fn blame_for_stall(view: &JobView, verdict: &mut Verdict) {
    // A rank whose groups the hook cannot read looks the same, but may be seen to wait.
    let waiting = waiting_ranks(view);
    let others = view.known().filter(|it| is_main(view, *it) && !waiting.contains(&it.rank));
    for seen in others.filter(|it| it.process.has_closed_its_groups()) {
        verdict.kind = Kind::RankStuck;
        verdict.blame(view.culprit(seen), CLOSED_ITS_GROUPS);
    }
}

/// The errors of a living rank, if it has failed by itself.
fn own_errors(SeenRank { process, .. }: SeenRank) -> Option<Vec<String>> {
    // A healthy script may do any amount of work while it handles an exception.
    let handled = notes::exception(process).filter(|_| process.has_closed_its_groups());
    let printed = || process.diagnosis.has_own_error.then(|| process.diagnosis.errors.clone());
    handled.map(|error| vec![error.to_owned()]).or_else(printed)
}

fn is_main(view: &JobView, seen: SeenRank) -> bool {
    seen.assigned.role == view.job.spec.main_role()
}
