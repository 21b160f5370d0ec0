//! Detects `rank-frozen`: a rank that is stopped or gives no heartbeat.

use std::time::Duration;

use super::{JobView, SeenRank, Verdict};
use crate::nodes::MAX_SKEW;
use crate::signal::KEEPER_TITLE;
use crate::{Child, Culprit, Kind, Short};

/// The shortest silence that counts. A shorter one is an ordinary gap between heartbeats on a busy
/// machine.
pub(super) const MIN_SILENCE: Duration = Duration::from_millis(500);

pub(super) fn frozen(view: &JobView) -> Option<Verdict> {
    silent_for(view, view.job.spec.timeouts.silent)
}

pub(super) fn silent_for(view: &JobView, limit: Duration) -> Option<Verdict> {
    let longest = view.fresh().map(|seen| seen.process.silence()).max()?;
    if longest < limit {
        return None;
    }
    let mut verdict = Verdict::new(Kind::RankFrozen, longest);
    for seen in view.fresh().filter(|seen| seen.process.silence() + MAX_SKEW >= longest) {
        verdict.blame_silence(view, seen);
    }
    Some(verdict)
}

impl Verdict {
    /// Names a silent rank, and its child or keeper that is stopped if there is one.
    pub(crate) fn blame_silence(&mut self, view: &JobView, seen: SeenRank) {
        let (process, silence) = (seen.process, Short(seen.process.silence()));
        let stopped = process.stopped.filter(|stopped| Some(stopped.pid) != process.pid);
        let title = process.stopped_title.clone();
        if let Some(keeper) = stopped.filter(|_| title == KEEPER_TITLE) {
            let detail = format!("had its keeper, pid {}, stopped for {silence}", keeper.pid);
            return self.blame(view.culprit(seen), detail);
        }
        let child = stopped.map(|stopped| Child { pid: stopped.pid, title, ..Child::default() });
        let detail = match (&child, process.stopped) {
            (Some(Child { pid, title, .. }), _) if !title.is_empty() => {
                format!("had its child, pid {pid}, stopped for {silence}: {title}")
            }
            (Some(child), _) => format!("had its child, {child}, stopped for {silence}"),
            (None, Some(_)) => format!("was stopped for {silence}"),
            (None, None) => format!("gave no heartbeat for {silence}"),
        };
        self.blame(Culprit { child, ..view.culprit(seen) }, detail);
    }
}
