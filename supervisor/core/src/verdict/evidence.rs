//! Adds to a verdict what the ranks and NCCL's RAS say of the fault, and compares RAS's blame with
//! ours.

use std::collections::BTreeMap;

use super::failure::label_errors;
use super::ras::responds;
use super::waits::waiting_ranks;
use super::{JobView, SeenRank, Verdict, name_ranks, notes};
use crate::signal::{Ras, Suspect};
use crate::{Kind, Rank};

/// The most bytes of notes for all ranks together. A job is stored whole, with its open incidents.
const MAX_NOTE_BYTES: usize = 16 << 10;
const MAX_SUSPECTS: usize = 8;

pub(super) fn attach(view: &JobView, verdict: &mut Verdict) {
    if let Kind::RankFrozen | Kind::RankStuck | Kind::JobStalled | Kind::Mismatch = verdict.kind {
        attach_errors(view, verdict);
        attach_ras(view, verdict);
        attach_notes(view, verdict);
    }
}

/// Adds a live rank's exception. An engine's worker lives on after one, while its peers wait for
/// it, and a script may hang in its `finally` before Python has printed one.
fn attach_errors(view: &JobView, verdict: &mut Verdict) {
    if let Some(seen) = view.known().find(|seen| seen.process.diagnosis.has_own_error) {
        verdict.evidence.push(format!("{} has logged an exception", view.culprit(seen)));
        verdict.evidence.extend(label_errors(&seen.process.diagnosis.errors));
    }
    let is_blamed = |seen: &SeenRank| verdict.culprits.iter().any(|it| it.rank == Some(seen.rank));
    let handled = view.known().filter(is_blamed).find_map(|seen| {
        Some(format!("rank {} is handling {}", seen.rank, notes::exception(seen.process)?))
    });
    verdict.evidence.extend(handled);
}

fn attach_ras(view: &JobView, verdict: &mut Verdict) {
    let reports = view.fresh().filter_map(|seen| seen.process.ras.as_ref());
    // A RAS report that is older than the fault says nothing about it.
    let reports = reports.filter(|ras| ras.age <= verdict.age);
    let Some(ras) = reports.min_by_key(|ras| (ras.suspects.is_empty(), ras.age)) else { return };
    let (suspects, excuses) = weigh(view, ras);
    // Of several suspects one may hold up the others, and RAS does not tell which.
    if let ([(_, Some(seen))], Kind::JobStalled) = (&suspects[..], verdict.kind) {
        verdict.kind = Kind::RankStuck;
        verdict.blame(view.culprit(*seen), "holds up the ring, says RAS");
    }
    for (suspect, ours) in suspects.into_iter().take(MAX_SUSPECTS) {
        verdict.ras_suspects.push(suspect.clone());
        let Suspect { rank, host, pid } = suspect;
        verdict.evidence.push(format!("RAS names rank {rank} (host {host}, pid {pid})"));
        verdict.evidence.push(compare(view, verdict, suspect, ours));
    }
    verdict.evidence.extend(ras.summary.iter().cloned());
    verdict.evidence.extend(excuses.into_iter().take(MAX_SUSPECTS));
}

/// A process that RAS names, and the rank of ours that it belongs to.
type Named<'a> = (&'a Suspect, Option<SeenRank<'a>>);

/// Sorts the processes that RAS names into suspects, and lines of evidence on those that our own
/// signals excuse.
fn weigh<'a>(view: &JobView<'a>, ras: &'a Ras) -> (Vec<Named<'a>>, Vec<String>) {
    let (mut suspects, mut excuses) = (Vec::new(), Vec::new());
    let mut sort = |list: &'a [Suspect], is_excused: &dyn Fn(SeenRank) -> bool, excuse: &str| {
        for suspect in list {
            match identify(view, suspect) {
                Some(seen) if is_excused(seen) => {
                    excuses.push(format!("RAS is no proof against rank {}: {excuse}", seen.rank));
                }
                ours => suspects.push((suspect, ours)),
            }
        }
    };
    // RAS relays answers from rank to rank, and loses those behind a rank that is frozen.
    let lost = "it runs, and its answer may have been lost on the way";
    sort(&ras.unheard, &|seen| responds(view, seen), lost);
    // RAS counts launches on the host. In a hang, a rank that synchronises has launched the fewest.
    let waiting = waiting_ranks(view);
    sort(&ras.suspects, &|seen| waiting.contains(&seen.rank), "it waits for its peers");
    (suspects, excuses)
}

/// Finds the rank that RAS means. Containers repeat each other's pids, and RAS may know a host by
/// another network's address, so the closest match wins.
fn identify<'a>(view: &JobView<'a>, suspect: &Suspect) -> Option<SeenRank<'a>> {
    let owners = view.known().filter(|seen| seen.process.own_pids.contains(&suspect.pid));
    owners.min_by_key(|seen| (address(view, *seen) != suspect.host, seen.rank.0 != suspect.rank))
}

fn compare(view: &JobView, verdict: &Verdict, suspect: &Suspect, ours: Option<SeenRank>) -> String {
    let Some(seen) = ours else { return "RAS disagrees: no rank of this job has that pid".into() };
    let (culprit, address) = (view.culprit(seen), address(view, seen));
    if verdict.culprits.iter().all(|it| it.rank != culprit.rank) {
        format!("RAS disagrees: that is {culprit}, which our evidence does not blame")
    } else if seen.rank.0 != suspect.rank {
        format!("RAS agrees on the process, which to us is part of rank {}", seen.rank)
    } else if address != suspect.host {
        format!("RAS agrees on rank and pid, but the ring knows that host as {address}")
    } else {
        "RAS agrees".into()
    }
}

fn address<'a>(view: &JobView<'a>, seen: SeenRank) -> &'a str {
    view.nodes.members.get(&seen.assigned.node).map_or("", |member| &member.address)
}

/// Adds the ranks' notes, with the culprits' first. Notes that several ranks share appear once.
pub(super) fn attach_notes(view: &JobView, verdict: &mut Verdict) {
    let mut authors = BTreeMap::<&[String], Vec<Rank>>::new();
    for seen in view.known().filter(|seen| !seen.process.notes.is_empty()) {
        authors.entry(&seen.process.notes).or_default().push(seen.rank);
    }
    let is_blamed = |rank: &Rank| verdict.culprits.iter().any(|it| it.rank == Some(*rank));
    let mut notes: Vec<_> = authors.into_iter().collect();
    notes.sort_by_key(|(_, ranks)| (!ranks.iter().any(is_blamed), ranks[0]));

    let mut room = MAX_NOTE_BYTES;
    for (lines, ranks) in notes {
        let Some(left) = room.checked_sub(lines.iter().map(String::len).sum()) else {
            verdict.evidence.push("there is no room for the notes of more ranks".into());
            break;
        };
        room = left;
        verdict.evidence.push(format!("from {}:", name_ranks(ranks)));
        verdict.evidence.extend(lines.iter().map(|line| format!("| {line}")));
    }
}
