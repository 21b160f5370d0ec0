//! Notices trouble that cleared before its timeout. It is recorded, and restarts nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::verdict::{Scene, Seen, Verdict, describe_silence, laggards};
use crate::{Kind, Rank};

/// The worst sign so far from each rank that is in trouble.
#[derive(Debug, Default)]
pub(crate) struct Episodes(BTreeMap<Rank, Verdict>);

impl Episodes {
    /// Returns the episodes that have just cleared.
    pub fn follow(&mut self, scene: &Scene) -> Vec<Verdict> {
        let timeouts = &scene.job.spec.timeouts;
        let mut troubled = BTreeMap::new();
        let mut note = |seen: Seen, age, deed| {
            let mut verdict = Verdict::new(Kind::Jitter, age);
            verdict.blame(scene.culprit(seen), deed);
            troubled.insert(seen.rank, verdict);
        };
        for laggard in laggards(scene) {
            if laggard.waited >= timeouts.collective / 2 {
                note(laggard.seen, laggard.waited, laggard.deed);
            }
        }
        for seen in scene.fresh() {
            // Being stopped is certain; a late heartbeat may only be a busy machine.
            let floor =
                Duration::from_millis(if seen.process.stopped.is_some() { 200 } else { 700 });
            if seen.process.silence() >= floor {
                note(seen, seen.process.silence(), describe_silence(seen.process));
            }
        }

        let is_well = |rank: &Rank| {
            !troubled.contains_key(rank)
                && scene.fresh().any(|seen| seen.rank == *rank && seen.process.is_alive())
        };
        let cleared = self.0.extract_if(.., |rank, _| is_well(rank)).map(|(_, it)| it).collect();
        for (rank, sign) in troubled {
            if self.0.get(&rank).is_none_or(|worst| worst.age < sign.age) {
                self.0.insert(rank, sign);
            }
        }
        cleared
    }
}
