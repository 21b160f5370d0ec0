//! The least bus bandwidth that a job accepts of its all-reduce.

use std::fmt;

use ringkeeper_tuning::Collective;

use crate::{Baseline, Rate, Size};

/// Samples that were taken within seconds understate how one day differs from the next.
const LEAST_MARGIN: f64 = 0.1;
/// However noisy the baseline, half of it is missed.
const MOST_MARGIN: f64 = 0.5;
const SPREADS: f64 = 3.0;

#[derive(Clone, Debug, PartialEq)]
pub struct Floor {
    pub bus_bandwidth: f64,
    /// The size at which it holds, if it was measured at one.
    pub bytes: Option<u64>,
    reason: String,
}

impl Floor {
    pub fn stated(bus_bandwidth: f64, bytes: Option<u64>) -> Self {
        Self { bus_bandwidth, bytes, reason: "as the job states".into() }
    }

    /// From its largest all-reduce of at most so many bytes. `None` if it has none.
    pub fn of(baseline: &Baseline, most_bytes: u64) -> Option<Self> {
        let timings = baseline.unforced(Collective::AllReduce).filter(|it| it.bytes <= most_bytes);
        let timing = timings.max_by_key(|it| it.bytes)?;
        let margin = (SPREADS * timing.spread).clamp(LEAST_MARGIN, MOST_MARGIN);
        let (measured, size) = (Rate(timing.bus_bandwidth), Size(timing.bytes));
        Some(Self {
            bus_bandwidth: timing.bus_bandwidth * (1.0 - margin),
            bytes: Some(timing.bytes),
            reason: format!("the baseline's {measured} at {size}, less {:.0}%", margin * 100.0),
        })
    }

    /// The higher of the two, at this one's size.
    #[must_use]
    pub fn raised_to(self, other: Self) -> Self {
        let bytes = self.bytes;
        if other.bus_bandwidth > self.bus_bandwidth { Self { bytes, ..other } } else { self }
    }
}

impl fmt::Display for Floor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", Rate(self.bus_bandwidth), self.reason)
    }
}
