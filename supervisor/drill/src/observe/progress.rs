//! The job's progress over time, in steps, collectives or tokens, and in bounded memory.

use std::time::Duration;

const INITIAL_BUCKET_WIDTH: Duration = Duration::from_millis(500);
const MAX_BUCKETS: usize = 1024;

/// A histogram of progress over the drill's time, and the gaps in it.
#[derive(Debug, Default)]
pub(crate) struct Progress {
    buckets: Vec<u64>,
    /// How often the buckets have been merged in pairs.
    merges: u32,
    /// Whether collectives are counted, because the job reports no steps.
    pub counts_collectives: bool,
    /// When progress was last seen.
    pub last: Option<Duration>,
    /// When progress was first seen since the job last came back.
    pub first_since: Option<Duration>,
    /// Since when the job has been left alone. It is absent while a fault is at work.
    pub undisturbed_since: Option<Duration>,
    pub longest_undisturbed_gap: Option<Duration>,
}

impl Progress {
    pub fn record(&mut self, now: Duration, amount: u64) {
        if let Some(last) =
            self.last.filter(|last| self.undisturbed_since.is_some_and(|it| *last >= it))
        {
            self.longest_undisturbed_gap = self.longest_undisturbed_gap.max(Some(now - last));
        }
        self.last = Some(now);
        self.first_since.get_or_insert(now);
        while self.index(now) >= MAX_BUCKETS {
            self.buckets = self.buckets.chunks(2).map(|pair| pair.iter().sum()).collect();
            self.merges += 1;
        }
        let index = self.index(now);
        self.buckets.resize(self.buckets.len().max(index + 1), 0);
        self.buckets[index] += amount;
    }

    /// The time that one bucket spans.
    pub fn width(&self) -> Duration {
        INITIAL_BUCKET_WIDTH * (1 << self.merges)
    }

    /// The progress per second in each whole bucket before `end`.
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
        let (mut progress, secs) = (Progress::default(), Duration::from_secs);
        progress.undisturbed_since = Some(secs(0));
        (0..100_000).for_each(|second| progress.record(secs(second), 3));
        let rates = progress.rates(secs(100_000));
        assert!(rates.len() <= MAX_BUCKETS && rates.iter().all(|rate| *rate == 3.0));

        progress.undisturbed_since = Some(secs(100_050));
        progress.record(secs(100_060), 3);
        assert_eq!(progress.longest_undisturbed_gap, Some(secs(1)));
    }
}
