//! Notices that a keeper is stopped, and continues it. Such a keeper hides its rank's exit, and the
//! rank blocks as soon as its output pipe is full.

use std::fs::File;
use std::time::Duration;

use ringkeeper_host::process::{Identity, Stat};
use rustix::process::Signal;

/// This is long enough to be recorded as jitter, and shorter than the shortest `timeouts.silent`.
const CONTINUE_AFTER: Duration = Duration::from_millis(600);
/// A keeper that is still stopped after this long does not react to SIGCONT, as under a debugger.
const GIVE_UP_AFTER: Duration = Duration::from_secs(1);

pub(crate) struct KeeperWatch {
    keeper: Identity,
    stat: File,
    stopped_for: Option<Duration>,
}

impl KeeperWatch {
    pub fn new(pid: u32) -> Option<Self> {
        Some(Self { keeper: Identity::of(pid)?, stat: Stat::open(pid)?, stopped_for: None })
    }

    pub fn sample(&mut self, elapsed: Duration) {
        let before = self.stopped_for;
        let is_stopped = Stat::read(&self.stat).is_some_and(|stat| stat.is_stopped());
        self.stopped_for = is_stopped.then(|| before.map_or(Duration::ZERO, |age| age + elapsed));
        if self.stopped_for >= Some(CONTINUE_AFTER) {
            if before < Some(CONTINUE_AFTER) {
                tracing::warn!(pid = self.keeper.pid, "continuing a keeper that is stopped");
            }
            self.resume();
        }
    }

    /// The keeper's pid and how long it has been stopped, if it is.
    pub fn stopped(&self) -> Option<(u32, Duration)> {
        Some((self.keeper.pid, self.stopped_for?))
    }

    pub fn resume(&self) {
        self.keeper.signal(Signal::CONT);
    }

    /// Kills a keeper that cannot be continued, and its rank with it.
    pub fn kill_if_stuck(&self) {
        if self.stopped_for >= Some(GIVE_UP_AFTER) {
            self.keeper.signal(Signal::KILL);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use ringkeeper_host::process::signal;
    use rustix::process::{Pid, WaitOptions, waitpid};

    use super::*;

    #[test]
    fn a_stop_is_reported_and_then_ended_before_any_timeout() {
        let mut keeper = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let mut watch = KeeperWatch::new(keeper.id()).unwrap();
        signal(keeper.id(), Signal::STOP);
        waitpid(Some(Pid::from_child(&keeper)), WaitOptions::UNTRACED).unwrap();

        let ages = [(); 5].map(|()| {
            watch.sample(ringkeeper_core::MAX_CLOCK_STEP);
            watch.stopped().map(|(_, age)| age.as_millis())
        });
        keeper.kill().and_then(|()| keeper.wait()).unwrap();
        assert_eq!(ages, [Some(0), Some(250), Some(500), Some(750), None]);
    }
}
