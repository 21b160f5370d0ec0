//! The restart budget: whether a job may try again, and after how long.
//!
//! An attempt that got further refills the budget. The best sign that the job gives decides that:
//! tokens, steps, collectives, and time only for a job that gives none of the three.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::spec::JobSpec;

/// The `restart.budget` of a job file that names none.
pub const DEFAULT_RESTART_BUDGET: u32 = 5;
/// The value that stands for `restart.budget = "unlimited"`.
pub const UNLIMITED_RESTART_BUDGET: u32 = u32::MAX;
/// A job that shows no progress refills the restart budget by running this much longer than before.
pub const RESTART_PROGRESS_MARGIN: Duration = Duration::from_secs(10);
/// An epoch that has run this long is past its start.
pub const START_DURATION: Duration = Duration::from_secs(60);
/// An epoch that has finished more collectives than this is past its start, in which a script makes
/// a barrier or two and compares its model with its peers'.
pub const START_COLLECTIVES: u64 = 4;
/// How many attempts in a row may end after about as many collectives and still count as progress.
pub const MAX_ALIKE_ATTEMPTS: u32 = 10;

/// The same for attempts that are ended from outside. A job may cause that too, as by running out
/// of memory, but is less likely to.
const MAX_ALIKE_KILLS: u32 = 30;

/// Counts a run's restarts since it last made progress.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
// Release 0.1.0 stored only some of the fields.
#[serde(default)]
pub(crate) struct RestartBudget {
    restarts: u32,
    /// All restarts of the run, whatever progress came between.
    total: u32,
    /// Whether any attempt has made progress, served, or outlived its start.
    has_got_going: bool,
    /// Whether the last attempt exited with an error or crashed before it was past its start.
    failed_early: bool,
    /// Whether the last attempt hung after some of its ranks had finished.
    hung_at_end: bool,
    best_step: u64,
    last_collectives: u64,
    most_collectives: u64,
    /// How many attempts in a row have ended after about as many collectives as the one before.
    repeats: u32,
    last_lifetime: Duration,
    longest_lifetime: Duration,
}

/// What an epoch achieved before its fault.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Attempt {
    /// Whether the ranks exited with an error code or crashed, as opposed to being killed.
    pub exited_with_error: bool,
    /// Whether the ranks stopped going on, though none had failed.
    pub hung: bool,
    /// Whether they hung after some had finished.
    pub hung_at_end: bool,
    /// Whether a restart would only fail in the same way.
    pub is_permanent: bool,
    /// Whether the fault struck during a warm start, which a cold one may well survive.
    pub was_starting_warm: bool,
    pub gave_token: bool,
    pub step: u64,
    /// How many collectives it finished. A server's are left out, since it makes some as it starts.
    pub collectives: u64,
    pub lifetime: Duration,
}

impl Attempt {
    fn failed_by_itself(&self) -> bool {
        self.exited_with_error || self.hung
    }
}

impl RestartBudget {
    const FIRST_BACKOFF: Duration = Duration::from_millis(500);
    const MAX_BACKOFF: Duration = Duration::from_secs(30);

    /// Charges one restart. Returns the wait before it, or why there is none.
    pub fn allow(&mut self, mut attempt: Attempt, spec: &JobSpec) -> Result<Duration, String> {
        // A job that has twice done all of its work and not exited has nothing left to get on with.
        attempt.is_permanent |= attempt.hung_at_end && self.hung_at_end;
        if self.got_further(attempt, spec) {
            self.restarts = 0;
        }
        self.remember(attempt);
        self.check(attempt, spec)?;
        self.restarts = self.restarts.saturating_add(1);
        self.total = self.total.saturating_add(1);
        Ok(match self.restarts {
            n if n == 1 || spec.restart_limit.is_some() => Duration::ZERO,
            n => (Self::FIRST_BACKOFF * (1 << (n - 2).min(16))).min(Self::MAX_BACKOFF),
        })
    }

    /// Fails, with the reason, if the job may not restart.
    fn check(&self, attempt: Attempt, spec: &JobSpec) -> Result<(), String> {
        let is_unlimited = spec.restart_budget == UNLIMITED_RESTART_BUDGET;
        let (budget, key) = match spec.restart_limit {
            None if is_unlimited && self.has_got_going => return Ok(()),
            _ if attempt.is_permanent => {
                return Err("trying again would fail in the same way".into());
            }
            Some(limit) if self.total >= limit => {
                return Err(format!("its limit of restarts is {limit} (`restart.limit`)"));
            }
            Some(_) => return Ok(()),
            None if is_unlimited => {
                (DEFAULT_RESTART_BUDGET, "`restart.budget` is unlimited only after progress")
            }
            None => (spec.restart_budget, "`restart.budget`"),
        };
        let is_first_error = attempt.exited_with_error && !self.has_got_going;
        let start_budget =
            spec.start_budget.filter(|it| is_first_error && *it < spec.restart_budget);
        match start_budget.map_or((budget, key), |it| (it, "`restart.start_budget`")) {
            (budget, _) if self.restarts < budget => Ok(()),
            (0, key) => Err(format!("{key} is 0")),
            (1, key) => Err(format!("its one restart made no progress ({key})")),
            (budget, key) => Err(format!("{budget} restarts in a row made no progress ({key})")),
        }
    }

    fn got_further(&self, attempt: Attempt, spec: &JobSpec) -> bool {
        // A spare is parked only after progress, so failed warm starts cannot refill it for ever.
        if attempt.gave_token || attempt.was_starting_warm || attempt.step > self.best_step {
            true
        } else if self.best_step > 0 && spec.serve.is_none() {
            // Steps that only repeat earlier ones are no progress: a job may always die at step 50.
            false
        } else if attempt.collectives > 0 || self.most_collectives > 0 {
            self.got_further_by_collectives(attempt, spec)
        } else {
            self.got_further_by_time(attempt, spec)
        }
    }

    /// Each attempt counts its collectives from zero, whatever it has restored. So the count cannot
    /// show how far the job is, but a bug shows in failing at the same count again and again.
    /// A job that works for long before each failure, as one that leaks does, is taken to save too.
    fn got_further_by_collectives(&self, attempt: Attempt, spec: &JobSpec) -> bool {
        let is_past_start = attempt.collectives > START_COLLECTIVES;
        let allowed_repeats = match (attempt.failed_by_itself(), is_past_start) {
            (_, true) if attempt.lifetime >= spec.timeouts.startup => return true,
            (false, true) => MAX_ALIKE_KILLS,
            (true, true) | (false, false) => MAX_ALIKE_ATTEMPTS,
            (true, false) => 0,
        };
        attempt.collectives > 0 && self.repeats_with(attempt) <= allowed_repeats
    }

    /// Starts take varying times, so outliving the last attempt alone proves nothing.
    fn got_further_by_time(&self, attempt: Attempt, spec: &JobSpec) -> bool {
        let to_outlive = match attempt.failed_by_itself() {
            true => self.longest_lifetime.max(START_DURATION),
            false => self.longest_lifetime,
        };
        attempt.lifetime >= (to_outlive + RESTART_PROGRESS_MARGIN).min(spec.timeouts.startup)
    }

    /// The value of `repeats` once this attempt is counted. Counts are sampled, so those of two like
    /// attempts may differ a little.
    fn repeats_with(&self, Attempt { collectives, .. }: Attempt) -> u32 {
        let is_alike = collectives.abs_diff(self.last_collectives) <= self.last_collectives / 4 + 2;
        let is_repeat = is_alike && collectives <= self.most_collectives;
        if is_repeat { self.repeats.saturating_add(1) } else { 0 }
    }

    fn remember(&mut self, attempt: Attempt) {
        let Attempt { gave_token, step, collectives, lifetime, .. } = attempt;
        self.has_got_going |=
            gave_token || step > 0 || collectives > 0 || lifetime >= START_DURATION;
        self.failed_early = attempt.exited_with_error && lifetime < START_DURATION;
        self.hung_at_end = attempt.hung_at_end;
        self.best_step = self.best_step.max(step);
        self.repeats = self.repeats_with(attempt);
        self.last_collectives = collectives;
        self.most_collectives = self.most_collectives.max(collectives);
        self.last_lifetime = lifetime;
        self.longest_lifetime = self.longest_lifetime.max(lifetime);
    }

    /// Notes that the present attempt serves or makes progress. It may end with no fault, as by a
    /// drain, and is then never charged.
    pub fn note_going(&mut self) {
        self.has_got_going = true;
    }

    /// How long an epoch that shows no progress must run to count as recovered. A program that has
    /// failed by itself soon after its start is likely to do so again.
    pub fn time_to_outlive(&self) -> Duration {
        match self.failed_early {
            true => self.last_lifetime + RESTART_PROGRESS_MARGIN,
            false => Duration::ZERO,
        }
    }

    /// Whether an attempt that has ended took a step or finished a collective.
    pub fn has_seen_progress(&self) -> bool {
        self.best_step > 0 || self.most_collectives > 0
    }

    pub fn restarts(&self) -> u32 {
        self.restarts
    }

    pub fn total(&self) -> u32 {
        self.total
    }
}
