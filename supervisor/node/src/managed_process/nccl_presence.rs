//! Notices that a rank uses NCCL, without disturbing it: NCCL listens on the rank's RAS port from
//! its first communicator on.

use std::time::Duration;

use ringkeeper_proto::{millis, node as pb};

use crate::background_read::Background;
use crate::ports;

/// Listing the machine's sockets takes milliseconds, so the checks become rarer with time.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct NcclPresence {
    /// The time since the port was first found listening.
    age: Option<Duration>,
    has_counted: bool,
    watched: Duration,
    /// The value of `watched` at the last check. `None` if a check is due at once.
    checked_at: Option<Duration>,
    check: Background<bool>,
}

impl NcclPresence {
    pub fn sample(&mut self, elapsed: Duration, ras_port: u16, has_counters: bool) {
        if has_counters && !self.has_counted {
            (self.has_counted, self.checked_at) = (true, None);
        }
        if let Some(age) = &mut self.age {
            *age += elapsed;
        } else if self.check.take() == Some(true) {
            self.age = Some(Duration::ZERO);
        } else {
            self.watched += elapsed;
            let next = self.checked_at.map(|at| at + at.clamp(MIN_INTERVAL, MAX_INTERVAL));
            if self.check.is_idle() && next.is_none_or(|next| self.watched >= next) {
                self.checked_at = Some(self.watched);
                self.check.start(move || ports::listener_on(ras_port.into()).is_some());
            }
        }
    }

    pub fn report(&self) -> Option<pb::Nccl> {
        Some(pb::Nccl { age_ms: millis(self.age?), has_counted: self.has_counted })
    }
}
