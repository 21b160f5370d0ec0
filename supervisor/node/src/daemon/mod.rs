//! The node's loop: take an event, sample the processes, make the orders true, report.
//!
//! The loop's thread also sends the heartbeats and the probes, so the loop never waits for a disk.
//! It reads only `/proc` and shared memory, and hands all other file work to other threads.

mod cleanup;
mod launching;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use ringkeeper_core::MAX_CLOCK_STEP;
use ringkeeper_host::{Ticker, process};
use ringkeeper_proto::node::{Ability, Launch, Orders, Report};
use ringkeeper_proto::rank::rendezvous_server::RendezvousServer;
use ringkeeper_proto::{local, millis};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tonic::transport::Server;

use self::cleanup::WantedFiles;
use crate::background_read::Background;
use crate::exit_watch::ExitWatcher;
use crate::file_thread::FileThread;
use crate::gpu_usage::GpuUsage;
use crate::keeper::protocol::Connection;
use crate::last_seen::LastSeen;
use crate::launch_id::{LaunchId, core_slot};
use crate::launch_rules::WantedSlots;
use crate::launcher::{
    ConnectedKeeper, KEEPER_SUFFIX, Launcher, NODE_SOCKET, earlier_launches, nccl_plugin,
};
use crate::managed_process::{ManagedProcess, ProcessEvent};
use crate::offline_watchdog::Watchdogs;
use crate::peer_probes::Probes;
use crate::ports::FreePorts;
use crate::submitter_watch::ForegroundCommands;
use crate::warm_spares::{Spare, WarmSpare, WarmSpares};
use crate::{Config, memory_floor, offline_watchdog, rank_service, run_shm_folders, tasks, uplink};

const ABILITIES: [Ability; 8] = [
    Ability::ParkedEngines,
    Ability::HttpReadiness,
    Ability::Tasks,
    Ability::TypedLaunch,
    Ability::ContainerOptions,
    Ability::ServeOrigins,
    Ability::NumberedProbes,
    Ability::RasOnRequest,
];
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// Reports are most of what an idle node costs, so a quiet node skips two in three.
const QUIET_REPORT_INTERVAL: Duration = Duration::from_millis(250);
/// How many ended processes are remembered, so that a late order cannot start one again.
const MAX_FINISHED_SLOTS: usize = 256;

/// Something that wakes the loop between two ticks.
pub(crate) enum Event {
    Orders(Orders),
    /// The stream to the controller has broken.
    Disconnected,
    /// Some process under a keeper has ended. The next sample finds out which.
    ProcessEnded,
    Process(LaunchId, ProcessEvent),
    /// A rank's warm spare has been started, or could not be.
    WarmSpare(LaunchId, Result<Box<WarmSpare>, String>),
}

pub(crate) struct Daemon {
    /// The node's folder in the home.
    folder: PathBuf,
    files: FileThread,
    wanted_files: watch::Sender<WantedFiles>,
    /// The tasks that remove files and containers. The daemon waits for them before it exits.
    cleanups: JoinSet<()>,
    /// The file that forbids drills, and the latest check of whether it exists.
    drill_ban: (PathBuf, Background<bool>),
    /// The processes that the node has started or adopted, oldest first.
    managed: Vec<ManagedProcess>,
    orders: Orders,
    wanted: WantedSlots,
    ports: FreePorts,
    probes: Probes,
    watchdogs: Watchdogs,
    last_seen: LastSeen,
    owners: ForegroundCommands,
    gpus: GpuUsage,
    warm_spares: WarmSpares,
    /// Why a launch is waiting, by run.
    holdups: BTreeMap<u64, String>,
    events: (mpsc::Sender<Event>, mpsc::Receiver<Event>),
    reports: watch::Sender<Report>,
    samples: Ticker,
    exits: ExitWatcher,
    last_sample: Instant,
    last_report: Instant,
    newest_pid: Option<u32>,
    is_on_call: bool,
}

impl Daemon {
    pub async fn start(config: Config) -> io::Result<Self> {
        let launcher = Launcher::new(&config);
        let Config { home, name, machine, address, program, controller, revive_controller, .. } =
            config;
        let (folder, drill_ban) = (home.node_folder(&name), home.drill_ban());
        let watchdogs = Watchdogs::load(&folder);
        let mut probes = Probes::open(&folder, name.clone(), &address, config.probe_key)?;
        probes.set_peers(&watchdogs.watch.peers);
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
            forbids_drills: drill_ban.exists(),
            version: env!("CARGO_PKG_VERSION").into(),
            abilities: ABILITIES.map(i32::from).into(),
            ..Report::default()
        };
        let launcher = Launcher { plugin: nccl_plugin::find(&program, &folder), ..launcher };
        let mut daemon = Self {
            last_seen: LastSeen::load(&folder),
            folder,
            files: FileThread::start(launcher)?,
            wanted_files: watch::Sender::default(),
            cleanups: JoinSet::new(),
            drill_ban: (drill_ban, Background::default()),
            managed: Vec::new(),
            orders: Orders::default(),
            wanted: WantedSlots::default(),
            ports: FreePorts::default(),
            probes,
            watchdogs,
            owners: ForegroundCommands::default(),
            gpus: GpuUsage::start(),
            warm_spares: WarmSpares::default(),
            holdups: BTreeMap::new(),
            events: mpsc::channel(1024),
            reports: watch::Sender::new(identity),
            samples: Ticker::start(SAMPLE_INTERVAL)?,
            exits: ExitWatcher::new(),
            last_sample: Instant::now(),
            last_report: Instant::now(),
            newest_pid: None,
            is_on_call: config.is_on_call,
        };
        earlier_launches(&daemon.folder).into_iter().for_each(|id| daemon.adopt(id));
        daemon.ports.refresh(|_| false);
        daemon.report();

        let (events, reports) = (daemon.events.0.clone(), daemon.reports.subscribe());
        let service = RendezvousServer::new(rank_service::Service { events: events.clone() });
        let incoming = local::incoming(&daemon.folder.join(NODE_SOCKET))?;
        tokio::spawn(Server::builder().serve_with_incoming(service, incoming));
        tokio::spawn(tasks::subscribe(controller.clone(), name, program, daemon.folder.clone()));
        let is_on_call = daemon.is_on_call;
        tokio::spawn(uplink::maintain(controller, revive_controller, is_on_call, reports, events));
        let wanted_files = daemon.wanted_files.subscribe();
        daemon.cleanups.spawn(cleanup::follow_orders(wanted_files, daemon.files.clone()));
        Ok(daemon)
    }

    /// Takes over the keeper of an earlier daemon, or cleans up after it if it is dead.
    fn adopt(&mut self, id: LaunchId) {
        let mut process = ManagedProcess::new(id, self.files.clone());
        if let Ok(stream) = local::connect(&id.file(&self.folder, KEEPER_SUFFIX)) {
            tracing::info!(slot = %id, "adopted a keeper");
            let mut connection = Connection::new(stream);
            let (pid, warnings) = (connection.peer_pid(), Vec::new());
            let keeper = ConnectedKeeper { connection, pid, warnings };
            process.connect(async { Ok(keeper) }, self.events.0.clone());
            process.is_adopted = true;
            self.managed.push(process);
        } else {
            // The process is not reported, so the controller counts it as lost with the node.
            process.lose_keeper();
            self.clean_up_after(id);
        }
    }

    pub async fn run(mut self) {
        while !self.may_exit() {
            let event = tokio::select! {
                event = self.events.1.recv() => event,
                () = self.exits.any_ended() => Some(Event::ProcessEnded),
                () = self.samples.tick() => None,
            };
            let is_tick = event.is_none();
            // Most child processes end normally. One that has crashed ends the node's quiet anyway.
            let is_urgent = !is_tick && !matches!(event, Some(Event::ProcessEnded));
            // The sample comes first, since the ages in the event already count until now.
            self.sample(is_tick);
            if let Some(event) = event {
                self.handle_event(event);
            }
            self.launch_missing();
            self.start_warm_spares();
            if is_urgent || !self.is_quiet() || self.last_report.elapsed() >= QUIET_REPORT_INTERVAL
            {
                self.report();
            }
        }
        drop(self.wanted_files);
        self.cleanups.join_all().await;
        self.files.run(|launcher| run_shm_folders::keep_only(&launcher.folder, &[])).await;
    }

    fn may_exit(&self) -> bool {
        // A controller that retires does not wait for its last orders to arrive.
        const RETIRE_TIMEOUT: Duration = Duration::from_secs(3);
        let has_missed_retirement = self.is_on_call
            && self.orders.runs.is_empty()
            && self.watchdogs.offline_for >= Some(RETIRE_TIMEOUT);
        (self.orders.retire || has_missed_retirement)
            && self.managed.iter().all(|it| !it.has_keeper() && it.slot_state.is_gone)
    }

    fn sample(&mut self, is_tick: bool) {
        let last = std::mem::replace(&mut self.last_sample, Instant::now());
        let gap = self.last_sample - last;
        // The daemon's own pause counts against no rank and no peer.
        let elapsed = gap.min(MAX_CLOCK_STEP);
        let newest_pid = if is_tick { process::newest_pid() } else { self.newest_pid };
        let may_have_grown = std::mem::replace(&mut self.newest_pid, newest_pid) != newest_pid;
        self.managed.iter_mut().for_each(|process| process.sample(elapsed, may_have_grown));
        self.gpus.sample(elapsed, &mut self.managed);
        self.warm_spares.sample(elapsed, &mut self.managed);
        memory_floor::enforce_floors(&mut self.managed, &mut self.warm_spares);
        self.probes.receive(elapsed, gap > 2 * MAX_CLOCK_STEP);
        self.watchdogs.check(elapsed, &mut self.managed, &self.probes);
        if is_tick {
            let runs = offline_watchdog::intact_runs(&self.managed);
            self.probes.send(&runs);
            self.last_seen.update(!runs.is_empty());
        }
    }

    fn handle_event(&mut self, event: Event) {
        match event {
            Event::Orders(orders) => self.obey(orders),
            Event::Disconnected => _ = self.watchdogs.offline_for.get_or_insert_default(),
            Event::ProcessEnded => {}
            Event::Process(id, event) => {
                let has_keeper_exited = matches!(event, ProcessEvent::KeeperExited);
                if let Some(process) = self.managed.iter_mut().find(|it| it.id == id) {
                    process.handle_event(event, &self.exits, &self.folder);
                }
                if has_keeper_exited {
                    // As in `adopt`, a process that is not reported counts as lost with the node.
                    self.managed.retain(|process| !process.is_unknown());
                    self.clean_up_after(id);
                }
            }
            Event::WarmSpare(id, Err(reason)) => {
                if let Some(rank) = self.managed.iter_mut().find(|it| it.id == id) {
                    rank.warm.spare = Spare::Lost(reason);
                }
            }
            Event::WarmSpare(_, Ok(spare)) => {
                self.warm_spares.add(*spare);
                self.warm_spares.keep_only(|run| self.watchdogs.watches(run));
            }
        }
    }

    fn obey(&mut self, orders: Orders) {
        let slot =
            |it: &Launch| Some((core_slot(it.slot?), it.stop_within_ms.map(Duration::from_millis)));
        if !self.wanted.accept(orders.term, orders.launches.iter().filter_map(slot)) {
            return;
        }
        for process in &mut self.managed {
            if let Some(order) = self.wanted.obey(&mut process.slot_state) {
                process.order(order);
            }
            let launch = orders.launches.iter().find(|it| it.slot == Some(process.id.slot));
            launch.inspect(|launch| process.follow(launch));
            let query = orders.ras_queries.iter().find(|it| it.slot == Some(process.id.slot));
            process.ras.follow(query.copied());
        }
        let finished = self.managed.iter().filter(|it| it.is_history()).count();
        let surplus = finished.saturating_sub(MAX_FINISHED_SLOTS);
        self.managed.extract_if(.., |it| it.is_history()).take(surplus).for_each(drop);
        self.ports.refresh(|port| orders.launches.iter().any(|it| it.ports.contains(&port)));

        let watch = orders.watch.clone().unwrap_or_default();
        self.probes.set_peers(&watch.peers);
        self.watchdogs = Watchdogs { watch: watch.clone(), offline_for: None };
        self.warm_spares.keep_only(|run| self.watchdogs.watches(run));
        self.owners.watch(&orders.owners);
        let files = WantedFiles { watch, live_runs: Some(orders.runs.clone()) };
        self.wanted_files.send_if_modified(|old| std::mem::replace(old, files) != *old);
        self.orders = orders;
    }

    /// Whether the node is timing nothing that a verdict could be waiting for.
    fn is_quiet(&self) -> bool {
        self.watchdogs.watch.peers.is_empty()
            && self.managed.iter().all(|process| process.is_history() || process.is_quiet())
    }

    fn report(&mut self) {
        self.last_report = Instant::now();
        let (ban, ban_check) = &mut self.drill_ban;
        self.reports.send_modify(|report| {
            report.last_seen_age_ms = self.last_seen.inherited_age().map(millis);
            report.peers = self.probes.report();
            report.owners = self.owners.report();
            report.unkillable = self.managed.iter().find_map(ManagedProcess::unkillable);
            report.parked = self.warm_spares.runs();
            report.holdups.clone_from(&self.holdups);
            report.forbids_drills = ban_check.take().unwrap_or(report.forbids_drills);
            report.free_ports.clone_from(&self.ports.0);
            let current = self.managed.iter().filter(|process| !process.is_history());
            report.processes = current.map(ManagedProcess::report).collect();
        });
        if ban_check.is_idle() {
            let ban = ban.clone();
            ban_check.start(move || ban.exists());
        }
    }
}
