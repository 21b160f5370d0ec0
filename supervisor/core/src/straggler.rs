//! Finds the rank that is last again and again, from the time that each spends in collectives.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::verdict::{Scene, Seen, Verdict};
use crate::{Kind, Rank, Short};

/// `timeouts.straggler` is judged in this many laps, so that one long delay makes no straggler.
const LAPS: u32 = 3;
/// How much more of a lap every other rank must spend waiting.
const MARGIN: f64 = 0.4;

#[derive(Debug, Default)]
pub(crate) struct Race {
    lap_began: Duration,
    at_lap_start: BTreeMap<Rank, Mark>,
    /// Who was last in the latest laps, and in how many in a row.
    last: Option<(Rank, u32)>,
}

#[derive(Clone, Copy, Debug)]
struct Mark {
    waited: Duration,
    finished: u64,
}

impl Race {
    /// Gives a verdict once, when a rank has become a straggler.
    pub fn follow(&mut self, scene: &Scene) -> Option<Verdict> {
        let (period, lap) = (scene.job.spec.timeouts.straggler, scene.now - self.lap_began);
        if lap < period / LAPS {
            return None;
        }
        let loser = self.loser(scene, lap);
        self.lap_began = scene.now;
        self.at_lap_start = scene.fresh().map(|seen| (seen.rank, mark(seen))).collect();
        self.last = loser.map(|(seen, _)| match self.last {
            Some((rank, laps)) if rank == seen.rank => (rank, laps.saturating_add(1)),
            _ => (seen.rank, 1),
        });

        let (seen, share) = loser.filter(|_| self.last.is_some_and(|(_, laps)| laps == LAPS))?;
        let mut verdict = Verdict::new(Kind::Straggler, period);
        let (period, percent) = (Short(period), share.min(1.0) * 100.0);
        let deed =
            format!("was last for {period}, which cost its peers {percent:.0}% of their time");
        verdict.blame(scene.culprit(seen), deed);
        Some(verdict)
    }

    pub fn has_straggler(&self) -> bool {
        self.last.is_some_and(|(_, laps)| laps >= LAPS)
    }

    /// With the share of the lap that it cost the others.
    fn loser<'a>(&self, scene: &Scene<'a>, lap: Duration) -> Option<(Seen<'a>, f64)> {
        let waits = scene.fresh().filter(|seen| !seen.process.counters.is_empty()).map(|seen| {
            let (before, now) = (self.at_lap_start.get(&seen.rank)?, mark(seen));
            (now.finished > before.finished)
                .then(|| (seen, now.waited.saturating_sub(before.waited)))
        });
        let mut waits: Vec<_> = waits.collect::<Option<_>>()?;
        waits.sort_by_key(|(_, waited)| *waited);
        let [(loser, least), (_, next), ..] = waits[..] else { return None };
        // A server's ranks wait for its head whenever there are no requests.
        let may_idle = scene.job.spec.serve.is_some() && loser.rank == Rank(0);
        let share = (next - least).div_duration_f64(lap);
        (share >= MARGIN && !may_idle).then_some((loser, share))
    }
}

fn mark(seen: Seen) -> Mark {
    let finished = seen.process.counters.iter().map(|it| it.finished).fold(0, u64::saturating_add);
    Mark { waited: seen.process.waited, finished }
}
