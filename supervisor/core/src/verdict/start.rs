//! `start-failed`.

use super::exit::last_lines;
use super::{Scene, Verdict};
use crate::signal::{Ending, Exit};
use crate::{Culprit, Kind, Phase, Short};

/// A program that cannot be run, or a `prepare` that fails.
pub(super) fn refused(scene: &Scene) -> Option<Verdict> {
    let prepare = scene.job.unprepared().find_map(|node| {
        let process = scene.nodes.process(node, scene.job.prepare_slot())?;
        let exit =
            process.exit.as_ref().filter(|exit| exit.how != Ending::SUCCESS && !exit.ordered)?;
        Some(not_started("`prepare` on ", scene.nodes.culprit(node, None, process.pid), exit))
    });
    prepare.or_else(|| {
        scene.known().find_map(|seen| {
            let exit = seen.process.exit.as_ref()?;
            matches!(exit.how, Ending::NotStarted(_))
                .then(|| not_started("", scene.culprit(seen), exit))
        })
    })
}

pub(crate) fn not_started(what: &str, culprit: Culprit, exit: &Exit) -> Verdict {
    let mut evidence = vec![format!("{what}{culprit} {}", exit.how)];
    evidence.extend(last_lines(exit));
    Verdict {
        kind: Kind::StartFailed,
        culprits: vec![culprit],
        evidence,
        age: exit.age,
        recurs: true,
    }
}

pub(super) fn timed_out(scene: &Scene) -> Option<Verdict> {
    if scene.watched < scene.job.spec.timeouts.startup {
        return None;
    }
    let within = format!("within {} (`timeouts.startup`)", Short(scene.watched));
    let mut verdict = Verdict::new(Kind::StartFailed, scene.watched);
    match scene.job.phase {
        Phase::Preparing => {
            for node in scene.job.unprepared() {
                let culprit = scene.nodes.culprit(node, None, None);
                verdict.blame(culprit, format_args!("did not finish `prepare` {within}"));
                // One whose order was held up says nothing of the next try.
                let prepare = scene.nodes.process(node, scene.job.prepare_slot());
                verdict.recurs |= prepare.is_some_and(|it| it.age >= scene.watched / 2);
            }
        }
        Phase::Launching => {
            // Those who have offered only wait for those who have not.
            let all_offered = scene.all(|seen| scene.has_offered(seen));
            for (rank, seat) in scene.job.seats() {
                let Some(seen) = scene.known().find(|seen| seen.rank == rank) else {
                    let culprit = scene.nodes.culprit(&seat.node, Some(rank), None);
                    verdict.blame(culprit, format_args!("was not launched {within}"));
                    continue;
                };
                let is_ready = scene.sdk(seen).is_some_and(|sdk| sdk.ready);
                let is_late = if all_offered { !is_ready } else { !scene.has_offered(seen) };
                if is_late && scene.job.cooperative {
                    verdict.blame(scene.culprit(seen), format_args!("was not ready {within}"));
                }
            }
        }
        Phase::AwaitingEngine => {
            let head = scene.culprit(scene.known().next()?);
            verdict.blame(head, format_args!("did not answer on its engine port {within}"));
        }
        _ => {}
    }
    verdict.if_anyone_is_blamed()
}
