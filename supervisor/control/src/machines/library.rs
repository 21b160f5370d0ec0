//! The leader's side of reading logs: it passes each request to the machine that has them.
//!
//! It keeps nothing. The reader holds its own bookmark, and so can go on under another leader.

use std::collections::BTreeMap;
use std::time::Duration;

use ringkeeper_proto::machines::{Loan, Page, PageRequest};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;
use tonic::{Status, Streaming};

/// After a change of leader, machines take a moment to come back.
const ATTACH_WITHIN: Duration = Duration::from_secs(2);
const PAGE_WITHIN: Duration = Duration::from_secs(5);
const MOST_WAITING: usize = 16;

type Order = (PageRequest, oneshot::Sender<Page>);
type Requests = mpsc::Sender<Result<PageRequest, Status>>;

#[derive(Default)]
pub(super) struct Library {
    by_node: watch::Sender<BTreeMap<String, mpsc::Sender<Order>>>,
}

impl Library {
    /// Takes on a machine, and returns the requests for it.
    pub async fn add(
        &self,
        mut loans: Streaming<Loan>,
    ) -> Result<mpsc::Receiver<Result<PageRequest, Status>>, Status> {
        let nodes = loans.message().await?.unwrap_or_default().nodes;
        let ((desk, orders), (requests, outgoing)) =
            (mpsc::channel(MOST_WAITING), mpsc::channel(1));
        self.by_node.send_modify(|by_node| {
            by_node.retain(|_, desk| !desk.is_closed());
            by_node.extend(nodes.into_iter().map(|node| (node, desk.clone())));
        });
        tokio::spawn(ask_in_turn(orders, requests, loans));
        Ok(outgoing)
    }

    pub async fn fetch(&self, request: PageRequest) -> Result<Page, Status> {
        let mut by_node = self.by_node.subscribe();
        let is_there = |all: &BTreeMap<_, mpsc::Sender<_>>| {
            all.get(&request.node).is_some_and(|desk| !desk.is_closed())
        };
        let desk = match timeout(ATTACH_WITHIN, by_node.wait_for(is_there)).await {
            Ok(Ok(all)) => all[&request.node].clone(),
            _ => return Err(Status::not_found("it is not connected to the controller")),
        };
        let (reply, page) = oneshot::channel();
        let _ = desk.send((request, reply)).await;
        page.await.map_err(|_| Status::unavailable("it has stopped answering"))
    }
}

/// One page at a time is all that a machine ever has under way. Ends when it fails to answer.
async fn ask_in_turn(
    mut orders: mpsc::Receiver<Order>,
    requests: Requests,
    mut loans: Streaming<Loan>,
) -> Option<()> {
    loop {
        let (request, reply) = tokio::select! {
            order = orders.recv() => order?,
            _ = loans.message() => return None,
        };
        requests.send(Ok(request)).await.ok()?;
        let loan = timeout(PAGE_WITHIN, loans.message()).await.ok()?.ok()??;
        let _ = reply.send(loan.page?);
    }
}
