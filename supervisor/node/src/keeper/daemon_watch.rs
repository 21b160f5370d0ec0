//! Decides what a keeper does about a node daemon that is dead, or reads nothing.
//!
//! Checks are counted in place of time, so a pause of the keeper does not count against the daemon.

use std::time::Duration;

use tokio::time::Instant;

const CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// A daemon that has been silent for 20 s is continued, in case it is only stopped.
const CHECKS_TO_CONTINUE: u32 = 4;
/// After 30 s without a daemon the rank is ended, since it may have been replaced elsewhere.
const CHECKS_TO_GIVE_UP: u32 = 6;

pub(super) struct DaemonWatch {
    pub next_check: Instant,
    failed_checks: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    /// Send the daemon a message, which it must have read by the next check.
    Probe,
    Wait,
    ContinueDaemon,
    EndRank,
}

impl DaemonWatch {
    pub fn new() -> Self {
        Self { next_check: Instant::now() + CHECK_INTERVAL, failed_checks: 0 }
    }

    /// Notes that the daemon has caught up between two checks.
    pub fn hear(&mut self) {
        self.failed_checks = 0;
    }

    /// `is_heard` says whether a daemon is connected and has read all that was sent to it.
    pub fn check(&mut self, is_heard: bool) -> Action {
        *self = Self {
            failed_checks: if is_heard { 0 } else { self.failed_checks + 1 },
            ..Self::new()
        };
        match self.failed_checks {
            0 => Action::Probe,
            1..CHECKS_TO_CONTINUE => Action::Wait,
            CHECKS_TO_CONTINUE..CHECKS_TO_GIVE_UP => Action::ContinueDaemon,
            CHECKS_TO_GIVE_UP.. => Action::EndRank,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Action::*;
    use super::*;

    #[test]
    fn a_silent_daemon_is_continued_before_the_rank_is_ended() {
        let mut watch = DaemonWatch::new();
        let actions = [false; 6].map(|is_heard| watch.check(is_heard));
        assert_eq!(actions, [Wait, Wait, Wait, ContinueDaemon, ContinueDaemon, EndRank]);
    }

    #[test]
    fn a_daemon_that_answers_late_gets_its_whole_time_again() {
        let mut watch = DaemonWatch::new();
        let actions = [false, false, false, false, false, true, false].map(|it| watch.check(it));
        assert_eq!(actions[4..], [ContinueDaemon, Probe, Wait]);
    }
}
