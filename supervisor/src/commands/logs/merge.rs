//! A run's logs from every machine, in the order of time.

use std::collections::BTreeSet;
use std::iter::Peekable;

use futures_util::future::join_all;
use ringkeeper_control::is_live;
use ringkeeper_host::Home;
use ringkeeper_host::log::{Line, RunReader};
use ringkeeper_proto::operator::{Node, Status};
use tonic::transport::Channel;

use crate::machine::Settings;
use crate::remote_logs::{Lines, Missing, RemoteLogs};

/// The nodes of other machines. One that fails is not asked again, until it is seen to be live.
pub struct Others {
    leader: Channel,
    /// Absent on a lone machine.
    own: Option<Vec<String>>,
    nodes: Vec<String>,
    pub missing: Vec<Missing>,
}

impl Others {
    pub fn of(status: &Status, settings: &Settings, leader: Channel) -> Self {
        let own = settings.membership.as_ref().map(|_| settings.nodes());
        let mut others = Self { leader, own, nodes: Vec::new(), missing: Vec::new() };
        others.choose(status.nodes.iter());
        if status.controller.is_none() {
            let missing = |node| Missing { node, reason: "no controller leads".into() };
            others.missing = others.nodes.drain(..).map(missing).collect();
        }
        others
    }

    pub fn follow(&mut self, status: &Status) {
        self.choose(
            status.nodes.iter().filter(|node| status.controller.is_some() && is_live(node)),
        );
    }

    fn choose<'a>(&mut self, nodes: impl Iterator<Item = &'a Node>) {
        let is_afar = |name: &String| self.own.as_ref().is_some_and(|own| !own.contains(name));
        self.nodes = nodes.map(|node| node.name.clone()).filter(is_afar).collect();
    }

    fn give_up(&mut self, missing: Missing) {
        self.nodes.retain(|node| *node != missing.node);
        self.missing.push(missing);
    }
}

pub struct RunLogs {
    run: u64,
    here: Peekable<RunReader>,
    /// One for each other machine.
    afar: Vec<Afar>,
    /// The nodes whose machine has one.
    covered: BTreeSet<String>,
}

struct Afar {
    node: String,
    logs: RemoteLogs,
    unread: Lines,
}

impl RunLogs {
    pub async fn open(home: &Home, run: u64, others: &mut Others) -> Self {
        let here = RunReader::new(home.run_logs(run)).peekable();
        let mut logs = Self { run, here, afar: Vec::new(), covered: BTreeSet::new() };
        logs.look_again(others).await;
        logs
    }

    /// Lets [`Self::next`] yield what has been written since it ran out.
    pub async fn look_again(&mut self, others: &mut Others) {
        self.afar.iter_mut().for_each(|it| it.logs.has_more = others.nodes.contains(&it.node));
        let first_page = async |node: &String| {
            let mut logs = RemoteLogs::new(others.leader.clone(), node.clone(), self.run, false);
            logs.page().await.map(|unread| Afar { node: node.clone(), logs, unread })
        };
        let new = others.nodes.iter().filter(|node| !self.covered.contains(*node));
        let answers = join_all(new.map(first_page)).await;
        for new in answers.into_iter().filter_map(|it| it.map_err(|it| others.give_up(it)).ok()) {
            self.covered.insert(new.node.clone());
            if self.afar.iter().all(|known| known.logs.machine != new.logs.machine) {
                self.afar.push(new);
            }
        }
    }

    /// The earliest line, with who wrote it.
    pub async fn next(&mut self, others: &mut Others) -> Option<(String, Line)> {
        for it in self.afar.iter_mut().filter(|it| it.logs.has_more && it.unread.is_empty()) {
            match it.logs.page().await {
                Ok(page) => it.unread = page,
                Err(missing) => {
                    it.logs.has_more = false;
                    others.give_up(missing);
                }
            }
        }
        let ours = self.here.peek();
        let waiting = self.afar.iter_mut().map(|it| &mut it.unread).filter(|it| !it.is_empty());
        let theirs = waiting.min_by(|a, b| a[0].1.time.cmp(&b[0].1.time)).and_then(|lines| {
            lines.pop_front_if(|(_, line)| ours.is_none_or(|(_, ours)| line.time < ours.time))
        });
        theirs.or_else(|| self.here.next())
    }
}
