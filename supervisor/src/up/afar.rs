//! Brings the output of ranks on other machines to the terminal.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ringkeeper_control::is_live;
use ringkeeper_proto::operator::{Job, Receipt};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::terminal::Feed;
use crate::client::Client;
use crate::machine::Settings;
use crate::remote_logs::RemoteLogs;

const LOOK_EVERY: Duration = Duration::from_millis(200);

pub struct Afar<'a> {
    client: &'a Client<'a>,
    receipt: Receipt,
    feed: Feed,
    is_alone: bool,
    /// Our own nodes, and those that have a reader.
    nodes: BTreeSet<String>,
    /// The machines that are being read. A reader for a second node of one ends itself.
    machines: Arc<Mutex<BTreeSet<String>>>,
    readers: JoinSet<()>,
    has_ended: watch::Sender<bool>,
}

impl<'a> Afar<'a> {
    pub fn new(client: &'a Client, settings: &Settings, receipt: Receipt, feed: Feed) -> Self {
        Self {
            client,
            receipt,
            feed,
            is_alone: settings.membership.is_none(),
            nodes: settings.nodes().into_iter().collect(),
            machines: Arc::default(),
            readers: JoinSet::new(),
            has_ended: watch::Sender::new(false),
        }
    }

    pub fn follow(&mut self, job: &Job) {
        job.ranks.iter().for_each(|rank| self.read(&rank.node));
    }

    /// Shows what is left, once the job has ended.
    pub async fn finish(&mut self) {
        // A short job may have come and gone between two updates.
        if !self.is_alone
            && let Ok(status) = self.client.status(false).await
        {
            status.nodes.iter().filter(|node| is_live(node)).for_each(|node| self.read(&node.name));
        }
        self.has_ended.send_replace(true);
        while self.readers.join_next().await.is_some() {}
    }

    fn read(&mut self, node: &str) {
        if !self.is_alone && self.nodes.insert(node.into()) {
            let Receipt { run, existing } = self.receipt;
            let logs = RemoteLogs::new(self.client.channel(), node.into(), run, existing);
            let (feed, machines) = (self.feed.clone(), self.machines.clone());
            self.readers.spawn(relay(logs, feed, machines, self.has_ended.subscribe()));
        }
    }
}

async fn relay(
    mut logs: RemoteLogs,
    feed: Feed,
    machines: Arc<Mutex<BTreeSet<String>>>,
    mut has_ended: watch::Receiver<bool>,
) {
    let (mut is_ours, mut is_in_touch) = (false, true);
    loop {
        let is_last_look = *has_ended.borrow_and_update();
        match logs.page().await {
            Ok(lines) => {
                is_ours |= machines.lock().expect("it cannot panic").insert(logs.machine.clone());
                if !is_ours {
                    return;
                }
                is_in_touch = true;
                feed.show(lines).await;
                if logs.has_more {
                    continue;
                }
            }
            Err(missing) if std::mem::take(&mut is_in_touch) => feed.say(missing.to_string()),
            Err(_) => {}
        }
        if is_last_look {
            return;
        }
        let _ = timeout(LOOK_EVERY, has_ended.changed()).await;
    }
}
