//! A model of the node's loop, around the real launch rules and the real offline watchdog.

use std::collections::BTreeMap;
use std::time::Duration;

use ringkeeper_core::signal::{Peer, Report};
use ringkeeper_core::{MAX_CLOCK_STEP, NodeName, PeerHealth, RunId};
use ringkeeper_node::launch_rules::WantedSlots;

use super::machine::machine_of;
use super::network::Envelope;
use super::{Leader, Machine, OrdersMessage, Process, ReportMessage};
use crate::env::{Env, Event, LeaderEvent};
use crate::{Plane, Sabotage, ms};

const KEEP_ALIVE: Duration = ms(4000);
const OFFERED_PORTS: usize = 12;

pub(crate) struct Daemon {
    incarnation: u64,
    session: Option<Session>,
    wanted: WantedSlots,
    has_orders: bool,
    offline_for: Option<Duration>,
    last_sample: Duration,
    free_ports: Vec<u16>,
    /// The peers that it probes, by machine.
    peers: BTreeMap<usize, ProbedPeer>,
}

struct Session {
    id: u64,
    term: u64,
    leader: usize,
    last_contact: Duration,
    last_heard: u64,
}

#[derive(Default)]
struct ProbedPeer {
    name: NodeName,
    probes: Peer,
    /// The runs of the peer's last probe, and of one that has yet to be read.
    runs: Runs,
    unread: Option<Runs>,
    lost_in_a_row: u32,
}

/// A set of runs as a bit mask, since a world has few.
#[derive(Clone, Copy, Default)]
struct Runs(u128);

impl Runs {
    fn with(self, run: RunId) -> Self {
        Self(self.0 | 1 << run.0)
    }

    fn has(self, run: RunId) -> bool {
        self.0 & 1 << run.0 != 0
    }
}

impl Daemon {
    pub(super) fn start(env: &mut Env, machine: &Machine) -> Self {
        let mut daemon = Self {
            incarnation: if env.is_sabotaged(Sabotage::ConstantIncarnation) {
                1
            } else {
                env.rng.next_u64()
            },
            session: None,
            wanted: WantedSlots::default(),
            has_orders: false,
            offline_for: Some(Duration::ZERO),
            last_sample: env.now,
            free_ports: Vec::new(),
            peers: BTreeMap::new(),
        };
        daemon.follow_orders(env, machine);
        daemon
    }

    pub(super) fn expects(&self, envelope: Envelope) -> bool {
        self.session.as_ref().is_some_and(|session| {
            session.id == envelope.session
                && (envelope.is_duplicate || envelope.number > session.last_heard)
        })
    }

    /// Opens or loses the stream to the leader. The stream goes through the machine's own
    /// controller, which hangs up when it learns of a new term. A leader's death shows at once, but
    /// a cut or a loss of power shows only to a keep-alive.
    pub(super) fn update_session(
        &mut self,
        env: &mut Env,
        id: usize,
        machines: &[Machine],
        leaders: &[Leader],
    ) {
        let connects =
            |host: usize| env.connects(Plane::Control, id, host) && machines[host].is_on(env.now);
        let (relay, has_relay) = (&machines[id], machines[id].runs_controller(env.now));
        let Some(session) = &mut self.session else {
            let leader = leaders.iter().find(|leader| leader.term == relay.known_term);
            let leader = leader.filter(|leader| has_relay && connects(leader.machine));
            self.session = leader.map(|leader| Session {
                id: env.next_number(),
                term: leader.term,
                leader: leader.machine,
                last_contact: env.now,
                last_heard: 0,
            });
            return;
        };
        let is_over = if connects(session.leader) {
            session.last_contact = env.now;
            !leaders.iter().any(|leader| leader.term == session.term)
        } else {
            env.now - session.last_contact >= KEEP_ALIVE
        };
        if is_over || session.term != relay.known_term {
            env.log(format_args!("n{id} loses its controller"));
            self.session = None;
            self.offline_for.get_or_insert_default();
        }
    }

    pub(super) fn sample(&mut self, env: &mut Env, machine: &mut Machine) {
        let gap = env.now - std::mem::replace(&mut self.last_sample, env.now);
        let elapsed = gap.min(MAX_CLOCK_STEP);
        machine.processes.iter_mut().for_each(|process| process.sample(env.now, elapsed));
        for ProbedPeer { probes, runs, unread, .. } in self.peers.values_mut() {
            probes.silence += elapsed;
            probes.hailed_for =
                if gap > 2 * MAX_CLOCK_STEP { Duration::ZERO } else { probes.hailed_for + elapsed };
            if let Some(theirs) = unread.take() {
                (probes.silence, probes.was_heard, *runs) = (Duration::ZERO, true, theirs);
            }
        }
        if let Some(offline_for) = &mut self.offline_for {
            *offline_for += elapsed;
        }
        self.check_watchdogs(env, machine);
    }

    fn check_watchdogs(&self, env: &mut Env, machine: &mut Machine) {
        let Some(offline_for) = self.offline_for else { return };
        for watchdog in &machine.node_orders.orders.vigils {
            let is_ours = |process: &&Process| {
                process.slot.run == watchdog.run && process.slot_state.is_intact_rank()
            };
            let ranks: Vec<_> =
                machine.processes.iter().filter(is_ours).map(Process::health).collect();
            let health = |peer: &NodeName| match self.peers.get(&machine_of(peer)) {
                Some(ProbedPeer { probes, runs, .. }) => PeerHealth {
                    silence: probes.silence,
                    has_ranks: !probes.was_heard || runs.has(watchdog.run),
                },
                None => PeerHealth { silence: Duration::ZERO, has_ranks: true },
            };
            let Some(verdict) = watchdog.judge(offline_for, &ranks, health) else { continue };
            env.log(format_args!(
                "{} abandons run {}: {}",
                machine.name, watchdog.run, verdict.reason
            ));
            env.checker.count("node ended its ranks alone");
            for process in machine.processes.iter_mut().filter(|it| it.slot.run == watchdog.run) {
                let order = process.slot_state.abandon(&verdict);
                process.carry_out(env.now, order);
            }
        }
    }

    pub(super) fn send_probes(&mut self, env: &mut Env, id: usize, machines: &mut [Machine]) {
        let intact =
            machines[id].processes.iter().filter(|process| process.slot_state.is_intact_rank());
        let runs = intact.fold(Runs::default(), |runs, process| runs.with(process.slot.run));
        for (&peer, probed) in &mut self.peers {
            // Longer bursts of loss are cuts, which the scenarios inject themselves.
            let is_lost = probed.lost_in_a_row < 2 && env.rng.percent(env.conditions.probes_lost);
            probed.lost_in_a_row = if is_lost { probed.lost_in_a_row + 1 } else { 0 };
            let listener = machines[peer].daemon.as_mut().and_then(|it| it.peers.get_mut(&id));
            if let Some(listener) =
                listener.filter(|_| !is_lost && env.carries(Plane::Ring, id, peer))
            {
                listener.unread = Some(runs);
            }
        }
    }

    pub(super) fn obey(&mut self, env: &mut Env, machine: &mut Machine, message: OrdersMessage) {
        let OrdersMessage { envelope, node_orders } = message;
        let session = self.session.as_mut().expect("it was expected");
        if std::mem::replace(&mut session.last_heard, envelope.number) > envelope.number {
            // Only a new stream brings the newer orders back.
            env.log(format_args!("{} gets old orders again", machine.name));
            self.session = None;
        }
        let slots = node_orders.orders.launches.iter().map(|it| (it.slot, it.stop_within));
        if !self.wanted.accept(node_orders.term, slots) {
            return;
        }
        for process in &mut machine.processes {
            let order = self.wanted.obey(&mut process.slot_state);
            process.carry_out(env.now, order);
            process.follow(&node_orders);
        }
        (self.has_orders, self.offline_for, machine.node_orders) = (true, None, node_orders);
        self.follow_orders(env, machine);
    }

    fn follow_orders(&mut self, env: &mut Env, machine: &Machine) {
        let orders = &machine.node_orders.orders;
        let mut known = std::mem::take(&mut self.peers);
        for name in orders.peers.iter().map(|peer| &peer.name) {
            let new = || ProbedPeer { name: name.clone(), ..ProbedPeer::default() };
            self.peers
                .insert(machine_of(name), known.remove(&machine_of(name)).unwrap_or_else(new));
        }

        let is_free = |port: &u16| {
            !orders.launches.iter().any(|launch| launch.ports.contains(port))
                && !machine.processes.iter().any(|it| it.is_alive() && it.ports.contains(port))
        };
        self.free_ports.retain(is_free);
        // The range is so small that ports are soon offered again, unless each rank needs its own.
        let has_roles = env.jobs.iter().any(|job| !job.spec.roles.is_empty());
        let last = if has_roles { 29_999 } else { 20_039 };
        while self.free_ports.len() < OFFERED_PORTS {
            let port = env.rng.in_range(20_000..=last) as u16;
            if is_free(&port) && !self.free_ports.contains(&port) {
                self.free_ports.push(port);
            }
        }
    }

    pub(super) fn act(&self, env: &mut Env, machine: &mut Machine) {
        let node_orders = machine.node_orders.clone();
        let is_hasty = env.is_sabotaged(Sabotage::HastyLaunch);
        for launch in &node_orders.orders.launches {
            let known = machine.processes.iter().map(|process| &process.slot_state);
            let known = known
                .filter(|it| !is_hasty || it.is_wanted || it.is_gone || it.slot == launch.slot);
            if self.wanted.may_launch(launch.slot, known) {
                let mut process = Process::start(env, launch);
                process.follow(&node_orders);
                env.log(format_args!("{} starts {process}", machine.name));
                env.checker.on_start(machine, self.incarnation, &process);
                machine.processes.push(process);
            }
        }

        let Some(Session { id, term, leader, .. }) = self.session else { return };
        let has_way =
            machine.runs_controller(env.now) && env.carries(Plane::Control, machine.id, leader);
        if !has_way || env.rng.percent(env.conditions.lost) {
            return;
        }
        let envelope = Envelope {
            from: machine.id,
            session: id,
            number: env.next_number(),
            is_duplicate: false,
        };
        let gateways = machine.processes.iter().filter_map(Process::gateway_signal).collect();
        let message =
            Box::new(ReportMessage { envelope, report: self.report(env, machine), gateways });
        if let Some(delay) = env.duplicate() {
            let mut duplicate = message.clone();
            duplicate.envelope.is_duplicate = true;
            env.after(delay, Event::Leader { term, news: LeaderEvent::ReportMessage(duplicate) });
        }
        let delay = env.latency();
        env.after(delay, Event::Leader { term, news: LeaderEvent::ReportMessage(message) });
    }

    fn report(&self, env: &Env, machine: &Machine) -> Report {
        let processes = machine.processes.iter().filter(|process| !process.is_history());
        let peers = self.peers.values().filter(|_| !env.is_sabotaged(Sabotage::NoWitnesses));
        let owners = machine.node_orders.orders.owners.iter().filter(|_| self.has_orders);
        Report {
            name: machine.name.clone(),
            machine: machine.name.0.clone(),
            host: machine.name.0.clone(),
            incarnation: self.incarnation,
            free_ports: self.free_ports.clone(),
            gpus: ["0", "1", "2", "3"][..machine.config.gpus]
                .iter()
                .map(|&gpu| gpu.into())
                .collect(),
            is_spare: machine.config.is_spare,
            processes: processes.map(|process| (process.slot, process.report())).collect(),
            peers: peers.map(|peer| (peer.name.clone(), peer.probes)).collect(),
            owners: owners
                .map(|(run, owner)| (*run, owner.start_ticks == machine.terminal))
                .collect(),
            unkillable: machine.processes.iter().find_map(Process::unkillable),
            ..Report::default()
        }
    }
}
