//! Starts the processes that the orders want and the node lacks, as soon as the rules allow it.

use ringkeeper_proto::env;
use ringkeeper_proto::node::slot::Part;
use ringkeeper_proto::node::{Launch, Slot};

use super::{Daemon, Event};
use crate::file_thread::FileThread;
use crate::launch_id::{LaunchId, core_slot};
use crate::launcher::{ConnectedKeeper, start_keeper};
use crate::managed_process::ManagedProcess;
use crate::memory_floor;
use crate::warm_spares::{SPARE_BYTES, Spare, WarmSpare};

impl Daemon {
    /// A new process is reported at once, and gets its pid when its keeper has started it.
    pub(super) fn launch_missing(&mut self) {
        self.holdups.clear();
        for launch in &self.orders.launches {
            let known = self.managed.iter().map(|process| &process.slot_state);
            let Some(slot) = launch.slot.filter(|it| self.wanted.may_launch(core_slot(*it), known))
            else {
                continue;
            };
            if slot.part() == Part::Rank
                && let Some(holdup) = self.gpus.launch_blocker(&launch.gpus, &self.managed)
            {
                self.holdups.insert(slot.run, holdup);
                continue;
            }
            let (id, spare) = (LaunchId::new(slot), self.warm_spares.take(slot));
            tracing::info!(slot = %id, "launching");
            let is_earlier =
                |it: &&ManagedProcess| Slot { launch: slot.launch, ..it.id.slot } == slot;
            let previous = self.managed.iter().rfind(is_earlier);
            let had_spare = previous.is_some_and(|it| it.warm.has_had_spare());
            let started = start(self.files.clone(), id, launch.clone(), spare, had_spare);
            let mut process = ManagedProcess::new(id, self.files.clone());
            process.connect(started, self.events.0.clone());
            process.follow(launch);
            self.managed.push(process);
        }
    }

    /// A rank gets its spare only after progress, or the spare would slow its start.
    pub(super) fn start_warm_spares(&mut self) {
        let is_warm =
            |it: &&Launch| it.restarts_warm && it.ring.is_some() && it.stop_within_ms.is_none();
        let mut promised = 0;
        for launch in self.orders.launches.iter().filter(is_warm) {
            let Some(rank) = self.managed.iter_mut().find(|it| launch.slot == Some(it.id.slot))
            else {
                continue;
            };
            // A server finishes collectives while it starts, so only the controller can tell.
            let has_made_progress = match launch.is_python_server {
                true => launch.has_made_progress && rank.is_alive() && rank.has_started(),
                false => rank.has_made_progress(),
            };
            if !has_made_progress || rank.warm.has_had_spare() {
                continue;
            }
            let needed = launch.memory_floor.saturating_add(promised + SPARE_BYTES);
            if memory_floor::available().is_some_and(|available| available < needed) {
                rank.warm.spare = Spare::LacksMemory;
                continue;
            }
            (rank.warm.spare, promised) = (Spare::Started, promised + SPARE_BYTES);
            let (id, notes, events) =
                (rank.id, rank.notes().map(Into::into), self.events.0.clone());
            let started = WarmSpare::start(self.files.clone(), id.slot, launch.clone(), notes);
            tokio::spawn(async move {
                let _ = events.send(Event::WarmSpare(id, started.await.map(Box::new))).await;
            });
        }
    }
}

/// Wakes the spare, or else starts a keeper.
async fn start(
    files: FileThread,
    id: LaunchId,
    launch: Launch,
    spare: Option<ConnectedKeeper>,
    had_spare: bool,
) -> Result<ConnectedKeeper, String> {
    let prepared = files.run(move |launcher| {
        let mut spec = launcher.launch_spec(id, &launch)?;
        let mut warnings = launcher.preflight(&launch, &spec)?;
        if launch.is_python_server {
            // A rank can run without the hook, and then gets no spare.
            warnings.extend(launcher.add_python_hook(&mut spec).err());
        } else if id.slot.part() == Part::Rank
            && launch.env.get(env::FAST_LOAD).is_some_and(|it| it == "1")
        {
            warnings.extend(launcher.add_hook_to_path(&mut spec).err());
        }
        Ok::<_, String>((spec, warnings))
    });
    let (spec, mut warnings) = prepared.await?;
    if let Some(mut keeper) = spare
        && keeper.connection.send(&spec).await.is_ok()
    {
        return Ok(ConnectedKeeper { warnings, ..keeper });
    }
    if had_spare {
        let rank = id.slot.rank;
        warnings
            .push(format!("rank {rank}: this restart is cold, since no replacement was parked"));
    }
    let (connection, keeper) = start_keeper(&files, &spec).await?;
    Ok(ConnectedKeeper { connection, pid: keeper.id(), warnings })
}
