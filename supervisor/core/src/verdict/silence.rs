//! `rank-frozen`.

use std::time::Duration;

use super::{Scene, Verdict};
use crate::nodes::TOGETHER;
use crate::signal::Process;
use crate::{Kind, Short};

/// A shorter silence is the ordinary gap between heartbeats on a busy machine.
pub(super) const NOTICEABLE: Duration = Duration::from_millis(500);

pub(super) fn frozen(scene: &Scene) -> Option<Verdict> {
    silent_for(scene, scene.job.spec.timeouts.silent)
}

pub(super) fn silent_for(scene: &Scene, limit: Duration) -> Option<Verdict> {
    let longest = scene.fresh().map(|seen| seen.process.silence()).max()?;
    if longest < limit {
        return None;
    }
    let mut verdict = Verdict::new(Kind::RankFrozen, longest);
    for seen in scene.fresh().filter(|seen| seen.process.silence() + TOGETHER >= longest) {
        verdict.blame(scene.culprit(seen), describe_silence(seen.process));
    }
    Some(verdict)
}

pub(crate) fn describe_silence(process: &Process) -> String {
    let silence = Short(process.silence());
    match process.stopped {
        Some(stopped) if Some(stopped.pid) == process.pid => format!("was stopped for {silence}"),
        Some(child) => format!("had its child, pid {}, stopped for {silence}", child.pid),
        None => format!("gave no heartbeat for {silence}"),
    }
}
