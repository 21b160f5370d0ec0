//! The true state of a rank, gateway or `prepare` under its keeper.

use std::fmt;
use std::rc::Rc;
use std::time::Duration;

use ringkeeper_core::signal::{Ending, Gateway};
use ringkeeper_core::spec::Topology;
use ringkeeper_core::{Epoch, Launch, NodeName, Part, Route, RunId, Slot};
use ringkeeper_node::launch_rules::{Order, SlotState};

use super::network::NodeOrders;
use super::sampler::Sampler;
use crate::env::Env;
use crate::{Program, ms};

pub(crate) struct Process {
    pub slot: Slot,
    pub pid: u32,
    pub program: Program,
    /// Whether it is a weight daemon, which joins no ring and only listens on its port.
    pub is_persistent: bool,
    pub gpus: Vec<String>,
    /// The ports that it listens on.
    pub ports: Vec<u16>,
    pub started: Duration,
    pub frozen_until: Duration,
    pub hung_until: Duration,
    pub exit: Option<TrueExit>,
    pub is_dismissed: bool,
    pub(super) last_output: Option<&'static str>,
    scheduled_exit: Option<TrueExit>,
    pub(super) sampler: Sampler,
    pub(super) slot_state: SlotState,

    /// The epoch of the ring that it is in or is joining. The fields below say how far it has come.
    pub epoch: Epoch,
    pub stage: Stage,
    pub entered: u64,
    pub finished: u64,
    pub(super) world_size: usize,
    pub(super) needs_mesh: bool,
    /// The newest epoch that its node has told it of, and whether the roster came with that.
    pub(super) told: (Epoch, bool),

    /// What it tells the controller, if it is a gateway.
    pub gateway: Gateway,
    pub(super) route: Route,
}

#[derive(Clone)]
pub(crate) struct TrueExit {
    pub at: Duration,
    pub how: Ending,
    pub ordered: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Stage {
    Loading,
    /// The rank knows of its new epoch, but has not left the previous ring.
    Aborting,
    Offering,
    Connecting,
    /// The rank is in a ring with ranks on these machines.
    InRing(Rc<[usize]>),
    Broken,
    /// The rank is persistent, and has loaded.
    Listening,
}

impl Process {
    pub(super) fn start(env: &mut Env, launch: &Launch) -> Self {
        let (pid, job) = (env.next_number() as u32, env.job(&launch.job));
        let variable = |name| launch.env.get(name).map(String::as_str);
        let is_head = matches!(launch.slot.part, Part::Rank(rank) if rank.0 == 0);
        let gpus = variable("CUDA_VISIBLE_DEVICES").into_iter().flat_map(|it| it.split(','));
        let (Program { loads_in, ignores_sigterm, .. }, roles) =
            (job.program, job.spec.roles.len());
        let daemon = Program { loads_in, ignores_sigterm, is_idle: true, ..Program::default() };
        let ranks = variable("WORLD_SIZE").map_or(0, |size| size.parse().expect("a number"));
        // The job's first two ports are the head's and the engine's.
        let head_ports = launch.ports.iter().copied().take(if is_head { 2 } else { 0 });
        let mut process = Self {
            slot: launch.slot,
            pid,
            program: if launch.is_persistent { daemon } else { job.program },
            is_persistent: launch.is_persistent,
            gpus: gpus.map(Into::into).collect(),
            ports: head_ports.chain(launch.awaited_port).collect(),
            started: env.now,
            frozen_until: Duration::ZERO,
            hung_until: Duration::ZERO,
            exit: None,
            is_dismissed: false,
            last_output: None,
            scheduled_exit: None,
            sampler: Sampler::default(),
            slot_state: SlotState::new(launch.slot),
            // A rank's environment names the epoch that it was launched in.
            epoch: Epoch(launch.slot.launch),
            stage: Stage::Loading,
            entered: 0,
            finished: 0,
            world_size: ranks / roles.max(1),
            needs_mesh: job.spec.topology == Topology::Mesh,
            told: Default::default(),
            gateway: Gateway::default(),
            route: Route::default(),
        };
        if launch.slot.part == Part::Prepare {
            process.schedule_exit(env.now + env.rng.up_to(ms(600)), Ending::SUCCESS, false);
        }
        process
    }

    pub fn is_alive(&self) -> bool {
        self.exit.is_none()
    }

    pub fn is_rank(&self) -> bool {
        matches!(self.slot.part, Part::Rank(_))
    }

    pub fn is_running(&self, now: Duration) -> bool {
        self.is_alive() && now >= self.frozen_until && !self.is_dismissed
    }

    pub fn has_busy_peers(&self) -> bool {
        self.world_size > 1 && !self.program.is_idle
    }

    /// Schedules the process's death, unless it is already to die sooner.
    pub fn schedule_exit(&mut self, at: Duration, how: Ending, ordered: bool) {
        if self.scheduled_exit.as_ref().is_none_or(|exit| at < exit.at) {
            self.scheduled_exit = Some(TrueExit { at, how, ordered });
        }
    }

    pub(super) fn is_due_to_die(&self, now: Duration) -> bool {
        self.is_alive() && self.scheduled_exit.as_ref().is_some_and(|exit| exit.at <= now)
    }

    pub(super) fn exit_if_due(&mut self, env: &mut Env, node: &NodeName) {
        if self.is_due_to_die(env.now) {
            self.exit.clone_from(&self.scheduled_exit);
            self.slot_state.is_gone = true;
            env.log(format_args!("on {node}, {self}"));
            env.checker.on_death(node, self);
        }
    }

    /// Does what a keeper does with an order of its node.
    pub(super) fn carry_out(&mut self, now: Duration, order: Option<Order>) {
        match order {
            Some(Order::Stop(grace)) => self.stop(now, grace),
            Some(Order::Dismiss) => self.dismiss(now),
            None => {}
        }
    }

    /// Passes a new ring on to a rank, and a new route to a gateway.
    pub(super) fn follow(&mut self, node_orders: &NodeOrders) {
        let launch = node_orders.orders.launches.iter().find(|launch| launch.slot == self.slot);
        let Some(launch) = launch else { return };
        if let Some(ring) = &launch.ring {
            self.told = self.told.max((ring.epoch, !ring.roster.is_empty()));
        }
        if let Some((_, route)) = node_orders.routes.iter().find(|(run, _)| *run == self.slot.run) {
            self.route.clone_from(route);
        }
    }

    pub(super) fn gateway_signal(&self) -> Option<(RunId, Gateway)> {
        (self.is_alive() && self.gateway.url.is_some())
            .then(|| (self.slot.run, self.gateway.clone()))
    }

    fn stop(&mut self, now: Duration, grace: Duration) {
        self.frozen_until = Duration::ZERO;
        let (wait, signal) = if self.program.ignores_sigterm { (grace, 9) } else { (ms(1), 15) };
        self.schedule_exit(now + wait, Ending::Signal(signal), true);
    }

    fn dismiss(&mut self, now: Duration) {
        self.is_dismissed = true;
        self.schedule_exit(now + ms(1), Ending::Signal(9), true);
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Slot { run, part, launch } = self.slot;
        match part {
            Part::Rank(rank) => write!(f, "rank {rank}")?,
            other => write!(f, "{other:?}")?,
        }
        write!(f, " of run {run} (launch {launch}, pid {})", self.pid)?;
        match &self.exit {
            Some(TrueExit { how, ordered: true, .. }) => write!(f, " {how}, as ordered"),
            Some(TrueExit { how, .. }) => write!(f, " {how}"),
            None => Ok(()),
        }
    }
}
