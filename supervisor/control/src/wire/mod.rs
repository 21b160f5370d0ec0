//! Between generated types and the core's. Wire types stop here.

pub(crate) mod gateway;
pub(crate) mod node;
pub(crate) mod operator;

use std::time::{SystemTime, UNIX_EPOCH};

use ringkeeper_core::WallTime;
use ringkeeper_proto::millis;

pub(crate) fn wall_time() -> WallTime {
    WallTime(millis(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()))
}
