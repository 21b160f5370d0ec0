//! Logs what went wrong with connections, at a rate that no stranger can fill a disk with.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_secs(60);
const MOST_PER_PERIOD: usize = 20;

#[derive(Clone, Default)]
pub(crate) struct Refusals(Arc<Mutex<Recent>>);

impl Refusals {
    pub fn note(&self, what: fmt::Arguments) {
        let mut recent = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(line) = recent.admit(Instant::now(), what.to_string()) {
            tracing::warn!("{line}");
        }
    }
}

#[derive(Default)]
struct Recent {
    told: Vec<(Instant, String)>,
    left_out: u64,
}

impl Recent {
    /// A repeated line takes one place, so it cannot crowd out a different one.
    fn admit(&mut self, now: Instant, line: String) -> Option<String> {
        self.told.retain(|(at, _)| now - *at < PERIOD);
        if self.told.len() >= MOST_PER_PERIOD || self.told.iter().any(|(_, told)| *told == line) {
            self.left_out += 1;
            return None;
        }
        self.told.push((now, line.clone()));
        Some(match std::mem::take(&mut self.left_out) {
            0 => line,
            count => format!("{line} ({count} lines before this were left out)"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_told_once_and_counted() {
        let (start, mut recent) = (Instant::now(), Recent::default());
        assert_eq!((0..100).filter_map(|_| recent.admit(start, "same".into())).count(), 1);
        let different = (0..100).filter_map(|n| recent.admit(start, n.to_string()));
        assert_eq!(different.count(), MOST_PER_PERIOD - 1);
        let later = recent.admit(start + PERIOD, "same".into());
        assert_eq!(later.unwrap(), "same (81 lines before this were left out)");
    }
}
