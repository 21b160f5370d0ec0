//! `rank-exited`, and who among several dead ranks died first.

use std::cmp::Reverse;
use std::time::Duration;

use super::{Scene, Seen, Verdict, silence};
use crate::signal::{Ending, Exit};
use crate::{Culprit, Kind};

/// How long a program may take from its error to its exit. Python with torch takes about a second.
const TEARDOWN: Duration = Duration::from_secs(3);

pub(super) fn exited(scene: &Scene) -> Option<Verdict> {
    let exits: Vec<_> = scene
        .known()
        .filter_map(|seen| {
            // What its node did to it, for want of a controller, is judged later.
            let is_own_fault = |exit: &&Exit| !exit.ordered || seen.process.abandoned.is_none();
            let exit = seen.process.exit.as_ref().filter(is_own_fault)?;
            (exit.how != Ending::SUCCESS || exit.ordered || is_needed(scene, seen))
                .then(|| (scene.culprit(seen), exit))
        })
        .collect();
    let verdict = blame_exits(&exits)?;

    // A program with a timeout of its own gives up on a frozen peer before we do.
    if exits.iter().all(|(_, exit)| exit.how.may_be_a_consequence())
        && let Some(mut frozen) = silence::silent_for(scene, verdict.age + silence::NOTICEABLE)
    {
        frozen.evidence.extend(exits.iter().map(|(rank, exit)| as_victim(rank, exit)));
        return Some(frozen);
    }
    // A rank that fails may close its connections well before its process ends.
    let awaits_culprit = exits.iter().all(|(_, exit)| exit.complains_of_a_peer())
        && scene.known().any(|seen| seen.process.is_alive())
        && verdict.age < TEARDOWN;
    (!awaits_culprit).then_some(verdict)
}

/// Blames every rank that no peer's death can explain, or else the first to die of its own cause.
pub(crate) fn blame_exits(exits: &[(Culprit, &Exit)]) -> Option<Verdict> {
    let (first, first_exit) =
        exits.iter().min_by_key(|(_, exit)| (exit.complains_of_a_peer(), Reverse(exit.age)))?;
    let any_struck = exits.iter().any(|(_, exit)| !exit.how.may_be_a_consequence());
    let (culprits, victims): (Vec<_>, Vec<_>) = exits.iter().partition(|(rank, exit)| {
        if any_struck { !exit.how.may_be_a_consequence() } else { rank == first }
    });

    let mut verdict = Verdict::new(Kind::RankExited, first_exit.age);
    for (rank, exit) in &culprits {
        let early = if exit.how == Ending::SUCCESS { " while it was still needed" } else { "" };
        verdict.blame(rank.clone(), format_args!("{}{early}", exit.how));
    }
    verdict.evidence.extend(victims.iter().map(|(rank, exit)| as_victim(rank, exit)));
    verdict.evidence.extend(last_lines(culprits[0].1));
    Some(verdict)
}

pub(super) fn last_lines(exit: &Exit) -> impl Iterator<Item = String> {
    // What SIGKILL interrupts is seldom its cause.
    let shown = if exit.how == Ending::Signal(9) { 2 } else { usize::MAX };
    exit.last_lines[exit.last_lines.len().saturating_sub(shown)..]
        .iter()
        .map(|line| format!("| {line}"))
        .chain(exit.findings.iter().cloned())
}

fn as_victim(rank: &Culprit, exit: &Exit) -> String {
    format!("{rank} then {}", exit.how)
}

/// Whether a rank that left without an error has left others hanging.
fn is_needed<'a>(scene: &Scene<'a>, leaver: Seen<'a>) -> bool {
    let awaits_leaver = |peer: Seen<'a>| {
        let broke = scene.sdk(peer).is_some_and(|sdk| sdk.breakage.is_some());
        let cannot_form = scene.has_offered(peer) && !scene.has_offered(leaver);
        let is_ahead = peer.process.counters.iter().filter(|at| at.is_waiting()).any(|ahead| {
            leaver.process.counters.iter().any(|behind| {
                behind.communicator == ahead.communicator && behind.entered < ahead.entered
            })
        });
        broke || cannot_form || is_ahead
    };
    scene.job.spec.serve.is_some()
        || scene.known().filter(|peer| peer.process.is_alive()).any(awaits_leaver)
}
