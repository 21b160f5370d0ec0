//! What is known of each node: its last report, and when that came. None of it is stored.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::job::Seat;
use crate::signal::{Process, Report};
use crate::{Culprit, NodeName, Rank, Slot};

/// A report older than this no longer says how things are.
pub(crate) const FRESH: Duration = Duration::from_millis(750);

#[derive(Debug, Default)]
pub(crate) struct Nodes {
    heard: BTreeMap<NodeName, Heard>,
}

#[derive(Debug)]
struct Heard {
    report: Report,
    at: Duration,
}

impl Nodes {
    /// Takes a report, and says whether it holds news that should not wait for the next tick.
    pub fn hear(&mut self, now: Duration, report: Report) -> bool {
        let is_news = self.report(&report.name).is_none_or(|last| differ(last, &report));
        self.heard.insert(report.name.clone(), Heard { report, at: now });
        is_news
    }

    pub fn report(&self, node: &NodeName) -> Option<&Report> {
        Some(&self.heard.get(node)?.report)
    }

    pub fn reports(&self) -> impl Iterator<Item = &Report> {
        self.heard.values().map(|heard| &heard.report)
    }

    /// The clock starts with the controller, so a new one gives every node its full time.
    pub fn silence(&self, now: Duration, node: &NodeName) -> Duration {
        now - self.heard.get(node).map_or(Duration::ZERO, |heard| heard.at)
    }

    pub fn is_fresh(&self, now: Duration, node: &NodeName) -> bool {
        self.heard.get(node).is_some_and(|heard| now - heard.at < FRESH)
    }

    pub fn process(&self, node: &NodeName, slot: Slot) -> Option<&Process> {
        self.report(node)?.processes.get(&slot)
    }

    /// Whether the seat's node has been restarted, and came back without its process.
    pub fn has_forgotten(&self, seat: &Seat, slot: Slot) -> bool {
        self.report(&seat.node).is_some_and(|report| {
            report.incarnation != seat.incarnation && !report.processes.contains_key(&slot)
        })
    }

    pub fn culprit(&self, node: &NodeName, rank: Option<Rank>, pid: Option<u32>) -> Culprit {
        let host = self.report(node).map_or(&node.0, |report| &report.host).clone();
        Culprit { rank, node: node.clone(), host, pid }
    }
}

/// Ages and counters differ all the time, and are left out.
fn differ(old: &Report, new: &Report) -> bool {
    let same = |((old_slot, old), (new_slot, new)): ((&Slot, &Process), (&Slot, &Process))| {
        old_slot == new_slot && old.is_alive() == new.is_alive() && old.sdk == new.sdk
    };
    old.incarnation != new.incarnation
        || old.processes.len() != new.processes.len()
        || !old.processes.iter().zip(&new.processes).all(same)
}
