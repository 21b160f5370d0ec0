//! What should be true on a node. Orders follow from stored jobs, so repeating them is harmless.

mod launch;

use std::collections::{BTreeMap, BTreeSet};

pub use launch::{Launch, Ring};

use crate::members::MAX_MESH_NODES;
use crate::nodes::Nodes;
use crate::signal::Report;
use crate::spec::Topology;
use crate::{Epoch, Job, Member, NodeName, OfflineWatchdog, Owner, Phase, RunId};

const NEIGHBOURS_EACH_WAY: usize = 2;

/// Everything that should be true on one node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Orders {
    /// The processes that should run. The node ends whatever is not listed.
    pub launches: Vec<Launch>,
    /// The runs that have not ended.
    pub runs: Vec<RunId>,
    /// The nodes to send probes to, and to expect probes from.
    pub peers: Vec<Member>,
    /// The watchdogs to apply while the node has no controller.
    pub vigils: Vec<OfflineWatchdog>,
    /// The foreground commands of this node's machine, to be watched.
    pub owners: BTreeMap<RunId, Owner>,
}

/// Where a gateway finds its engine.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Route {
    /// The epoch of the engine.
    pub epoch: Epoch,
    /// The engine's address. `None` until the ranks are ready.
    pub engine: Option<String>,
}

/// The route of a job's gateway. The gateway is on the job's first node, so the engine is on
/// loopback.
pub(crate) fn route(job: &Job) -> Route {
    let is_up = matches!(job.phase, Phase::AwaitingEngine | Phase::Running);
    Route { epoch: job.epoch, engine: is_up.then(|| format!("127.0.0.1:{}", job.plan.engine_port)) }
}

/// The orders for one node. `jobs` are pairs of a job as it is stored and as it is drafted.
pub(crate) fn orders<'a>(
    jobs: impl Iterator<Item = (&'a Job, &'a Job)>,
    nodes: &Nodes,
    node: &Report,
) -> Orders {
    let mut orders = Orders::default();
    let mut peers = BTreeSet::new();
    for (job, draft) in jobs {
        orders.runs.push(job.run);
        orders.launches.extend(launch::launches(job, draft, nodes, node));
        if let Some(owner) = job.origin.owner.clone().filter(|_| job.origin.machine == node.machine)
        {
            orders.owners.insert(job.run, owner);
        }
        if let Some(neighbours) = neighbours(job, &node.name) {
            peers.extend(neighbours.iter().copied());
            orders.vigils.extend(watchdog(job, &node.name, neighbours));
        }
        // A cut is watched until it heals, or the job would be placed on it again.
        let cuts = job.cuts.iter().flat_map(|(a, b)| [(a, b), (b, a)]);
        peers.extend(cuts.filter(|(near, _)| **near == node.name).map(|(_, far)| far));
    }

    orders.peers = if nodes.members.are_a_mesh() {
        nodes.members.iter().filter(|member| member.name != node.name).cloned().collect()
    } else {
        // Even a node that is in no ring must be probed, to tell whether it is lost or only
        // unreachable.
        peers.extend(nodes.members.next_to(&node.name));
        peers.into_iter().filter_map(|peer| nodes.members.get(peer)).cloned().collect()
    };
    orders
}

/// The nodes of the job's ring that `node` probes. `None` unless it is in the ring.
fn neighbours<'a>(job: &'a Job, node: &NodeName) -> Option<BTreeSet<&'a NodeName>> {
    let ring: Vec<_> = job.nodes().collect();
    let (place, size) = (ring.iter().position(|other| *other == node)?, ring.len());
    let is_small_mesh = job.spec.topology == Topology::Mesh && size <= MAX_MESH_NODES;
    let distances = 1..=if is_small_mesh { size / 2 } else { NEIGHBOURS_EACH_WAY.min(size / 2) };
    let at_distance = |d| [ring[(place + d) % size], ring[(place + size - d) % size]];
    Some(distances.flat_map(at_distance).collect())
}

fn watchdog(job: &Job, node: &NodeName, near: BTreeSet<&NodeName>) -> Option<OfflineWatchdog> {
    let timeouts = &job.spec.timeouts;
    let peers = near.into_iter().filter(|peer| job.needs_link(node, peer)).cloned().collect();
    // A node that is cut off must not end the ranks for which the controller is waiting.
    let silent = timeouts.silent.max(job.patience()) + job.hold.unwrap_or_default();
    let patience = timeouts.busy.max(timeouts.collective).max(silent);
    (!job.is_over()).then_some(OfflineWatchdog { run: job.run, silent, patience, peers })
}
