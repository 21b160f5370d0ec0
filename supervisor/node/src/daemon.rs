//! The node's loop: hear, sample, make the orders true, report.

use std::io;
use std::time::{Duration, Instant};

use ringkeeper_host::process;
use ringkeeper_proto::local;
use ringkeeper_proto::node::{Launch, Orders, Report, Slot};
use ringkeeper_proto::rank::rendezvous_server::RendezvousServer;
use ringkeeper_proto::rank::{RankState, RingOrder};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{MissedTickBehavior, interval};
use tonic::transport::Server;

use crate::keeper::protocol::{Ending, Order, State};
use crate::kept::Kept;
use crate::launcher::Launcher;
use crate::owners::Owners;
use crate::ports::FreePorts;
use crate::probes::Probes;
use crate::shared_memory::SharedMemory;
use crate::token::Token;
use crate::vigil::Vigils;
use crate::{Config, rendezvous, uplink, vigil};

const SAMPLE_EVERY: Duration = Duration::from_millis(100);
/// Reports cost more than all else that an idle node does, so a calm one skips two in three.
const CALM_REPORT_AFTER: Duration = Duration::from_millis(250);
/// A longer gap between samples was our own pause, which counts against no rank.
const LONGEST_GAP: Duration = Duration::from_millis(250);
/// Slots are remembered after their end, so that a late order cannot start one twice.
const HISTORY: usize = 256;

pub(crate) enum Event {
    Orders(Orders),
    /// The stream to the controller has broken.
    Alone,
    Of(Token, News),
}

pub(crate) enum News {
    Keeper(State),
    KeeperExited,
    Attached(oneshot::Sender<watch::Receiver<RingOrder>>),
    Rank(RankState),
}

pub(crate) struct Daemon {
    launcher: Launcher,
    /// Oldest first.
    kept: Vec<Kept>,
    orders: Orders,
    ports: FreePorts,
    probes: Probes,
    vigils: Vigils,
    owners: Owners,
    events: (mpsc::Sender<Event>, mpsc::Receiver<Event>),
    reports: watch::Sender<Report>,
    last_sample: Instant,
    last_report: Instant,
    newest_pid: Option<u32>,
}

impl Daemon {
    pub async fn start(config: Config) -> io::Result<Self> {
        let Config { home, name, machine, address, program, controller, revive_controller, .. } =
            config;
        let folder = home.node_folder(&name);
        let vigils = Vigils::resume(&folder);
        let mut probes = Probes::open(&folder, name.clone(), &address, config.probe_key)?;
        probes.aim(&vigils.watch().peers);
        let identity = Report {
            name: name.clone(),
            host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            pid: std::process::id(),
            incarnation: crate::random(),
            address: address.clone(),
            machine,
            probe_port: probes.port()?.into(),
            gpus: config.gpus,
            is_spare: config.is_spare,
            ..Report::default()
        };
        let shared_memory = SharedMemory { links: folder };
        let mut daemon = Self {
            launcher: Launcher { home, node: name, address, program, shared_memory },
            kept: Vec::new(),
            orders: Orders::default(),
            ports: FreePorts::default(),
            probes,
            vigils,
            owners: Owners::default(),
            events: mpsc::channel(1024),
            reports: watch::Sender::new(identity),
            last_sample: Instant::now(),
            last_report: Instant::now(),
            newest_pid: None,
        };
        daemon.adopt()?;
        daemon.ports.refresh(|_| false);
        daemon.report();

        let events = daemon.events.0.clone();
        let service = RendezvousServer::new(rendezvous::Service { events: events.clone() });
        let incoming = local::incoming(&daemon.launcher.socket())?;
        tokio::spawn(Server::builder().serve_with_incoming(service, incoming));
        tokio::spawn(uplink::maintain(
            controller,
            revive_controller,
            daemon.reports.subscribe(),
            events,
        ));
        Ok(daemon)
    }

    fn adopt(&mut self) -> io::Result<()> {
        for (token, link) in self.launcher.find_keepers()? {
            if let Some(link) = link {
                tracing::info!(%token, "adopted a keeper");
                self.kept.push(Kept::new(token, link, self.events.0.clone()));
            } else {
                // Unreported, it counts as lost with the node. Only its strays are left to end.
                Kept::without_keeper(token, None).lose_keeper();
                self.launcher.clear(token);
            }
        }
        Ok(())
    }

    pub async fn run(mut self) {
        let mut samples = interval(SAMPLE_EVERY);
        samples.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !self.orders.retire
            || self.kept.iter().any(|kept| kept.has_keeper() || !kept.is_gone())
        {
            let event = tokio::select! {
                event = self.events.1.recv() => event,
                _ = samples.tick() => None,
            };
            // Before the event, whose ages are as of now.
            let is_tick = event.is_none();
            self.sample(is_tick);
            if let Some(event) = event {
                self.hear(event);
            }
            self.launch_what_is_missing().await;
            if !is_tick || !self.is_calm() || self.last_report.elapsed() >= CALM_REPORT_AFTER {
                self.report();
            }
        }
        self.launcher.shared_memory.keep_only(|_| false);
    }

    fn sample(&mut self, is_tick: bool) {
        let last = std::mem::replace(&mut self.last_sample, Instant::now());
        let gap = self.last_sample - last;
        let elapsed = gap.min(LONGEST_GAP);
        let newest_pid = if is_tick { process::newest_pid() } else { self.newest_pid };
        let may_have_grown = std::mem::replace(&mut self.newest_pid, newest_pid) != newest_pid;
        self.kept.iter_mut().for_each(|kept| kept.sample(elapsed, may_have_grown));
        self.probes.listen(elapsed, gap > 2 * LONGEST_GAP);
        self.vigils.keep(elapsed, &mut self.kept, &self.probes);
        if is_tick {
            self.probes.hail(|| vigil::intact_runs(&self.kept));
        }
    }

    fn hear(&mut self, event: Event) {
        let (token, news) = match event {
            Event::Orders(orders) if orders.term < self.orders.term => return,
            Event::Orders(orders) => return self.obey(orders),
            Event::Alone => return self.vigils.begin(),
            Event::Of(token, news) => (token, news),
        };
        let Some(kept) = self.kept.iter_mut().find(|kept| kept.token == token) else { return };
        match news {
            News::Keeper(state) => kept.hear(state),
            News::KeeperExited => {
                kept.lose_keeper();
                self.launcher.clear(token);
            }
            News::Attached(reply) => drop(reply.send(kept.ring.subscribe())),
            News::Rank(state) => kept.sdk = Some(state),
        }
    }

    fn obey(&mut self, orders: Orders) {
        for kept in &mut self.kept {
            let launch = orders.launches.iter().find(|launch| launch.slot == Some(kept.token.slot));
            kept.is_wanted = launch.is_some();
            match launch {
                Some(launch) => apply(kept, launch),
                None => kept.order(Order::Dismiss),
            }
        }
        let surplus =
            self.kept.iter().filter(|kept| kept.is_history()).count().saturating_sub(HISTORY);
        self.kept.extract_if(.., |kept| kept.is_history()).take(surplus).for_each(drop);
        self.ports
            .refresh(|port| orders.launches.iter().any(|launch| launch.ports.contains(&port)));
        self.launcher.shared_memory.keep_only(|run| orders.runs.contains(&run));
        self.vigils.relieve(orders.watch.clone().unwrap_or_default());
        self.probes.aim(&self.vigils.watch().peers);
        self.owners.watch(&orders.owners);
        if orders.runs != self.orders.runs {
            self.launcher.home.prune_run_logs(&orders.runs);
        }
        self.orders = orders;
    }

    async fn launch_what_is_missing(&mut self) {
        for launch in self.orders.launches.iter().filter(|launch| launch.stop_within_ms.is_none()) {
            let Some(slot) = launch.slot.filter(|slot| self.may_launch(*slot)) else { continue };
            let token = Token::new(slot);
            tracing::info!(%token, "launching");
            let kept = match self.launcher.launch(token, launch).await {
                Ok(link) => Kept::new(token, link, self.events.0.clone()),
                Err(error) => {
                    let reason = format!("no keeper could be started: {error}");
                    Kept::without_keeper(token, Some(Ending::NotStarted(reason)))
                }
            };
            apply(&kept, launch);
            self.kept.push(kept);
        }
    }

    /// Never twice, never an older launch after a newer, and not until those before it are gone.
    fn may_launch(&self, slot: Slot) -> bool {
        self.kept.iter().all(|kept| {
            let other = kept.token.slot;
            let is_superseded =
                Slot { launch: slot.launch, ..other } == slot && other.launch >= slot.launch;
            let is_in_the_way = other.part == slot.part && !kept.is_wanted && !kept.is_gone();
            let is_given_up = other.run == slot.run && kept.is_wanted && kept.is_abandoned();
            !is_superseded && !is_in_the_way && !is_given_up
        })
    }

    /// Nothing is being timed that a verdict could be waiting for.
    fn is_calm(&self) -> bool {
        self.vigils.watch().peers.is_empty()
            && self.kept.iter().all(|kept| kept.is_history() || kept.is_calm())
    }

    fn report(&mut self) {
        self.last_report = Instant::now();
        self.reports.send_modify(|report| {
            report.peers = self.probes.report();
            report.owners = self.owners.report();
            report.unkillable = self.kept.iter().find_map(Kept::unkillable);
            report.free_ports.clone_from(&self.ports.0);
            report.processes =
                self.kept.iter().filter(|kept| !kept.is_history()).map(Kept::report).collect();
        });
    }
}

fn apply(kept: &Kept, launch: &Launch) {
    if let Some(grace) = launch.stop_within_ms {
        kept.order(Order::Stop(Duration::from_millis(grace)));
    }
    if let Some(ring) = &launch.ring
        && (*kept.ring.borrow() != *ring && ring.epoch >= kept.ring.borrow().epoch)
    {
        kept.ring.send_replace(ring.clone());
    }
}
