//! `timeouts.idle`: how long a training job that has made progress may do nothing.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::toml_reader::Value;
use super::{SpecError, Timeouts};

/// How long a training job that has made progress may do nothing before it has stalled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IdleTimeout {
    /// As long as peers may wait for a rank that is working.
    #[default]
    Auto,
    /// This long.
    Fixed(Duration),
    /// For ever.
    Off,
}

impl Timeouts {
    /// How long peers may wait for a rank that is working, which is never less than for an idle one.
    pub(crate) fn for_work(&self) -> Duration {
        self.busy.max(self.collective)
    }

    /// The length of `idle`, unless it is off.
    pub(crate) fn idle_limit(&self) -> Option<Duration> {
        match self.idle {
            IdleTimeout::Auto => Some(self.for_work()),
            IdleTimeout::Fixed(limit) => Some(limit),
            IdleTimeout::Off => None,
        }
    }
}

pub(super) fn read(value: &Value) -> Result<IdleTimeout, SpecError> {
    if value.is_word("off")? {
        return Ok(IdleTimeout::Off);
    }
    let expected = |_| value.expected(r#""off", or a duration from 1s to a year"#, r#""10m""#);
    value.duration(Duration::from_secs(1)).map(IdleTimeout::Fixed).map_err(expected)
}
