//! Between generated types and the core's. Wire types stop here.

pub(crate) mod gateway;
pub(crate) mod node;
pub(crate) mod operator;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ringkeeper_core::WallTime;

pub(crate) fn wall_time() -> WallTime {
    WallTime(millis(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()))
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
