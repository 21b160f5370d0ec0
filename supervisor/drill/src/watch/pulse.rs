//! The job's progress over time, in steps or tokens, and in bounded memory.

use std::time::Duration;

const FIRST_WIDTH: Duration = Duration::from_millis(500);
const MOST_BUCKETS: usize = 1024;

#[derive(Debug, Default)]
pub(crate) struct Pulse {
    buckets: Vec<u64>,
    /// How often the buckets have been merged in pairs.
    merges: u32,
    pub last: Option<Duration>,
    /// The first progress since the job last came back.
    pub first_since: Option<Duration>,
    /// Absent while a fault is at work.
    pub calm_since: Option<Duration>,
    pub longest_calm_gap: Option<Duration>,
}

impl Pulse {
    pub fn beat(&mut self, now: Duration, amount: u64) {
        if let Some(last) = self.last.filter(|last| self.calm_since.is_some_and(|it| *last >= it)) {
            self.longest_calm_gap = self.longest_calm_gap.max(Some(now - last));
        }
        self.last = Some(now);
        self.first_since.get_or_insert(now);
        while self.index(now) >= MOST_BUCKETS {
            self.buckets = self.buckets.chunks(2).map(|pair| pair.iter().sum()).collect();
            self.merges += 1;
        }
        let index = self.index(now);
        self.buckets.resize(self.buckets.len().max(index + 1), 0);
        self.buckets[index] += amount;
    }

    pub fn width(&self) -> Duration {
        FIRST_WIDTH * (1 << self.merges)
    }

    /// Per second, for each whole bucket before `end`.
    pub fn rates(&self, end: Duration) -> Vec<f64> {
        let amounts = self.buckets.iter().copied().chain(std::iter::repeat(0));
        amounts.take(self.index(end)).map(|it| it as f64 / self.width().as_secs_f64()).collect()
    }

    fn index(&self, at: Duration) -> usize {
        (at.as_millis() / self.width().as_millis()) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_keeps_its_rate_in_bounded_memory_and_no_outage_counts_as_a_gap() {
        let (mut pulse, secs) = (Pulse::default(), Duration::from_secs);
        pulse.calm_since = Some(secs(0));
        (0..100_000).for_each(|second| pulse.beat(secs(second), 3));
        let rates = pulse.rates(secs(100_000));
        assert!(rates.len() <= MOST_BUCKETS && rates.iter().all(|rate| *rate == 3.0));

        pulse.calm_since = Some(secs(100_050));
        pulse.beat(secs(100_060), 3);
        assert_eq!(pulse.longest_calm_gap, Some(secs(1)));
    }
}
