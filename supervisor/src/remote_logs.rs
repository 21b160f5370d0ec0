//! Reads a run's logs on another machine, a page at a time, through the controller.

use std::collections::VecDeque;
use std::time::Duration;

use ringkeeper_host::log::Line;
use ringkeeper_proto::machines::PageRequest;
use ringkeeper_proto::machines::machines_client::MachinesClient;
use tokio::time::{sleep, timeout};
use tonic::Code;
use tonic::transport::Channel;

use crate::print::plain;

/// Long enough for a standby to take over.
const PAGE_WITHIN: Duration = Duration::from_secs(10);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(100);

/// Lines in the order of time, each with who wrote it.
pub type Lines = VecDeque<(String, Line)>;

pub struct RemoteLogs {
    leader: MachinesClient<Channel>,
    next: PageRequest,
    /// Known from the first page on. All nodes of a machine give the same lines.
    pub machine: String,
    /// Whether the last page left anything unread.
    pub has_more: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("the output of {} is missing: {reason}", plain(node))]
pub struct Missing {
    pub node: String,
    pub reason: String,
}

impl RemoteLogs {
    pub fn new(leader: Channel, node: String, run: u64, from_end: bool) -> Self {
        let next = PageRequest { node, run, from_end, ..PageRequest::default() };
        Self { leader: MachinesClient::new(leader), next, machine: String::new(), has_more: true }
    }

    /// After a failure, the next call asks for the same page again.
    pub async fn page(&mut self) -> Result<Lines, Missing> {
        let mut reason = "the controller does not answer".to_owned();
        let attempts = async {
            loop {
                let status = match self.leader.read_logs(self.next.clone()).await {
                    Ok(page) => return Some(page.into_inner()),
                    Err(status) => status,
                };
                reason = status.message().into();
                if status.code() == Code::NotFound {
                    return None;
                }
                sleep(ASK_AGAIN_AFTER).await;
            }
        };
        let Ok(Some(page)) = timeout(PAGE_WITHIN, attempts).await else {
            return Err(Missing { node: self.next.node.clone(), reason });
        };
        (self.next.bookmark, self.next.from_end) = (page.bookmark, false);
        (self.machine, self.has_more) = (page.machine, page.has_more);
        Ok(page
            .lines
            .into_iter()
            .filter_map(|it| Some((it.source, Line::parse(&it.line)?)))
            .collect())
    }
}
