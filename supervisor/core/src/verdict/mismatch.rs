//! Detects `mismatch`: ranks that cannot form a ring, or that entered different collectives.

use std::collections::BTreeMap;
use std::time::Duration;

use super::collective::describe;
use super::waits::{Member, communicators};
use super::{JobView, SeenRank, Verdict, name_ranks, notes};
use crate::signal::Offer;
use crate::{Kind, transport};

/// How long other ranks get to enter the collective and form a majority. A tie that they could
/// break waits for `timeouts.silent`.
const VOTE_WINDOW: Duration = Duration::from_millis(200);

pub(super) fn incompatible(view: &JobView) -> Option<Verdict> {
    if !view.job.plan.roster.is_empty() || !view.all(|seen| view.has_offered(seen)) {
        return None;
    }
    let (ranks, offers): (Vec<SeenRank>, Vec<Offer>) =
        view.known().filter_map(|seen| Some((seen, view.sdk(seen)?.offer.clone()?))).unzip();
    if offers.is_empty() || transport::choose(&offers).is_some() {
        return None;
    }
    let claims = ranks.into_iter().zip(offers.iter().map(describe_offer));
    let mut verdict = blame_the_minority(view, claims, Duration::ZERO);
    verdict.evidence.push("all ranks need one build, one NCCL and a transport in common".into());
    Some(Verdict { is_permanent: true, ..verdict })
}

fn describe_offer(Offer { protocol, transports, memory, library, .. }: &Offer) -> String {
    let nccl = if library.is_empty() { String::new() } else { format!(", with NCCL {library}") };
    let transports = transports.join(" or ");
    format!("offered protocol {protocol} over {transports}, in {memory} memory{nccl}")
}

pub(super) fn diverged(view: &JobView) -> Option<Verdict> {
    communicators(view)
        .iter()
        .find_map(|members| by_counters(view, members))
        .or_else(|| by_complaints(view))
}

fn by_counters<'a>(view: &JobView<'a>, members: &[Member<'a>]) -> Option<Verdict> {
    let mut by_position = BTreeMap::<u64, Vec<_>>::new();
    for &Member { seen, at, .. } in members.iter().filter(|it| it.at.latest.is_some()) {
        by_position.entry(at.entered).or_default().push((seen, at));
    }
    let split = by_position
        .into_values()
        .find(|level| level.iter().any(|(_, at)| at.latest != level[0].1.latest))?;
    let age = split.iter().map(|(_, at)| at.age).min()?;
    let claims = split.iter().map(|(seen, at)| (*seen, format!("entered {}", describe(at))));
    let verdict = blame_the_minority(view, claims, age);
    let is_open_tie = verdict.culprits.len() == split.len() && split.len() < members.len();
    let wait = if is_open_tie { view.job.spec.timeouts.silent } else { VOTE_WINDOW };
    (split.len() == view.job.plan.assignments.len() || age >= wait).then_some(verdict)
}

/// Explains a deadlock of `age` by ranks that wait in different functions at the same place. The
/// hook's counters do not say which function that is, but its notes do.
pub(super) fn by_notes(view: &JobView, age: Duration) -> Option<Verdict> {
    let mut by_place = BTreeMap::<&str, Vec<_>>::new();
    for seen in view.known() {
        for (place, function) in notes::awaited_collectives(seen.process) {
            by_place.entry(place).or_default().push((seen, function));
        }
    }
    let (place, split) =
        by_place.into_iter().find(|(_, calls)| calls.iter().any(|(_, it)| *it != calls[0].1))?;
    let claims = split.into_iter().map(|(seen, it)| (seen, format!("entered {it} as {place}")));
    Some(blame_the_minority(view, claims, age))
}

/// Blames the rank that most complaints involve, for when the counters no longer show the mismatch.
fn by_complaints(view: &JobView) -> Option<Verdict> {
    let age = view.broken_for.filter(|age| *age >= VOTE_WINDOW)?;
    let complaints: Vec<_> = view
        .known()
        .filter_map(|seen| Some((seen.rank, view.sdk(seen)?.breakage.as_ref()?)))
        .filter(|(_, breakage)| breakage.mismatch)
        .collect();
    let mentions =
        |rank| complaints.iter().filter(|(by, it)| *by == rank || it.peer == Some(rank)).count();
    let most = view.known().map(|seen| mentions(seen.rank)).max().filter(|most| *most > 0)?;
    let mut verdict = Verdict::new(Kind::Mismatch, age);
    for seen in view.known().filter(|seen| mentions(seen.rank) == most) {
        verdict.blame(view.culprit(seen), "entered another collective than a peer");
    }
    let reasons = complaints.iter().map(|(by, breakage)| format!("rank {by}: {}", breakage.reason));
    verdict.evidence.extend(reasons);
    let have_all_spoken = view.all(|seen| view.sdk(seen).is_some_and(|it| it.breakage.is_some()));
    let is_open_tie = verdict.culprits.len() > 1 && !have_all_spoken;
    (!is_open_tie || age >= view.job.spec.timeouts.silent).then_some(verdict)
}

/// Blames all ranks that differ from the largest group, and every rank if no group is largest.
fn blame_the_minority<'a>(
    view: &JobView<'a>,
    claims: impl Iterator<Item = (SeenRank<'a>, String)>,
    age: Duration,
) -> Verdict {
    let claims: Vec<_> = claims.collect();
    let group_size = |claim: &String| claims.iter().filter(|(_, other)| other == claim).count();
    let largest = claims.iter().map(|(_, claim)| group_size(claim)).max().unwrap_or(0);
    let (mut majority, mut minority): (Vec<_>, Vec<_>) =
        claims.iter().partition(|(_, claim)| group_size(claim) == largest);
    if majority.len() > largest || minority.is_empty() {
        (majority, minority) = (Vec::new(), claims.iter().collect());
    }

    let mut verdict = Verdict::new(Kind::Mismatch, age);
    for (seen, claim) in minority {
        verdict.blame(view.culprit(*seen), claim);
    }
    if let Some((_, claim)) = majority.first() {
        let ranks = name_ranks(majority.iter().map(|(seen, _)| seen.rank));
        verdict.evidence.push(format!("{ranks} {claim}"));
    }
    verdict
}
