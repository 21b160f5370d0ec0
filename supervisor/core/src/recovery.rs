//! The restart budget: whether a job may try again, and after how long.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A run's failures since it last got anywhere.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Streak {
    restarts: u32,
    best_step: u64,
    last_lifetime: Duration,
}

/// What an epoch achieved before its fault.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Attempt {
    pub gave_token: bool,
    pub step: u64,
    pub lifetime: Duration,
}

impl Streak {
    const OUTLIVE_BY: Duration = Duration::from_secs(10);
    const FIRST_BACKOFF: Duration = Duration::from_millis(500);
    const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

    /// Charges one restart and returns the wait before it, unless the budget is spent.
    pub fn charge(&mut self, attempt: Attempt, budget: u32) -> Option<Duration> {
        // Steps that only repeat earlier ones are no progress: a job may always die at step 50.
        if attempt.gave_token
            || attempt.step > self.best_step
            || attempt.lifetime >= self.last_lifetime + Self::OUTLIVE_BY
        {
            self.restarts = 0;
        }
        self.best_step = self.best_step.max(attempt.step);
        self.last_lifetime = attempt.lifetime;
        if self.restarts >= budget {
            return None;
        }
        self.restarts += 1;
        Some(match self.restarts {
            1 => Duration::ZERO,
            n => (Self::FIRST_BACKOFF * (1 << (n - 2).min(16))).min(Self::LONGEST_BACKOFF),
        })
    }

    pub fn restarts(&self) -> u32 {
        self.restarts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waits(attempts: &[Attempt], budget: u32) -> Vec<Option<u128>> {
        let mut streak = Streak::default();
        attempts.iter().map(|it| Some(streak.charge(*it, budget)?.as_millis())).collect()
    }

    #[test]
    fn the_first_restart_is_immediate_and_the_rest_back_off() {
        let expected = [Some(0), Some(500), Some(1000), Some(2000), Some(4000), None];
        assert_eq!(waits(&[Attempt::default(); 6], 5), expected);
        assert_eq!(waits(&[Attempt::default(); 100], 100)[99], Some(30_000));
        assert_eq!(waits(&[Attempt::default()], 0), [None]);
    }

    #[test]
    fn only_new_ground_refills_the_budget() {
        let at = |step| Attempt { step, ..Attempt::default() };
        assert_eq!(waits(&[at(50), at(50)], 1), [Some(0), None]);
        assert_eq!(waits(&[at(50), at(51)], 1), [Some(0), Some(0)]);

        let lived = |seconds| Attempt { lifetime: Duration::from_secs(seconds), ..at(0) };
        assert_eq!(waits(&[lived(60), lived(69)], 1), [Some(0), None]);
        assert_eq!(waits(&[lived(60), lived(70)], 1), [Some(0), Some(0)]);

        assert_eq!(waits(&[Attempt { gave_token: true, ..at(0) }; 2], 1), [Some(0), Some(0)]);
    }
}
