//! The time, as the state machine is told it.

use std::fmt;
use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// The most that an observer's clock advances between two readings. A longer gap is its own pause.
pub const MAX_CLOCK_STEP: Duration = Duration::from_millis(250);

/// The present time by two clocks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    /// The time on a monotonic clock, from any origin. Every decision uses this clock.
    pub steady: Duration,
    /// The time of day, for records.
    pub wall: WallTime,
}

/// Milliseconds since 1970. It is only ever shown, so a clock that jumps decides nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WallTime(pub u64);

impl WallTime {
    pub(crate) fn earlier_by(self, age: Duration) -> Self {
        Self(self.0.saturating_sub(age.as_millis() as u64))
    }
}

impl fmt::Display for WallTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const END_OF_YEAR_9999: u64 = 253_402_300_799_999;
        let since_1970 = Duration::from_millis(self.0.min(END_OF_YEAR_9999));
        humantime::format_rfc3339_millis(UNIX_EPOCH + since_1970).fmt(f)
    }
}

/// A clock that skips the pauses of its own process, so that they count against no node or rank.
#[derive(Debug, Default)]
pub(crate) struct PauseAwareClock {
    last_reading: Option<Duration>,
    elapsed: Duration,
    resumed_at: Option<Duration>,
}

impl PauseAwareClock {
    pub fn read(&mut self, now: Now) -> Now {
        let gap = now.steady.saturating_sub(self.last_reading.unwrap_or(now.steady));
        self.last_reading = Some(now.steady);
        self.elapsed += gap.min(MAX_CLOCK_STEP);
        if gap > 2 * MAX_CLOCK_STEP {
            self.resumed_at = Some(self.elapsed);
        }
        Now { steady: self.elapsed, wall: now.wall }
    }

    /// The time since the end of the last pause that was long enough to make reports stale.
    pub fn since_pause(&self) -> Option<Duration> {
        self.resumed_at.map(|at| self.elapsed - at)
    }
}

/// Displays a duration in as few words as a reader needs: "12 ms", "3.1 s", "10 min".
pub struct Short(pub Duration);

impl fmt::Display for Short {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_secs() {
            0 => write!(f, "{} ms", self.0.as_millis()),
            1..120 => write!(f, "{:.1} s", self.0.as_secs_f64()),
            seconds @ 120..7200 => write!(f, "{} min", seconds / 60),
            seconds => write!(f, "{} h", seconds / 3600),
        }
    }
}
