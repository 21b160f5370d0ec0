//! Which fault comes next. The same seed gives the same faults, victims and lengths.

use std::time::Duration;

use fastrand::Rng;

use crate::Fault;
use crate::plan::storm;

/// How many faults a drill injects.
#[derive(Clone, Copy, Debug)]
pub enum Extent {
    /// Each fault once, in the order given.
    Once,
    /// This many faults, drawn at random.
    Count(u32),
    /// Faults drawn at random until the time is up.
    Duration(Duration),
}

/// The sequence of a drill's faults.
#[derive(Debug)]
pub struct Schedule {
    /// The seed that repeats this schedule.
    pub seed: u64,
    /// Whether the faults hit Ringkeeper's own processes too.
    pub(crate) is_storm: bool,
    pool: Vec<Fault>,
    extent: Extent,
    rng: Rng,
    drawn: u32,
}

impl Schedule {
    /// Makes a schedule of `faults`, with a random seed unless one is given. A fault that is listed
    /// twice comes twice, or twice as often.
    pub fn new(faults: Vec<Fault>, extent: Extent, seed: Option<u64>) -> Self {
        let seed = seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
        Self { seed, is_storm: false, pool: faults, extent, rng: Rng::with_seed(seed), drawn: 0 }
    }

    /// Makes a storm: kills, freezes and pauses of ranks, keepers, node daemons, the controller and
    /// the gateway, singly and in pairs.
    pub fn storm(extent: Extent, seed: Option<u64>) -> Self {
        Self { is_storm: true, ..Self::new(storm::FAULTS.into(), extent, seed) }
    }

    /// The next fault, with a random generator of its own, so that what one fault draws cannot
    /// change those after it.
    pub(crate) fn next(&mut self, elapsed: Duration) -> Option<(Fault, Rng)> {
        let fault = match self.extent {
            Extent::Once => *self.pool.get(self.drawn as usize)?,
            Extent::Count(count) if self.drawn >= count => return None,
            Extent::Duration(duration) if elapsed >= duration => return None,
            Extent::Count(_) | Extent::Duration(_) => *self.rng.choice(&self.pool)?,
        };
        self.drawn += 1;
        Some((fault, self.rng.fork()))
    }

    /// Takes back a random draw of a fault that does not apply, and draws it no more.
    pub(crate) fn rule_out(&mut self, fault: Fault) {
        if !matches!(self.extent, Extent::Once) {
            self.pool.retain(|other| *other != fault);
            self.drawn -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draws(seed: u64) -> Vec<(Fault, u64)> {
        let mut schedule = Schedule::new(Fault::ALL.into(), Extent::Count(50), Some(seed));
        let draws = std::iter::from_fn(|| schedule.next(Duration::ZERO));
        draws.map(|(fault, mut rng)| (fault, rng.u64(..))).collect()
    }

    #[test]
    fn a_seed_repeats_its_schedule() {
        assert_eq!(draws(7).len(), 50);
        assert_eq!(draws(7), draws(7));
        assert_ne!(draws(7), draws(8));
    }

    #[test]
    fn a_soak_ends_when_its_time_is_up_or_nothing_applies() {
        let hour = Duration::from_secs(3600);
        let mut schedule = Schedule::new(vec![Fault::EtcdDown], Extent::Duration(hour), None);
        assert!(schedule.next(hour).is_none());
        assert!(schedule.next(hour / 2).is_some());
        schedule.rule_out(Fault::EtcdDown);
        assert!(schedule.next(hour / 2).is_none());
    }
}
