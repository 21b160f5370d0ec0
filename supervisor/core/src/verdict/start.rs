//! Detects `start-failed`: a process that cannot start, or is not ready in time.

use std::time::Duration;

use super::failure::quote;
use super::{JobView, SeenRank, Verdict};
use crate::job::SetupHook;
use crate::signal::{Ending, Exit};
use crate::{Culprit, Kind, Part, Phase, Short, StartPhase};

/// A start is overdue once it has taken this many times as long as the last.
const OVERDUE_FACTOR: u32 = 3;
/// Each start in a row that fails doubles the waits of the next, but only this often.
const MAX_DOUBLINGS: usize = 5;
/// How long a warm start may do nothing. It is given up sooner than a cold one, which is its cure.
const MAX_WARM_INACTIVITY: Duration = Duration::from_secs(20);

/// Blames a program that cannot be run, or a setup command that fails.
pub(super) fn refused(view: &JobView) -> Option<Verdict> {
    let hook = view.job.hooks().find_map(|SetupHook { node, slot, key, .. }| {
        let process = view.nodes.process(node, slot)?;
        let exit =
            process.exit.as_ref().filter(|exit| exit.how != Ending::SUCCESS && !exit.ordered)?;
        let culprit = view.nodes.culprit(node, None, process.pid);
        // `before_launch` has often worked before, so one failure of it does not end the job.
        let is_permanent = slot.part == Part::Prepare || matches!(exit.how, Ending::NotStarted(_));
        Some(Verdict { is_permanent, ..not_started(&format!("`{key}` on "), culprit, exit) })
    });
    hook.or_else(|| {
        view.known().find_map(|seen| {
            let exit = seen.process.exit.as_ref()?;
            matches!(exit.how, Ending::NotStarted(_))
                .then(|| not_started("", view.culprit(seen), exit))
        })
    })
}

pub(crate) fn not_started(what: &str, culprit: Culprit, exit: &Exit) -> Verdict {
    let mut evidence = vec![format!("{what}{culprit} {}", exit.how)];
    evidence.extend(quote(&exit.last_lines, Some(&exit.how)).chain(exit.findings.iter().cloned()));
    let verdict = Verdict::new(Kind::StartFailed, exit.age);
    Verdict { culprits: vec![culprit], evidence, is_permanent: true, ..verdict }
}

/// Blames an engine whose start is far past its usual time, and none of whose ranks does anything.
/// A warm start need not be late for that.
pub(super) fn hung(view: &JobView) -> Option<Verdict> {
    let job = view.job;
    let is_starting = matches!(job.phase, Phase::Launching | Phase::AwaitingEngine);
    // An earlier role may take long to start, and the last start may not have needed it to.
    let is_engine_launched = is_starting && job.plan.stage == job.spec.main_role();
    let usual = view.usual_time_from(StartPhase::Imports).filter(|_| is_engine_launched)?;
    let failures = job.open.iter().filter(|it| it.kind == Kind::StartFailed).count();
    let scale = 1 << failures.min(MAX_DOUBLINGS);

    let inactivity = |SeenRank { process, .. }: SeenRank| {
        process.pid.map(|_| process.inactive_for().min(process.idle))
    };
    let inactive: Vec<_> = view.fresh().filter_map(inactivity).collect();
    // An engine that is ready does nothing too, until a gateway asks it for a token.
    let gateway = job.gateway.as_ref()?;
    let gateway = view.nodes.process(&gateway.node, job.slot(Part::Gateway, gateway))?;
    let asked_for = gateway.is_alive().then_some(gateway.age)?;
    let inactive_for = inactive.iter().copied().min()?.min(view.watched).min(asked_for);
    let head = view.known().next()?;
    let (timeout, overdue, limit) = match view.is_starting_warm() {
        true => (
            job.spec.timeouts.collective.min(MAX_WARM_INACTIVITY),
            Duration::ZERO,
            "the limit for a warm start",
        ),
        false => (
            job.spec.timeouts.collective * scale,
            usual * OVERDUE_FACTOR * scale,
            "`timeouts.collective`",
        ),
    };
    let is_hung = inactive.len() == job.plan.assignments.len()
        && inactive_for >= timeout
        && head.process.age >= overdue;
    if !is_hung {
        return None;
    }

    let mut verdict = Verdict::new(Kind::StartFailed, inactive_for);
    let place = view.start_progress().map(|it| format!(" in the phase `{}`", it.phase));
    let (place, age) = (place.unwrap_or_default(), Short(head.process.age));
    let detail = format!("hangs{place}, {age} into a start that last took {}", Short(usual));
    verdict.blame(view.culprit(head), detail);
    verdict.evidence.push(format!(
        "for {} ({limit}) no rank has printed, or used a processor, a disk or a GPU",
        Short(inactive_for)
    ));
    Some(verdict)
}

pub(super) fn timed_out(view: &JobView) -> Option<Verdict> {
    if view.watched < view.job.spec.timeouts.startup {
        return None;
    }
    let within = format!("within {} (`timeouts.startup`)", Short(view.watched));
    let mut verdict = Verdict::new(Kind::StartFailed, view.watched);
    match view.job.phase {
        Phase::Preparing => {
            for SetupHook { node, slot, key, .. } in view.job.hooks() {
                let culprit = view.nodes.culprit(node, None, None);
                verdict.blame(culprit, format_args!("did not finish `{key}` {within}"));
                // A `prepare` that started late, because its order was held up, may finish next
                // time.
                let prepare = view.nodes.process(node, slot).filter(|_| slot.part == Part::Prepare);
                verdict.is_permanent |= prepare.is_some_and(|it| it.age >= view.watched / 2);
            }
        }
        Phase::Launching => {
            // Ranks that have made their offer are only waiting for those that have not.
            let all_offered = view.all(|seen| view.has_offered(seen));
            for (rank, assigned) in
                view.job.ranks().filter(|(_, it)| it.role <= view.job.plan.stage)
            {
                let Some(seen) = view.known().find(|seen| seen.rank == rank) else {
                    let culprit = view.nodes.culprit(&assigned.node, Some(rank), None);
                    verdict.blame(culprit, format_args!("was not launched {within}"));
                    continue;
                };
                let is_ready = view.sdk(seen).is_some_and(|sdk| sdk.ready);
                let is_late = if all_offered { !is_ready } else { !view.has_offered(seen) };
                if is_late && view.job.uses_sdk || !view.has_started(seen) {
                    verdict.blame(view.culprit(seen), format_args!("was not ready {within}"));
                }
            }
        }
        Phase::AwaitingEngine => {
            let head = view.culprit(view.known().next()?);
            verdict.blame(head, format_args!("did not answer on its engine port {within}"));
        }
        _ => {}
    }
    verdict.if_anyone_is_blamed()
}
