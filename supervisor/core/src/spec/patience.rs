//! `restart.patience`: how long a fault that can clear is given before the job restarts.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::SpecError;
use super::toml_reader::Table;

/// How long after its start a frozen rank, a cut link or a silent node restarts the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Patience {
    /// A tenth of the job's measured restart time, and at most 30 s.
    Auto,
    /// This long. Zero restarts at the verdict.
    Fixed(Duration),
}

impl Patience {
    const MAX_AUTO: Duration = Duration::from_secs(30);

    /// The patience of a job whose restart takes this long.
    pub(crate) fn given(self, restart_time: Duration) -> Duration {
        match self {
            Self::Auto => (restart_time / 10).min(Self::MAX_AUTO),
            Self::Fixed(patience) => patience,
        }
    }
}

/// Reads the key. A user who sets `timeouts.silent` has chosen the time of the restart, so `auto`
/// adds nothing to it.
pub(super) fn read(restart: &Table, timeouts: &Table) -> Result<Patience, SpecError> {
    match restart.get("patience") {
        Some(value) if !value.is_word("auto")? => {
            let expected =
                |_| value.expected(r#""auto", or a duration of up to a year"#, r#""20s""#);
            value.duration(Duration::ZERO).map(Patience::Fixed).map_err(expected)
        }
        _ if timeouts.get("silent").is_some() => Ok(Patience::Fixed(Duration::ZERO)),
        _ => Ok(Patience::Auto),
    }
}
