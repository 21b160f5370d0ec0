//! Keeps a replacement process ready for each rank of a job that restarts warm.
//!
//! The keeper of a spare has no socket and is never adopted. It exits when its connection closes,
//! and the next daemon starts another.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ringkeeper_host::cgroup::Cgroup;
use ringkeeper_proto::env;
use ringkeeper_proto::node::{Launch, Slot};
use tokio::process::Child;
use tokio::runtime::Handle;

use crate::container::remove_by_marker;
use crate::file_thread::FileThread;
use crate::keeper::protocol::Connection;
use crate::keeper::rank_files::{IMPORT_LOG, notes_file};
use crate::keeper_watch::KeeperWatch;
use crate::launch_id::LaunchId;
use crate::launcher::{ConnectedKeeper, start_keeper};
use crate::managed_process::ManagedProcess;
use crate::start_report::StartReport;

/// The memory above the job's floor that must be available for a spare to be started.
pub(crate) const SPARE_BYTES: u64 = 1 << 30;
/// How long spares may take to give their memory back, before ranks are ended as well.
const FREE_MEMORY_TIMEOUT: Duration = Duration::from_secs(2);

/// How one rank has started, and what has become of its spare.
#[derive(Default)]
pub(crate) struct WarmState {
    /// Whether the rank's job restarts warm.
    pub is_wanted: bool,
    pub spare: Spare,
    start: StartReport,
}

#[derive(Default)]
pub(crate) enum Spare {
    /// The rank has yet to make progress.
    #[default]
    None,
    /// The spare is started as soon as there is memory for it.
    LacksMemory,
    Started,
    /// The rank has no spare and gets none, for this reason.
    Lost(String),
}

impl WarmState {
    pub fn sample(&mut self, notes: Option<&Path>) {
        if let Some(start) = notes.filter(|_| self.is_wanted).and_then(StartReport::read) {
            self.start = start;
        }
    }

    /// Whether the node has started a spare for the rank, or tried to.
    pub fn has_had_spare(&self) -> bool {
        matches!(self.spare, Spare::Started | Spare::Lost(_))
    }

    pub fn started_warm(&self) -> bool {
        self.start.is_warm
    }

    pub fn warnings(&self, Slot { rank, .. }: Slot) -> impl Iterator<Item = String> {
        let no_spare = match &self.spare {
            Spare::None | Spare::Started => None,
            Spare::LacksMemory => Some("one needs 1 GiB of available memory above `memory.floor`"),
            Spare::Lost(reason) => Some(reason.as_str()),
        };
        let no_spare = no_spare.map(|it| format!("no replacement is parked, since {it}"));
        let warnings = self.start.warning.clone().into_iter().chain(no_spare);
        warnings.map(move |warning| format!("rank {rank}: {warning}"))
    }
}

#[derive(Default)]
pub(crate) struct WarmSpares {
    spares: Vec<WarmSpare>,
    /// When spares were last dismissed for their memory.
    freed: Option<Instant>,
}

/// A process that has loaded what it can, and is parked until its rank needs replacing.
pub(crate) struct WarmSpare {
    /// The slot of the rank that it is to replace.
    slot: Slot,
    /// `None` once the spare has been dismissed.
    connection: Option<Connection>,
    keeper: Child,
    /// `None` once the spare has become a rank, whose keeper is watched with it.
    keeper_watch: Option<KeeperWatch>,
    cgroup_link: Option<PathBuf>,
    /// The marker of its container, if it has one.
    marker: Option<PathBuf>,
    /// The path of its notes, beside which its keeper reports that it has ended.
    notes: Option<PathBuf>,
    /// Whether it has become a rank. It stays listed, in case its keeper dies before it has renamed
    /// the marker or the link.
    is_woken: bool,
}

impl WarmSpare {
    /// Starts a spare for the rank in `slot`, whose notes are at `notes`.
    pub async fn start(
        files: FileThread,
        slot: Slot,
        launch: Launch,
        notes: Option<PathBuf>,
    ) -> Result<Self, String> {
        let prepared = files.run(move |launcher| {
            let mut spec = launcher.launch_spec(LaunchId::new(slot), &launch)?;
            if launch.is_python_server {
                // A command that does not load the hook would start a second whole engine.
                let log = notes.map(|it| it.with_file_name(IMPORT_LOG)).filter(|it| it.exists());
                spec.import_log = Some(log.ok_or(
                    "its Python has not loaded the hook, which needs Python 3.8 and PYTHONPATH",
                )?);
                launcher.add_python_hook(&mut spec)?;
            }
            spec.is_parked = true;
            spec.set_variable(env::PARKED, "1");
            Ok::<_, String>(spec)
        });
        let spec = prepared.await?;
        let (connection, keeper) = start_keeper(&files, &spec).await?;
        let marker = spec.container.map(|container| container.marker);
        let notes = spec.scratch.as_deref().map(notes_file);
        Ok(Self {
            slot,
            connection: Some(connection),
            keeper_watch: keeper.id().and_then(KeeperWatch::new),
            keeper,
            cgroup_link: spec.cgroup_link,
            marker,
            notes,
            is_woken: false,
        })
    }

    /// Removes the cgroup or the container that the keeper has left, if it was killed.
    fn clean_up(self) {
        if let Some(link) = self.cgroup_link {
            tokio::task::spawn_blocking(move || Cgroup::open(&link).map(Cgroup::remove));
        }
        if let Some(marker) = self.marker {
            tokio::task::spawn_blocking(|| Handle::current().block_on(remove_by_marker(marker)));
        }
    }

    /// Has the rank's warnings say that it has lost this spare.
    fn report_loss(&self, ranks: &mut [ManagedProcess], reason: &str) {
        if let Some(rank) = ranks.iter_mut().find(|it| it.id.slot == self.slot) {
            rank.warm.spare = Spare::Lost(reason.into());
        }
    }

    fn replaces(&self, slot: Slot) -> bool {
        Slot { launch: slot.launch, ..self.slot } == slot
    }
}

impl WarmSpares {
    /// Adds a spare, and dismisses any earlier one for the same rank.
    pub fn add(&mut self, spare: WarmSpare) {
        self.spares
            .iter_mut()
            .filter(|it| it.replaces(spare.slot))
            .for_each(|it| it.connection = None);
        self.spares.push(spare);
    }

    /// Takes the keeper of the spare that can fill `slot`. A launch spec that is sent to it wakes
    /// the spare, or is started cold if the spare cannot take it up.
    pub fn take(&mut self, slot: Slot) -> Option<ConnectedKeeper> {
        let spare =
            self.spares.iter_mut().find(|it| it.replaces(slot) && it.connection.is_some())?;
        (spare.is_woken, spare.keeper_watch) = (true, None);
        let (connection, pid) = (spare.connection.take()?, spare.keeper.id());
        Some(ConnectedKeeper { connection, pid, warnings: Vec::new() })
    }

    /// Dismisses the spares of all other runs.
    pub fn keep_only(&mut self, is_live: impl Fn(u64) -> bool) {
        self.spares
            .iter_mut()
            .filter(|it| !is_live(it.slot.run))
            .for_each(|it| it.connection = None);
    }

    /// Dismisses all spares, and returns whether their memory may still be on its way back.
    pub fn free_memory(&mut self, ranks: &mut [ManagedProcess]) -> bool {
        for spare in self.spares.iter_mut().filter(|it| it.connection.is_some()) {
            (spare.connection, self.freed) = (None, Some(Instant::now()));
            spare.report_loss(ranks, "it was ended to keep `memory.floor`");
        }
        self.freed.is_some_and(|at| at.elapsed() < FREE_MEMORY_TIMEOUT)
    }

    /// Notes the spares that have ended unasked, and cleans up after the keepers that have exited.
    pub fn sample(&mut self, elapsed: Duration, ranks: &mut [ManagedProcess]) {
        let exited = self.spares.extract_if(.., |spare| {
            spare.keeper_watch.iter_mut().for_each(|keeper| keeper.sample(elapsed));
            let has_exited = !matches!(spare.keeper.try_wait(), Ok(None));
            let is_reported = || spare.notes.as_deref().and_then(StartReport::read).is_some();
            if spare.connection.is_some() && (has_exited || is_reported()) {
                spare.report_loss(ranks, "it has ended");
            }
            has_exited
        });
        exited.for_each(WarmSpare::clean_up);
    }

    /// The runs of the spares whose keepers have not exited yet.
    pub fn runs(&self) -> Vec<u64> {
        self.spares.iter().filter(|spare| !spare.is_woken).map(|spare| spare.slot.run).collect()
    }
}
