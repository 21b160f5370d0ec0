//! The nodes that belong to the cluster, heard or not, and which of them are to be avoided.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::signal::Report;
use crate::{Kind, NodeName, Short};

/// In a cluster or a mesh job up to this size, every node probes every other. Otherwise it probes
/// only its neighbours, so that neither probes nor reports grow with the cluster.
pub(crate) const MAX_MESH_NODES: usize = 16;

const STRIKES: usize = 3;
const STRIKE_WINDOW: Duration = Duration::from_secs(10 * 60);
const QUARANTINE: Duration = Duration::from_secs(30 * 60);

/// A node that belongs to the cluster, as it is stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// The node's name.
    pub name: NodeName,
    /// The host name of its machine.
    pub host: String,
    /// The process id of its daemon, when that last attached.
    pub pid: u32,
    /// Its IP address on the ring's network.
    pub address: String,
    /// The UDP port on which it receives probes.
    pub probe_port: u16,
    /// Whether an operator has drained it.
    pub is_drained: bool,
    /// Why it is in quarantine, if it is. Jobs then start there only if they could not run
    /// otherwise.
    pub quarantine: Option<String>,
}

/// The cluster's members, with their recent faults and quarantines.
#[derive(Debug, Default)]
pub(crate) struct Members {
    all: BTreeMap<NodeName, Member>,
    /// The members that changed or left since the store last confirmed a commit.
    pub unsaved: BTreeSet<NodeName>,
    /// When each node was recently blamed. A new controller counts afresh.
    strikes: BTreeMap<NodeName, Vec<Duration>>,
    quarantined_since: BTreeMap<NodeName, Duration>,
}

impl Members {
    pub fn new(all: BTreeMap<NodeName, Member>) -> Self {
        let quarantined = all.values().filter(|member| member.quarantine.is_some());
        let quarantined_since = quarantined.map(|it| (it.name.clone(), Duration::ZERO)).collect();
        Self { all, quarantined_since, ..Self::default() }
    }

    pub fn get(&self, node: &NodeName) -> Option<&Member> {
        self.all.get(node)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Member> {
        self.all.values()
    }

    pub fn are_a_mesh(&self) -> bool {
        self.all.len() <= MAX_MESH_NODES
    }

    /// The members before and after `node`, in the circle of their names.
    pub fn next_to(&self, node: &NodeName) -> impl Iterator<Item = &NodeName> {
        let others = || self.all.range((Excluded(node), Unbounded)).chain(self.all.range(..node));
        others().next().into_iter().chain(others().next_back()).map(|(name, _)| name)
    }

    pub fn enrol(&mut self, report: &Report) {
        self.all.entry(report.name.clone()).or_default();
        self.change(&report.name, |member| {
            member.name.clone_from(&report.name);
            member.host.clone_from(&report.host);
            member.address.clone_from(&report.address);
            (member.pid, member.probe_port) = (report.pid, report.probe_port);
        });
    }

    pub fn remove(&mut self, node: &NodeName) {
        self.strikes.remove(node);
        self.quarantined_since.remove(node);
        if self.all.remove(node).is_some() {
            self.unsaved.insert(node.clone());
        }
    }

    pub fn drain(&mut self, node: &NodeName) {
        self.change(node, |member| member.is_drained = true);
    }

    /// Ends a drain and a quarantine.
    pub fn reinstate(&mut self, node: &NodeName) {
        self.strikes.remove(node);
        self.quarantined_since.remove(node);
        self.change(node, |member| (member.is_drained, member.quarantine) = (false, None));
    }

    /// Counts a fault that began `age` ago against a node, and quarantines it after too many. Each
    /// job on the node reports the same fault, which counts once.
    pub fn strike(&mut self, now: Duration, age: Duration, node: &NodeName, kind: Kind) {
        let strikes = self.strikes.entry(node.clone()).or_default();
        if strikes.last().is_some_and(|at| now - *at <= age) {
            return;
        }
        strikes.retain(|at| now - *at < STRIKE_WINDOW);
        strikes.push(now);
        if strikes.len() >= STRIKES {
            strikes.clear();
            let reason = format!("{STRIKES} faults in {}, the last {kind}", Short(STRIKE_WINDOW));
            self.quarantine(now, node, reason);
        }
    }

    /// Quarantines a node, unless it is the only one and jobs have nowhere better to go.
    pub fn quarantine(&mut self, now: Duration, node: &NodeName, reason: String) {
        if self.all.len() > 1 {
            self.quarantined_since.insert(node.clone(), now);
            self.change(node, |member| member.quarantine = Some(reason));
        }
    }

    pub fn release_those_due(&mut self, now: Duration) {
        let due = self.quarantined_since.extract_if(.., |_, since| now - *since >= QUARANTINE);
        for (node, _) in due.collect::<Vec<_>>() {
            self.change(&node, |member| member.quarantine = None);
        }
    }

    fn change(&mut self, node: &NodeName, change: impl FnOnce(&mut Member)) {
        let Some(member) = self.all.get_mut(node) else { return };
        let before = member.clone();
        change(member);
        if *member != before {
            self.unsaved.insert(node.clone());
        }
    }
}
