//! Times a rank's first progress and its last step, from which the controller measures outages.

use std::time::Duration;

use ringkeeper_page::Snapshot;

#[derive(Default)]
pub(super) struct ProgressAges {
    /// The time since the rank first reported a step or finished a collective.
    pub first: Option<Duration>,
    /// The time since its step last changed.
    pub step: Duration,
}

impl ProgressAges {
    /// Takes in two snapshots of the rank's page that were made `elapsed` apart.
    pub fn advance(&mut self, elapsed: Duration, old: &Snapshot, new: &Snapshot) {
        let has_progress = new.step.is_some() || new.counters.iter().any(|it| it.finished > 0);
        self.first = self.first.map(|age| age + elapsed).or(has_progress.then_some(Duration::ZERO));
        self.step = if new.step == old.step { self.step + elapsed } else { Duration::ZERO };
    }
}
