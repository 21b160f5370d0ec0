//! One process under a keeper, as its node knows it.

use std::time::Duration;

use ringkeeper_host::process;
use ringkeeper_proto::env;
use ringkeeper_proto::node::exit::How;
use ringkeeper_proto::node::{self as pb, Process};
use ringkeeper_proto::rank::{RankState, RingOrder};
use rustix::process::Signal;
use tokio::sync::{mpsc, watch};

use crate::daemon::{Event, News};
use crate::keeper::protocol::{Ending, Exit, Link, Order, State};
use crate::millis;
use crate::token::Token;
use crate::vitals::Vitals;

/// How long a death stays in reports once nobody wants the process, for blame to weigh it.
const LINGER: Duration = Duration::from_secs(1);

/// SIGKILL takes longer only on a process that a driver or a dead mount holds in the kernel.
const UNKILLABLE_AFTER: Duration = Duration::from_secs(30);

pub(crate) struct Kept {
    pub token: Token,
    /// The last orders listed it.
    pub is_wanted: bool,
    /// What it last said, even if it has since hung up.
    pub sdk: Option<RankState>,
    abandoned: Option<pb::Abandonment>,
    pub ring: watch::Sender<RingOrder>,
    state: State,
    vitals: Option<Vitals>,
    /// How long it has outlived the order to kill it.
    overdue: Duration,
    /// Until its keeper has exited.
    orders: Option<watch::Sender<Option<Order>>>,
}

impl Kept {
    /// Takes over a keeper, whose news then arrives as events.
    pub fn new(token: Token, mut link: Link, events: mpsc::Sender<Event>) -> Self {
        let (orders, mut pending) = watch::channel(None::<Order>);
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    state = link.receive() => {
                        let is_over = state.is_none();
                        let news = state.map_or(News::KeeperExited, News::Keeper);
                        if events.send(Event::Of(token, news)).await.is_err() || is_over {
                            return;
                        }
                    }
                    Ok(()) = pending.changed() => {
                        let order = *pending.borrow();
                        let _ = link.send(&order).await;
                    }
                }
            }
        });
        Self { orders: Some(orders), ..Self::without_keeper(token, None) }
    }

    pub fn without_keeper(token: Token, ending: Option<Ending>) -> Self {
        let state =
            State { is_gone: ending.is_some(), exit: ending.map(Exit::now), ..State::default() };
        let ring = watch::Sender::default();
        Self {
            token,
            is_wanted: true,
            sdk: None,
            abandoned: None,
            overdue: Duration::ZERO,
            ring,
            state,
            vitals: None,
            orders: None,
        }
    }

    pub fn is_gone(&self) -> bool {
        self.state.is_gone
    }

    pub fn has_keeper(&self) -> bool {
        self.orders.is_some()
    }

    pub fn is_history(&self) -> bool {
        let is_old = self.state.exit.as_ref().is_some_and(|exit| exit.age >= LINGER);
        !self.is_wanted && !self.has_keeper() && self.is_gone() && is_old
    }

    pub fn is_calm(&self) -> bool {
        let has_settled = self.state.exit.is_none() && self.state.age >= LINGER;
        has_settled && self.vitals.as_ref().is_some_and(Vitals::is_calm)
    }

    pub fn unkillable(&self) -> Option<u32> {
        self.state.pid.filter(|_| !self.is_gone() && self.overdue >= UNKILLABLE_AFTER)
    }

    pub fn order(&self, order: Order) {
        let is_new = |pending: &mut Option<Order>| {
            *pending != Some(Order::Dismiss) && pending.replace(order) != Some(order)
        };
        if self.orders.as_ref().is_some_and(|orders| orders.send_if_modified(is_new)) {
            process::signal(self.state.keeper, Signal::CONT);
        }
    }

    /// Ends it on the node's own authority.
    pub fn abandon(&mut self, account: pb::Abandonment) {
        self.abandoned = Some(account);
        self.order(Order::Dismiss);
    }

    pub fn is_abandoned(&self) -> bool {
        self.abandoned.is_some()
    }

    pub fn hear(&mut self, state: State) {
        self.vitals.get_or_insert_with(|| Vitals::new(state.keeper, state.page.as_deref()));
        self.state = state;
    }

    pub fn lose_keeper(&mut self) {
        self.orders = None;
        self.state.exit.get_or_insert(Exit::now(Ending::KeeperLost));
        self.sweep();
    }

    /// Does the work of a keeper that was killed: the rank died with it, but not its descendants.
    fn sweep(&mut self) {
        if !self.is_gone() {
            let mut strays = process::marked_with(env::SLOT, &self.token.to_string());
            strays.extend(self.vitals.iter().flat_map(Vitals::members));
            strays.retain(|pid| process::Stat::of(*pid).is_some_and(|stat| stat.state != 'Z'));
            strays.iter().for_each(|pid| process::signal(*pid, Signal::KILL));
            self.state.is_gone = strays.is_empty();
        }
    }

    pub fn sample(&mut self, elapsed: Duration, may_have_grown: bool) {
        self.state.age += elapsed;
        if let Some(exit) = &mut self.state.exit {
            exit.age += elapsed;
        }
        if self.orders.as_ref().is_none_or(|orders| *orders.borrow() == Some(Order::Dismiss)) {
            self.overdue += elapsed;
        }
        if !self.has_keeper() {
            self.sweep();
        }
        if self.is_history() {
            self.vitals = None;
        }
        if let Some(vitals) = &mut self.vitals {
            if may_have_grown && self.orders.is_some() {
                vitals.find_members();
            }
            vitals.sample(elapsed);
        }
    }

    pub fn report(&self) -> Process {
        let exit = self.state.exit.clone().map(|exit| pb::Exit {
            how: Some(match exit.how {
                Ending::Code(code) => How::Code(code),
                Ending::Signal(signal) => How::Signal(signal),
                Ending::NotStarted(reason) => How::NotStarted(reason),
                Ending::KeeperLost => How::KeeperLost(true),
            }),
            ordered: exit.ordered,
            age_ms: millis(exit.age),
            last_lines: exit.last_lines,
        });
        Process {
            slot: Some(self.token.slot),
            pid: self.state.pid,
            age_ms: millis(self.state.age),
            exit,
            sdk: self.sdk.clone(),
            abandoned: self.abandoned.clone(),
            ..self.vitals.as_ref().map(Vitals::report).unwrap_or_default()
        }
    }
}
