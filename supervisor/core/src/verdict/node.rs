//! Detects `node-lost` and `unreachable`. A node that the controller does not hear is one or the
//! other.

use std::time::Duration;

use super::{JobView, Verdict};
use crate::nodes::MAX_SKEW;
use crate::{Kind, NodeName, Part, Short};

/// How long after a node is lost the collectives that were under way may still finish.
const IN_FLIGHT_GRACE: Duration = Duration::from_millis(400);

pub(super) fn lost(view: &JobView) -> Option<Verdict> {
    let timeout = view.job.spec.timeouts.silent;
    let unheard =
        view.job.nodes().filter(|node| view.nodes.silence(view.now, node) + MAX_SKEW >= timeout);
    let unheard = unheard.filter(|node| !view.nodes.is_out_of_sight(view.now, node));
    let lost: Vec<_> =
        unheard.map(|node| (node, view.nodes.silence_to_all(view.now, node))).collect();
    let longest = lost.iter().map(|(_, silence)| *silence).max()?;
    if longest < timeout || is_moving(view, timeout - IN_FLIGHT_GRACE) {
        return None;
    }

    let mut verdict = Verdict::new(Kind::NodeLost, longest);
    for (node, silence) in lost.into_iter().filter(|(_, silence)| *silence + MAX_SKEW >= timeout) {
        verdict.blame_node(view, node, format_args!("was silent for {}", Short(silence)));
        let witnesses = view.nodes.witnesses(view.now, node);
        let names: Vec<_> = witnesses.iter().map(|(name, _)| name.0.as_str()).collect();
        verdict.evidence.push(match names[..] {
            [] | [_] => "with no third node to ask, the evidence cannot tell node from link".into(),
            _ => format!("neither the controller nor nodes {} heard it", names.join(", ")),
        });
    }
    Some(verdict)
}

/// Returns a verdict for each node that only the controller does not hear.
pub(crate) fn unreachable<'a>(view: &JobView<'a>) -> Vec<(&'a NodeName, Verdict)> {
    let timeout = view.job.spec.timeouts.silent;
    let judge = |node| {
        let silence = Some(view.nodes.silence(view.now, node)).filter(|it| *it >= timeout)?;
        let proof = match view.nodes.witness(view.now, node, timeout / 2) {
            Some(witness) => format!("node {witness} hears it"),
            None => is_moving(view, timeout / 2).then(|| "its ring moves".into())?,
        };
        let mut verdict = Verdict::new(Kind::Unreachable, silence);
        let detail = format!("was not heard by the controller for {}, but {proof}", Short(silence));
        verdict.blame_node(view, node, detail);
        Some((node, verdict))
    };
    view.job.nodes().filter_map(judge).collect()
}

/// Blames the ranks that were gone when their node came back from a restart.
pub(super) fn forgotten(view: &JobView) -> Option<Verdict> {
    let mut verdict = Verdict::new(Kind::NodeLost, Duration::ZERO);
    for (rank, assigned) in view.job.ranks() {
        if view.nodes.has_forgotten(assigned, view.job.slot(Part::Rank(rank), assigned)) {
            let culprit = view.nodes.culprit(&assigned.node, Some(rank), None);
            verdict.blame(culprit, format_args!("was gone when node {} came back", assigned.node));
            let last_seen = view.nodes.report(&assigned.node).and_then(|it| it.last_seen_age);
            verdict.age = verdict.age.max(last_seen.unwrap_or_default());
        }
    }
    verdict.if_anyone_is_blamed()
}

/// Turns what nodes saw while they had no controller into a verdict, if nothing better is known.
pub(super) fn abandoned(view: &JobView) -> Option<Verdict> {
    let abandoned =
        || view.known().filter_map(|seen| Some((seen, seen.process.abandoned.as_ref()?)));
    let ages = abandoned().map(|(seen, _)| seen.process.exit.as_ref().map(|exit| exit.age));
    let age = ages.max()?.unwrap_or_default();

    let mut verdict = Verdict::new(Kind::RankFrozen, age);
    for (seen, _) in abandoned().filter(|(seen, it)| it.frozen == Some(seen.rank)) {
        verdict.blame(view.culprit(seen), "was frozen");
    }
    if verdict.culprits.is_empty() {
        verdict.kind = Kind::JobStalled;
        if let Some(node) = abandoned().find_map(|(_, abandonment)| abandonment.lost.as_ref()) {
            verdict.kind = Kind::NodeLost;
            verdict.blame_node(view, node, "was not heard by its peers");
        }
    }
    Some(verdict)
}

/// Whether every rank that counts its collectives has finished one within `age`. Persistent ranks
/// are left out, since they may have none to do once they have loaded.
pub(super) fn is_moving(view: &JobView, age: Duration) -> bool {
    let working = view.fresh().filter(|seen| !view.job.spec.persists(seen.assigned.role));
    let ages = working.filter(|seen| !seen.process.counters.is_empty()).map(|seen| {
        let finished = seen.process.counters.iter().filter(|counters| counters.finished > 0);
        finished.map(|counters| counters.finished_age).min().unwrap_or(Duration::MAX)
    });
    ages.max().is_some_and(|oldest| oldest < age)
}
