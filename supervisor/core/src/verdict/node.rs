//! `node-lost`.

use std::time::Duration;

use super::{Scene, Verdict};
use crate::{Kind, NodeName, Part, Short};

pub(super) fn lost(scene: &Scene) -> Option<Verdict> {
    let silence = |node| scene.nodes.silence(scene.now, node);
    let lost = || scene.job.nodes().filter(|node| silence(node) >= scene.job.spec.timeouts.silent);
    let mut verdict = Verdict::new(Kind::NodeLost, lost().map(silence).max()?);
    for node in lost() {
        blame_node(scene, &mut verdict, node, format!("was silent for {}", Short(silence(node))));
    }
    Some(verdict)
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

fn blame_node(scene: &Scene, verdict: &mut Verdict, node: &NodeName, deed: String) {
    verdict.evidence.push(format!("{} {deed}", scene.nodes.culprit(node, None, None)));
    for (rank, seat) in scene.job.seats().filter(|(_, seat)| seat.node == *node) {
        let process = scene.nodes.process(node, scene.job.slot(Part::Rank(rank), seat));
        let pid = process.and_then(|process| process.pid);
        verdict.culprits.push(scene.nodes.culprit(node, Some(rank), pid));
    }
}
