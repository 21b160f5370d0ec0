//! The bounds that clients can meet. `docs/gateway.md` states them.

use std::time::Duration;

const MIB: usize = 1024 * 1024;
/// Of one request. Each is a request to the engine.
pub const MOST_CHOICES: usize = 128;

#[derive(Clone, Copy)]
pub struct Limits {
    /// Open requests, whether held or being answered.
    pub requests: usize,
    pub body_bytes: usize,
    /// The bodies of all open requests together.
    pub all_bodies_bytes: usize,
    /// For a request's head to arrive, and again for its body.
    pub upload: Duration,
    /// For there to be an engine. The job file sets it.
    pub hold: Duration,
    /// For a stream's status line, which has to go before any keep-alive.
    pub status: Duration,
    /// Between two tokens of one engine. It has to cover its queue and a long prefill.
    pub silence: Duration,
    pub keep_alive: Duration,
    pub journal: Retention,
}

/// How much the journal keeps of requests that have ended.
#[derive(Clone, Copy)]
pub struct Retention {
    pub entries: usize,
    pub bytes: u64,
    pub age: Duration,
}

impl Limits {
    pub const DEFAULT: Self = Self {
        requests: 2048,
        body_bytes: 16 * MIB,
        all_bodies_bytes: 256 * MIB,
        upload: Duration::from_mins(1),
        hold: Duration::from_mins(30),
        status: Duration::from_secs(20),
        silence: Duration::from_hours(1),
        keep_alive: Duration::from_secs(10),
        journal: Retention {
            entries: 10_000,
            bytes: 256 * MIB as u64,
            age: Duration::from_hours(1),
        },
    };

    /// The hold where no keep-alive can be sent. The official clients give up after ten minutes,
    /// but try again after a 503.
    pub fn mute_hold(&self) -> Duration {
        self.hold.min(Duration::from_mins(9))
    }
}
