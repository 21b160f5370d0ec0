//! Sends nodes, gateways and the followers of a run whatever has changed for them. It never waits.

use std::collections::BTreeMap;

use ringkeeper_core::{Cluster, Incident, NodeName, RasQuery, RunId};
use ringkeeper_proto::gateway::Route;
use ringkeeper_proto::node::Orders;
use ringkeeper_proto::operator::{Job, Update};
use tokio::sync::{mpsc, watch};

use crate::store::Term;
use crate::wire;
use crate::wire::operator::{followed_job, update};

/// The open streams to nodes, gateways and followers.
pub(crate) struct Subscribers {
    term: Term,
    nodes: BTreeMap<NodeName, watch::Sender<Orders>>,
    pub gateways: Vec<(RunId, watch::Sender<Route>)>,
    followers: Vec<Follower>,
    /// The RAS queries in the orders that were last sent.
    ras_queries: Vec<RasQuery>,
}

struct Follower {
    run: RunId,
    updates: mpsc::Sender<Update>,
    last_sent: Job,
}

impl Subscribers {
    pub fn new(term: Term) -> Self {
        let (nodes, gateways, followers, ras_queries) = Default::default();
        Self { term, nodes, gateways, followers, ras_queries }
    }

    /// Sends a node its orders, and replaces any earlier stream to a node of that name.
    pub fn attach_node(
        &mut self,
        cluster: &Cluster,
        node: NodeName,
        orders: watch::Sender<Orders>,
    ) {
        orders.send_replace(wire::node::orders(cluster, &node, self.term));
        self.nodes.insert(node, orders);
    }

    /// Returns a run's updates, starting with its present state. An unknown run has none.
    pub fn follow(&mut self, cluster: &Cluster, run: RunId) -> mpsc::Receiver<Update> {
        let (updates, receiver) = mpsc::channel(256);
        if let Some(job) = followed_job(cluster, run) {
            let _ = updates.try_send(update(job.clone(), &[]));
            self.followers.push(Follower { run, updates, last_sent: job });
        }
        receiver
    }

    pub fn is_attached(&self, node: &NodeName) -> bool {
        self.nodes.get(node).is_some_and(|orders| !orders.is_closed())
    }

    /// Sends the orders again if the RAS queries have changed, which they do without a commit.
    pub fn send_ras_queries(&mut self, cluster: &Cluster) {
        if !cluster.ras_queries().eq(&self.ras_queries) {
            self.send_orders(cluster);
        }
    }

    /// Sends each node its orders and each gateway its route, where they have changed.
    pub fn send_orders(&mut self, cluster: &Cluster) {
        self.ras_queries = cluster.ras_queries().cloned().collect();
        self.nodes.retain(|node, orders| {
            send_if_changed(orders, wire::node::orders(cluster, node, self.term))
        });
        self.gateways.retain(|(run, routes)| {
            wire::gateway::route(cluster, *run).is_some_and(|route| send_if_changed(routes, route))
        });
    }

    pub fn retire_nodes(&mut self) {
        for orders in std::mem::take(&mut self.nodes).into_values() {
            orders.send_replace(wire::retire_orders(self.term));
        }
    }

    /// Tells followers of changes. A follower that has fallen behind is dropped, and calls again.
    pub fn send_updates(&mut self, cluster: &Cluster, incidents: &[Incident]) {
        self.followers.retain_mut(|follower| {
            let Some(job) = followed_job(cluster, follower.run) else { return false };
            let own: Vec<_> = incidents.iter().filter(|it| it.run == follower.run).collect();
            if job == follower.last_sent && own.is_empty() {
                return !follower.updates.is_closed();
            }
            follower.last_sent = job.clone();
            follower.updates.try_send(update(job, &own)).is_ok()
        });
    }
}

/// Sends `value` if it is new, and says whether anyone still listens.
fn send_if_changed<T: PartialEq>(channel: &watch::Sender<T>, value: T) -> bool {
    if *channel.borrow() != value {
        channel.send_replace(value);
    }
    !channel.is_closed()
}
