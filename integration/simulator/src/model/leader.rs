//! A model of the controller's driver around the real core: input, step, commit, and only then
//! orders.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use ringkeeper_core::spec::JobSpec;
use ringkeeper_core::{
    Cluster, Command, Commit, Epoch, Input, NodeName, Now, Origin, RunId, StoredState, WallTime,
};

use super::network::{Envelope, NodeOrders};
use super::{CommitId, Machine, OrdersMessage, Reply, ReportMessage, Store};
use crate::env::{Env, Event, LeaderEvent};
use crate::{Sabotage, ms};

const RETRY_AFTER: Duration = ms(250);

pub(crate) struct Leader {
    pub term: u64,
    pub machine: usize,
    pub began: Duration,
    pub cluster: Cluster,
    pub is_fenced: bool,
    /// What the last step left unsaved.
    pub unsaved: Option<Commit>,
    in_flight: Option<(CommitId, Rc<Commit>)>,
    retry_at: Duration,
    /// The newest commit that this leader knows to have landed.
    confirmed: CommitId,
    /// The nodes' streams, by machine.
    sessions: BTreeMap<usize, Session>,
    /// The events that arrived while the leader was paused.
    backlog: Vec<LeaderEvent>,
    clock_error: Duration,
}

struct Session {
    id: u64,
    node: NodeName,
    last_heard: u64,
    gateways: Vec<(RunId, Epoch, Epoch, u64)>,
    node_orders: Option<Rc<NodeOrders>>,
}

impl Leader {
    pub fn new(env: &mut Env, opening: CommitId, machine: usize, state: StoredState) -> Self {
        env.after(Duration::ZERO, Event::Leader { term: opening.term, news: LeaderEvent::Tick });
        Self {
            term: opening.term,
            machine,
            began: env.now,
            cluster: Cluster::new(state),
            is_fenced: false,
            unsaved: None,
            in_flight: None,
            retry_at: Duration::ZERO,
            confirmed: opening,
            sessions: BTreeMap::new(),
            backlog: Vec::new(),
            clock_error: Duration::ZERO,
        }
    }

    pub fn wake(&mut self, env: &mut Env, host: &Machine, store: &Store, news: LeaderEvent) {
        if !host.runs_controller(env.now) {
            return self
                .backlog
                .extend(Some(news).filter(|news| !matches!(news, LeaderEvent::Tick)));
        }
        self.clock_error = host.clock_error;
        // After a pause the leader may look at its timers first, which is the worst order.
        for news in [news].into_iter().chain(std::mem::take(&mut self.backlog)) {
            match news {
                LeaderEvent::Tick => self.step(env, Input::Tick),
                LeaderEvent::ReportMessage(message) => self.take_report(env, *message),
                LeaderEvent::Reply(reply) => self.take_reply(env, store, reply),
            }
            self.offer(env, store);
        }
    }

    pub fn command(&mut self, env: &mut Env, command: Command) {
        self.step(env, Input::Command(command));
    }

    pub fn submit(&mut self, env: &mut Env, spec: JobSpec, origin: Origin) {
        if self.cluster.submit(spec, origin).is_ok() {
            self.step(env, Input::Tick);
        }
    }

    fn take_report(
        &mut self,
        env: &mut Env,
        ReportMessage { envelope, report, gateways }: ReportMessage,
    ) {
        let Envelope { from, session: id, number, is_duplicate } = envelope;
        let is_attaching = self.sessions.get(&from).is_none_or(|session| session.id < id);
        if is_attaching {
            self.cluster.attach(&report);
            let node = report.name.clone();
            self.sessions.insert(
                from,
                Session { id, node, last_heard: 0, gateways: Vec::new(), node_orders: None },
            );
        }
        let session = self.sessions.get_mut(&from).expect("it has attached");
        if number < session.last_heard && !is_duplicate {
            return;
        }
        session.last_heard = session.last_heard.max(number);
        // A gateway reports its count of tokens only twice a second.
        let said =
            gateways.iter().map(|(run, it)| (*run, it.answered, it.gave_token, it.tokens / 5));
        let said = said.collect();
        let has_gateway_news = std::mem::replace(&mut session.gateways, said) != session.gateways;

        self.step(env, Input::Node(report));
        for (run, gateway) in gateways.into_iter().filter(|_| has_gateway_news) {
            self.step(env, Input::Gateway(run, gateway));
        }
        if is_attaching {
            self.send_orders(env, |machine| machine == from);
        }
    }

    fn step(&mut self, env: &mut Env, input: Input) {
        let is_signal = matches!(input, Input::Node(_) | Input::Gateway(..));
        let steady = if env.is_sabotaged(Sabotage::SlowClock) { env.now / 2 } else { env.now };
        let wall = WallTime((env.now + self.clock_error).as_millis() as u64);
        let unsaved = self.cluster.step(Now { steady, wall }, input);
        if (is_signal && unsaved.is_none()) || unsaved == self.unsaved {
            return;
        }
        if let Some(commit) = &unsaved {
            env.checker.on_offered(env.now, self.term, commit);
            if env.is_sabotaged(Sabotage::ActBeforeCommit) {
                self.cluster.committed(commit.clone());
            }
            self.send_orders(env, |_| true);
        }
        self.unsaved = unsaved;
    }

    fn offer(&mut self, env: &mut Env, store: &Store) {
        if let Some(commit) = &self.unsaved
            && (self.in_flight.is_none() && env.now >= self.retry_at)
        {
            let (commit_id, commit) =
                (CommitId { term: self.term, serial: env.next_number() }, Rc::new(commit.clone()));
            store.send(env, self.machine, commit_id, commit.clone());
            self.in_flight = Some((commit_id, commit));
        }
    }

    fn take_reply(&mut self, env: &mut Env, store: &Store, reply: Reply) {
        let (commit_id, commit) = self.in_flight.take().expect("each commit has one reply");
        match reply {
            Reply::Answered if store.has_taken(commit_id) => {
                self.confirmed = commit_id;
                self.cluster.committed(Rc::unwrap_or_clone(commit));
                self.send_orders(env, |_| true);
                self.step(env, Input::Tick);
            }
            Reply::Answered => self.is_fenced = true,
            Reply::Failed => {
                env.log(format_args!("a commit of term {} fails", self.term));
                self.retry_at = env.now + RETRY_AFTER;
            }
        }
    }

    /// Sends the chosen machines their orders, if those have changed.
    fn send_orders(&mut self, env: &mut Env, is_chosen: impl Fn(usize) -> bool) {
        for (&machine, session) in self.sessions.iter_mut().filter(|(it, _)| is_chosen(**it)) {
            let orders = self.cluster.orders(&session.node);
            let routes =
                orders.runs.iter().filter_map(|run| Some((*run, self.cluster.route(*run)?)));
            let node_orders = NodeOrders { term: self.term, routes: routes.collect(), orders };
            if session.node_orders.as_deref() == Some(&node_orders) {
                continue;
            }
            env.checker.on_orders(self.confirmed, &session.node, &node_orders.orders);
            let node_orders = session.node_orders.insert(Rc::new(node_orders)).clone();
            let envelope = Envelope {
                from: self.machine,
                session: session.id,
                number: env.next_number(),
                is_duplicate: false,
            };
            if let Some(delay) = env.duplicate() {
                let duplicate = Envelope { is_duplicate: true, ..envelope };
                let message =
                    OrdersMessage { envelope: duplicate, node_orders: node_orders.clone() };
                env.after(delay, Event::OrdersMessage { machine, message });
            }
            let delay = env.latency();
            env.after(
                delay,
                Event::OrdersMessage { machine, message: OrdersMessage { envelope, node_orders } },
            );
        }
    }
}
