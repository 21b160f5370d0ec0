//! The restart budget: whether a job may try again, and after how long.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::spec::JobSpec;

/// The `restart.budget` of a job file that names none.
pub const DEFAULT_RESTART_BUDGET: u32 = 5;
/// An epoch that runs this much longer than the one before it refills the restart budget.
pub const RESTART_PROGRESS_MARGIN: Duration = Duration::from_secs(10);

/// An epoch that has run this long is past its start.
const START: Duration = Duration::from_secs(60);

/// Counts a run's restarts since it last made progress.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RestartBudget {
    restarts: u32,
    best_step: u64,
    last_lifetime: Duration,
    /// All restarts of the run, whatever progress came between.
    #[serde(default)]
    total: u32,
    #[serde(default)]
    has_got_going: bool,
    /// Whether the last attempt exited with an error before it was past its start.
    #[serde(default)]
    failed_early: bool,
}

/// What an epoch achieved before its fault.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Attempt {
    /// Whether the ranks exited with an error code, as opposed to being killed.
    pub exited_with_error: bool,
    pub finished_a_collective: bool,
    pub gave_token: bool,
    /// Whether the fault struck during a warm start, which a cold one may well survive.
    pub was_starting_warm: bool,
    pub step: u64,
    pub lifetime: Duration,
}

impl RestartBudget {
    const FIRST_BACKOFF: Duration = Duration::from_millis(500);
    const MAX_BACKOFF: Duration = Duration::from_secs(30);

    /// Returns the wait before the next restart, or why there is none.
    pub fn allow(&mut self, attempt: Attempt, spec: &JobSpec) -> Result<Duration, String> {
        let Attempt { finished_a_collective, gave_token, step, lifetime, .. } = attempt;
        self.has_got_going |= finished_a_collective || gave_token || step > 0 || lifetime >= START;
        self.failed_early = attempt.exited_with_error && lifetime < START;
        let start_budget =
            spec.start_budget.filter(|_| attempt.exited_with_error && !self.has_got_going);

        let (key, budget) = match (spec.restart_limit, start_budget) {
            (Some(limit), _) if self.total >= limit => {
                return Err(format!("its limit of restarts is {limit} (`restart.limit`)"));
            }
            (Some(_), _) => {
                self.charge(attempt, u32::MAX);
                return Ok(Duration::ZERO);
            }
            (None, Some(budget)) if budget < spec.restart_budget => ("start_budget", budget),
            (None, _) => ("budget", spec.restart_budget),
        };
        self.charge(attempt, budget).ok_or_else(|| match budget {
            0 => format!("`restart.{key}` is 0"),
            1 => format!("its one restart made no progress (`restart.{key}`)"),
            _ => format!("{budget} restarts in a row made no progress (`restart.{key}`)"),
        })
    }

    /// Charges one restart and returns the wait before it, unless the budget is spent.
    fn charge(&mut self, attempt: Attempt, budget: u32) -> Option<Duration> {
        // Steps that only repeat earlier ones are no progress: a job may always die at step 50.
        // A spare is parked only after progress, so failed warm starts cannot refill it for ever.
        if attempt.gave_token
            || attempt.was_starting_warm
            || attempt.step > self.best_step
            || attempt.lifetime >= self.last_lifetime + RESTART_PROGRESS_MARGIN
        {
            self.restarts = 0;
        }
        self.best_step = self.best_step.max(attempt.step);
        self.last_lifetime = attempt.lifetime;
        if self.restarts >= budget {
            return None;
        }
        self.restarts += 1;
        self.total = self.total.saturating_add(1);
        Some(match self.restarts {
            1 => Duration::ZERO,
            n => (Self::FIRST_BACKOFF * (1 << (n - 2).min(16))).min(Self::MAX_BACKOFF),
        })
    }

    /// How long an epoch that shows no progress must run to count as recovered. A program that has
    /// failed by itself soon after its start is likely to do so again.
    pub fn time_to_outlive(&self) -> Duration {
        match self.failed_early {
            true => self.last_lifetime + RESTART_PROGRESS_MARGIN,
            false => Duration::ZERO,
        }
    }

    pub fn restarts(&self) -> u32 {
        self.restarts
    }

    pub fn total(&self) -> u32 {
        self.total
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waits(attempts: &[Attempt], budget: u32) -> Vec<Option<u128>> {
        let mut spent = RestartBudget::default();
        attempts.iter().map(|it| Some(spent.charge(*it, budget)?.as_millis())).collect()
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
