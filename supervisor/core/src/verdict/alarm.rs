//! `gpu-fault` and `memory-pressure`: what a node knows to be wrong with the machine under a rank.

use std::time::Duration;

use super::{Scene, Verdict};
use crate::Kind;
use crate::signal::Cause;

pub(super) fn raised(scene: &Scene) -> Option<Verdict> {
    let alarms = || scene.known().filter_map(|seen| Some((seen, seen.process.alarm.as_ref()?)));
    let kind = |cause| match cause {
        Cause::Memory => Kind::MemoryPressure,
        Cause::Gpu => Kind::GpuFault,
    };
    let mut verdict = Verdict::new(kind(alarms().next()?.1.cause), Duration::ZERO);
    for (seen, alarm) in alarms() {
        verdict.blame(scene.culprit(seen), &alarm.reason);
        if alarm.cause == Cause::Gpu {
            verdict.unfit.push(seen.seat.node.clone());
        }
    }
    Some(verdict)
}
