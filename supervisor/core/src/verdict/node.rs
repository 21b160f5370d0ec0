//! `node-lost` and `unreachable`: a node that the controller does not hear is one or the other.

use std::time::Duration;

use super::{Scene, Verdict};
use crate::nodes::TOGETHER;
use crate::{Kind, NodeName, Part, Short};

/// Collectives that were under way when a node went may still finish this much later.
const AFTERGLOW: Duration = Duration::from_millis(400);

pub(super) fn lost(scene: &Scene) -> Option<Verdict> {
    let timeout = scene.job.spec.timeouts.silent;
    let unheard =
        scene.job.nodes().filter(|node| scene.nodes.silence(scene.now, node) + TOGETHER >= timeout);
    let unheard = unheard.filter(|node| !scene.nodes.is_out_of_sight(scene.now, node));
    let lost: Vec<_> =
        unheard.map(|node| (node, scene.nodes.silence_to_all(scene.now, node))).collect();
    let longest = lost.iter().map(|(_, silence)| *silence).max()?;
    if longest < timeout || is_moving(scene, timeout - AFTERGLOW) {
        return None;
    }

    let mut verdict = Verdict::new(Kind::NodeLost, longest);
    for (node, silence) in lost.into_iter().filter(|(_, silence)| *silence + TOGETHER >= timeout) {
        verdict.blame_node(scene, node, format_args!("was silent for {}", Short(silence)));
        let witnesses = scene.nodes.witnesses(scene.now, node);
        let names: Vec<_> = witnesses.iter().map(|(name, _)| name.0.as_str()).collect();
        verdict.evidence.push(match names[..] {
            [] | [_] => "with no third node to ask, the evidence cannot tell node from link".into(),
            _ => format!("neither the controller nor nodes {} heard it", names.join(", ")),
        });
    }
    Some(verdict)
}

/// The nodes that only the controller does not hear.
pub(crate) fn unreachable<'a>(scene: &Scene<'a>) -> Vec<(&'a NodeName, Verdict)> {
    let timeout = scene.job.spec.timeouts.silent;
    let judge = |node| {
        let silence = Some(scene.nodes.silence(scene.now, node)).filter(|it| *it >= timeout)?;
        let proof = match scene.nodes.witness(scene.now, node, timeout / 2) {
            Some(witness) => format!("node {witness} hears it"),
            None => is_moving(scene, timeout / 2).then(|| "its ring moves".into())?,
        };
        let mut verdict = Verdict::new(Kind::Unreachable, silence);
        let deed = format!("was not heard by the controller for {}, but {proof}", Short(silence));
        verdict.blame_node(scene, node, deed);
        Some((node, verdict))
    };
    scene.job.nodes().filter_map(judge).collect()
}

/// A node that was restarted, and whose ranks did not outlive that.
pub(super) fn forgotten(scene: &Scene) -> Option<Verdict> {
    let mut verdict = Verdict::new(Kind::NodeLost, Duration::ZERO);
    for (rank, seat) in scene.job.seats() {
        if scene.nodes.has_forgotten(seat, scene.job.slot(Part::Rank(rank), seat)) {
            let culprit = scene.nodes.culprit(&seat.node, Some(rank), None);
            verdict.blame(culprit, format_args!("was gone when node {} came back", seat.node));
        }
    }
    verdict.if_anyone_is_blamed()
}

/// What nodes saw while there was no controller, if nothing better is known.
pub(super) fn abandoned(scene: &Scene) -> Option<Verdict> {
    let accounts =
        || scene.known().filter_map(|seen| Some((seen, seen.process.abandoned.as_ref()?)));
    let ages = accounts().map(|(seen, _)| seen.process.exit.as_ref().map(|exit| exit.age));
    let age = ages.max()?.unwrap_or_default();

    let mut verdict = Verdict::new(Kind::RankFrozen, age);
    for (seen, _) in accounts().filter(|(seen, account)| account.frozen == Some(seen.rank)) {
        verdict.blame(scene.culprit(seen), "was frozen");
    }
    if verdict.culprits.is_empty() {
        verdict.kind = Kind::JobStalled;
        if let Some(node) = accounts().find_map(|(_, account)| account.lost.as_ref()) {
            verdict.kind = Kind::NodeLost;
            verdict.blame_node(scene, node, "was not heard by its peers");
        }
    }
    Some(verdict)
}

/// Whether every rank that counts its collectives has finished one within `age`.
pub(super) fn is_moving(scene: &Scene, age: Duration) -> bool {
    let ages = scene.fresh().filter(|seen| !seen.process.counters.is_empty()).map(|seen| {
        let finished = seen.process.counters.iter().filter(|counters| counters.finished > 0);
        finished.map(|counters| counters.finished_age).min().unwrap_or(Duration::MAX)
    });
    ages.max().is_some_and(|oldest| oldest < age)
}
