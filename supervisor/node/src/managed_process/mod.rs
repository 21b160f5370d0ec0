//! The node's view of one rank, hook or gateway, and of the keeper over it.

mod failure_report;
mod leftover_files;
mod nccl_presence;
mod process_tracker;
mod progress_ages;
mod ras_inquiry;
mod sampler;
mod stall_evidence;
mod start_activity;

use std::path::Path;
use std::time::{Duration, Instant};

use ringkeeper_core::StartPhase;
use ringkeeper_core::signal::KEEPER_TITLE;
use ringkeeper_host::process;
use ringkeeper_proto::node::{self as pb, Process};
use ringkeeper_proto::rank::{RankState, RingOrder};
use ringkeeper_proto::{env, millis};
use rustix::process::Signal;
use tokio::sync::{mpsc, oneshot, watch};

use self::leftover_files::LeftoverFiles;
use self::nccl_presence::NcclPresence;
use self::process_tracker::ProcessTracker;
use self::ras_inquiry::RasInquiry;
use self::sampler::Sampler;
use self::stall_evidence::STALL_THRESHOLD;
use self::start_activity::StartActivity;
use crate::daemon::Event;
use crate::exit_watch::ExitWatcher;
use crate::file_thread::FileThread;
use crate::keeper::protocol::{Ending, Exit, State};
use crate::keeper_watch::KeeperWatch;
use crate::launch_id::{LaunchId, core_slot};
use crate::launch_rules::{Order, SlotState, UNKILLABLE_AFTER};
use crate::launcher::ConnectedKeeper;
use crate::readiness::Readiness;
use crate::shm_leftovers::RECORD_SUFFIX;
use crate::warm_spares::WarmState;

/// A process younger than this is reported at every sample.
const MIN_QUIET_AGE: Duration = Duration::from_secs(1);

/// Something that has happened to one managed process.
pub(crate) enum ProcessEvent {
    /// It has a keeper now, which has this pid. The warnings are those of the preflight checks.
    Connected {
        pid: Option<u32>,
        warnings: Vec<String>,
    },
    /// It could not be started, for this reason.
    NotStarted(String),
    Keeper(Box<State>),
    /// Its keeper has sent a line that cannot be decoded.
    Undecodable(serde_json::Error),
    KeeperExited,
    /// The SDK in the rank has connected, and asks for the ring's orders.
    Attached(oneshot::Sender<watch::Receiver<RingOrder>>),
    Rank(Box<RankState>),
}

/// What a rank's launch asks the node to watch for.
#[derive(Default)]
pub(crate) struct Requirements {
    pub awaited_port: Option<u32>,
    pub awaited_path: Option<String>,
    pub gpus: Vec<String>,
    pub memory_floor: u64,
}

pub(crate) struct ManagedProcess {
    pub id: LaunchId,
    pub slot_state: SlotState,
    pub requirements: Requirements,
    pub alarm: Option<pb::Alarm>,
    /// The time since its GPUs last worked, if they ever have.
    pub gpu_idle: Option<Duration>,
    pub gpus_in_use: u32,
    pub ras: RasInquiry,
    pub warm: WarmState,
    /// Whether an earlier daemon started it.
    pub is_adopted: bool,
    keeper_watch: Option<KeeperWatch>,
    warnings: Vec<String>,
    start_activity: StartActivity,
    readiness: Readiness,
    nccl: NcclPresence,
    /// What the SDK last said, even if it has since disconnected.
    sdk: Option<RankState>,
    ring: watch::Sender<RingOrder>,
    /// What the keeper last said, with the ages kept current.
    state: State,
    /// When `state` arrived.
    received: Instant,
    exited: Option<Instant>,
    /// When the node first ordered it to end.
    ordered: Option<Instant>,
    sampler: Option<Sampler>,
    /// `None` once the rank is gone and its files have been handed over for removal.
    leftovers: Option<LeftoverFiles>,
    files: FileThread,
    /// How long it has outlived the order to kill it.
    overdue: Duration,
    /// The latest order for its keeper. `None` once there is no keeper.
    orders: Option<watch::Sender<Option<Order>>>,
}

impl ManagedProcess {
    pub fn new(id: LaunchId, files: FileThread) -> Self {
        Self {
            id,
            slot_state: SlotState::new(core_slot(id.slot)),
            requirements: Requirements::default(),
            alarm: None,
            gpu_idle: None,
            gpus_in_use: 0,
            ras: RasInquiry::default(),
            warm: WarmState::default(),
            is_adopted: false,
            keeper_watch: None,
            warnings: Vec::new(),
            start_activity: StartActivity::default(),
            readiness: Readiness::default(),
            nccl: NcclPresence::default(),
            sdk: None,
            ring: watch::Sender::default(),
            state: State::default(),
            received: Instant::now(),
            exited: None,
            ordered: None,
            sampler: None,
            leftovers: None,
            files,
            overdue: Duration::ZERO,
            orders: None,
        }
    }

    /// Talks to the keeper that `keeper` yields, whose messages then arrive as events. An order
    /// that is given before then is held back for it.
    pub fn connect(
        &mut self,
        keeper: impl Future<Output = Result<ConnectedKeeper, String>> + Send + 'static,
        events: mpsc::Sender<Event>,
    ) {
        let (id, mut orders) = (self.id, self.orders.insert(watch::Sender::new(None)).subscribe());
        tokio::spawn(async move {
            let send = async |event| events.send(Event::Process(id, event)).await;
            let ConnectedKeeper { mut connection, pid, warnings } = match keeper.await {
                Ok(connected) => connected,
                Err(reason) => return send(ProcessEvent::NotStarted(reason)).await,
            };
            send(ProcessEvent::Connected { pid, warnings }).await?;
            loop {
                tokio::select! {
                    state = connection.receive() => match state {
                        Some(Ok(state)) => send(ProcessEvent::Keeper(state)).await?,
                        Some(Err(error)) => send(ProcessEvent::Undecodable(error)).await?,
                        None => return send(ProcessEvent::KeeperExited).await,
                    },
                    Ok(()) = orders.changed() => {
                        let order = *orders.borrow();
                        let _ = connection.send(&order).await;
                    }
                }
            }
        });
    }

    pub fn is_alive(&self) -> bool {
        self.state.exit.is_none()
    }

    pub fn has_process(&self, pid: u32) -> bool {
        self.sampler.as_ref().is_some_and(|sampler| sampler.tracker.contains(pid))
    }

    pub fn has_started(&self) -> bool {
        self.state.pid.is_some()
    }

    /// The file of the rank's notes, in the folder that it shares with the node.
    pub fn notes(&self) -> Option<&Path> {
        self.state.notes.as_deref()
    }

    pub fn has_made_progress(&self) -> bool {
        self.is_alive() && self.sampler.as_ref().is_some_and(Sampler::has_made_progress)
    }

    /// Passes a new ring order on to the rank, and notes what the node is to watch for.
    pub fn follow(&mut self, launch: &pb::Launch) {
        if let Some(ring) = &launch.ring
            && (*self.ring.borrow() != *ring && ring.epoch >= self.ring.borrow().epoch)
        {
            self.ring.send_replace(ring.clone());
        }
        if self.id.slot.part() == pb::slot::Part::Rank {
            self.requirements.awaited_port = launch.awaited_port;
            self.requirements.awaited_path.clone_from(&launch.awaited_path);
            self.requirements.gpus.clone_from(&launch.gpus);
            self.requirements.memory_floor = launch.memory_floor;
            self.warm.is_wanted = launch.restarts_warm;
        }
    }

    pub fn has_keeper(&self) -> bool {
        self.orders.is_some()
    }

    /// Whether its adopted keeper has exited without a word, so that nothing is known of it.
    pub fn is_unknown(&self) -> bool {
        self.is_adopted && !self.has_keeper() && self.state.keeper == 0
    }

    pub fn is_history(&self) -> bool {
        let exit = self.state.exit.as_ref();
        !self.has_keeper() && exit.is_some_and(|exit| self.slot_state.is_history(exit.age))
    }

    pub fn is_quiet(&self) -> bool {
        let has_settled =
            self.is_alive() && self.alarm.is_none() && self.state.age >= MIN_QUIET_AGE;
        has_settled
            && self.sampler.as_ref().is_some_and(Sampler::is_quiet)
            && self.stopped_keeper().is_none()
            && self.failed_child().is_none()
    }

    fn stopped_keeper(&self) -> Option<pb::Stopped> {
        let (pid, age) = self.keeper_watch.as_ref()?.stopped()?;
        Some(pb::Stopped { pid, age_ms: millis(age) })
    }

    pub fn unkillable(&self) -> Option<u32> {
        self.state.pid.filter(|_| !self.slot_state.is_gone && self.overdue >= UNKILLABLE_AFTER)
    }

    pub fn order(&mut self, order: Order) {
        self.ordered.get_or_insert_with(Instant::now);
        let is_new = |pending: &mut Option<Order>| {
            *pending != Some(Order::Dismiss) && pending.replace(order) != Some(order)
        };
        if self.orders.as_ref().is_some_and(|orders| orders.send_if_modified(is_new)) {
            self.keeper_watch.iter().for_each(KeeperWatch::resume);
        }
    }

    pub fn handle_event(&mut self, event: ProcessEvent, exits: &ExitWatcher, node_folder: &Path) {
        match event {
            ProcessEvent::Connected { pid, warnings } => {
                (self.keeper_watch, self.warnings) = (pid.and_then(KeeperWatch::new), warnings);
            }
            ProcessEvent::NotStarted(reason) => {
                self.state.exit = Some(Exit::now(Ending::NotStarted(reason)));
                (self.orders, self.slot_state.is_gone) = (None, true);
            }
            ProcessEvent::Keeper(state) => self.update(*state, exits, node_folder),
            ProcessEvent::Undecodable(error) => {
                tracing::warn!(slot = %self.id, "cannot read a message from a keeper: {error}");
            }
            ProcessEvent::KeeperExited => self.lose_keeper(),
            ProcessEvent::Attached(reply) => drop(reply.send(self.ring.subscribe())),
            ProcessEvent::Rank(state) => {
                if self.sdk.as_ref().map_or(0, |known| known.epoch) < state.epoch {
                    tracing::info!(slot = %self.id, "a rank has heard of epoch {}", state.epoch);
                }
                self.sdk = Some(*state);
            }
        }
    }

    fn update(&mut self, state: State, exits: &ExitWatcher, node_folder: &Path) {
        let ancestor = state.ancestor.unwrap_or(state.keeper);
        if self.sampler.as_ref().is_none_or(|sampler| sampler.tracker.ancestor != ancestor) {
            let tracker = ProcessTracker::new(ancestor, exits.clone());
            self.sampler = Some(Sampler::new(tracker, state.page.as_deref()));
            let is_rank = self.id.slot.part() == pb::slot::Part::Rank;
            let started = process::start_time(state.keeper).filter(|_| is_rank);
            let record = self.id.file(node_folder, RECORD_SUFFIX);
            self.leftovers = started.map(|started| LeftoverFiles::new(record, started));
        }
        self.received = Instant::now();
        self.exited = state.exit.as_ref().and_then(|exit| self.received.checked_sub(exit.age));
        (self.slot_state.is_gone, self.state) = (state.is_gone, state);
        self.warm.sample(self.state.notes.as_deref());
        self.remove_files();
    }

    pub fn lose_keeper(&mut self) {
        (self.orders, self.keeper_watch) = (None, None);
        self.state.exit.get_or_insert(Exit::now(Ending::KeeperLost));
        self.kill_orphans();
    }

    /// Kills what a killed keeper has left. The rank died with its keeper, but its descendants did
    /// not.
    fn kill_orphans(&mut self) {
        if !self.slot_state.is_gone {
            let mut orphans = process::marked_with(env::SLOT, &self.id.to_string());
            orphans.extend(self.sampler.iter().flat_map(|sampler| sampler.tracker.pids()));
            orphans.retain(|pid| process::Stat::of(*pid).is_some_and(|stat| stat.state != 'Z'));
            orphans.iter().for_each(|pid| process::signal(*pid, Signal::KILL));
            self.slot_state.is_gone = orphans.is_empty();
        }
        self.remove_files();
    }

    fn remove_files(&mut self) {
        let Some(files) = self.leftovers.take_if(|_| self.slot_state.is_gone) else { return };
        let is_success = |exit: &Exit| exit.how == Ending::Code(0) && !exit.ordered;
        let has_succeeded =
            self.state.exit.as_ref().is_some_and(is_success) && self.failed_child().is_none();
        // A container's temporary folder is its own, and goes with it.
        let rendezvous_file = self.state.diagnosis.rendezvous_file.clone();
        let rendezvous_file = rendezvous_file.filter(|_| self.state.ancestor.is_none());
        drop(self.files.run(move |_| files.remove(has_succeeded, rendezvous_file)));
    }

    pub fn sample(&mut self, elapsed: Duration, may_have_grown: bool) {
        self.state.age += elapsed;
        self.warm.sample(self.state.notes.as_deref());
        if let Some(exit) = &mut self.state.exit {
            exit.age += elapsed;
        }
        if self.orders.as_ref().is_none_or(|orders| *orders.borrow() == Some(Order::Dismiss)) {
            self.overdue += elapsed;
        }
        if let Some(keeper) = &mut self.keeper_watch {
            keeper.sample(elapsed);
            if self.ordered.is_some() {
                keeper.kill_if_stuck();
            }
        }
        if !self.has_keeper() {
            self.kill_orphans();
        }
        if self.is_history() {
            self.sampler = None;
        }
        if let Some(sampler) = &mut self.sampler {
            if may_have_grown && self.orders.is_some() {
                sampler.tracker.find();
            }
            sampler.sample(elapsed, self.state.pid);
            let is_live_rank =
                self.id.slot.part() == pb::slot::Part::Rank && self.state.exit.is_none();
            if let Some(log) = self.state.log.as_deref().filter(|_| is_live_rank) {
                self.start_activity.sample(elapsed, log, || sampler.tracker.pids().collect());
            }
            self.leftovers.iter_mut().for_each(|files| files.sample(&sampler.tracker));
            if let Some(address) = self.state.ras.filter(|_| self.state.exit.is_none()) {
                self.nccl.sample(elapsed, address.port(), sampler.has_counters());
                self.ras.poll(elapsed, address);
            }
        }
        if self.is_alive() {
            let Requirements { awaited_port, awaited_path, .. } = &self.requirements;
            self.readiness.poll(*awaited_port, awaited_path.as_deref());
        }
    }

    pub fn report(&self) -> Process {
        let is_still = self.sampler.as_ref().is_some_and(|it| it.still_for() >= STALL_THRESHOLD);
        let abandoned = self.slot_state.abandonment.clone().map(|it| pb::Abandonment {
            reason: it.reason,
            lost: it.lost.map(|node| node.0),
            frozen: it.frozen.map(|rank| rank.0),
        });
        let notes = self.state.notes.as_deref().filter(|_| is_still && self.is_alive());
        let mark = |(phase, at): &(StartPhase, Duration)| pb::StartMark {
            phase: phase.to_string(),
            at_ms: millis(*at),
        };
        let mut report = Process {
            start_marks: self.state.start_marks.iter().map(mark).collect(),
            inactive_ms: millis(self.start_activity.inactive_for()),
            alarm: self.alarm.clone(),
            warnings: self
                .warnings
                .iter()
                .cloned()
                .chain(self.warm.warnings(self.id.slot))
                .collect(),
            started_warm: self.warm.started_warm(),
            listens: self.readiness.is_ready(),
            gpu_idle_ms: self.gpu_idle.map(millis),
            notes: notes.and_then(stall_evidence::read_notes).unwrap_or_default(),
            ras: self.ras.report(),
            nccl: self.nccl.report(),
            gpus_in_use: self.gpus_in_use,
            slot: Some(self.id.slot),
            pid: self.state.pid,
            age_ms: millis(self.state.age),
            sdk: self.sdk.clone(),
            abandoned,
            ..self.sampler.as_ref().map(Sampler::report).unwrap_or_default()
        };
        if let Some(keeper) = self.stopped_keeper()
            && report.stopped.is_none_or(|it| it.age_ms < keeper.age_ms)
        {
            (report.stopped, report.stopped_title) = (Some(keeper), KEEPER_TITLE.into());
        }
        self.report_failure(&mut report);
        report
    }
}
