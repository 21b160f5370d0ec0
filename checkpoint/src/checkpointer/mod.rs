//! A rank's handle on its checkpoints.

mod background;
mod options;
mod progress;
mod restore;

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use serde::{Deserialize, Serialize};

use self::background::{Background, Job};
pub use self::options::Options;
use self::progress::{Progress, State};
use crate::error::require;
use crate::format::{Digest, Manifest, WriterId};
use crate::group::agree;
use crate::memory::{Staging, Tier};
use crate::store::collect::check_keep;
use crate::store::objects::Objects;
use crate::write::{Claim, claim};
use crate::{Checkpoint, Error, Group, Result, Snapshot, Store};

/// The requests of an opening are tiny, so a store that is down can be told sooner than usual.
const PATIENCE: Duration = Duration::from_secs(15);
/// The same when the ranks could go on from memory instead.
const PATIENCE_WITH_MEMORY: Duration = Duration::from_secs(1);

/// Saves and restores one rank's state.
///
/// Dropping it never blocks, and abandons a save that is not yet committed. To keep that save, end
/// with [`close`](Self::close).
pub struct Checkpointer {
    objects: Objects,
    tier: Option<Tier>,
    staging: Staging,
    progress: Arc<Progress>,
    jobs: Option<mpsc::SyncSender<Job>>,
    /// How many times `save` has been called. This is what matches one rank's save to another's.
    saves: u64,
    last_step: u64,
    /// The checkpoint that every rank had in its memory tier at the start.
    in_memory: Option<Manifest>,
    opened_offline: bool,
    expected_step: Option<u64>,
}

/// What each rank brings to the opening.
#[derive(Serialize, Deserialize)]
struct Hello {
    /// Rank 0's is used.
    id: WriterId,
    expected_step: Option<u64>,
    remembered: Option<Manifest>,
    held: Vec<Digest>,
}

impl Checkpointer {
    /// Makes `group` the store's one writer: from now on no earlier writer can commit. Every rank
    /// calls this, and all get the same outcome. A folder is created if need be.
    pub fn open(store: &Store, group: &mut dyn Group, options: Options) -> Result<Self> {
        let (objects, rank, ranks) = (store.objects.clone(), group.rank(), group.size());
        require!(rank < ranks, "there is no rank {rank} in a group of {ranks}");
        let tier =
            options.memory_tier.as_ref().map(|folder| Tier::new(folder, &objects.name, rank));
        let hello = Hello {
            id: WriterId::random(),
            expected_step: options.expected_step,
            remembered: tier.as_ref().and_then(Tier::manifest),
            held: tier.as_ref().map(Tier::held).unwrap_or_default(),
        };
        let hellos = agree(group, check_keep(options.keep).map(|()| hello))?;
        let remembered = hellos.iter().flat_map(|hello| &hello.remembered).max_by_key(|m| m.number);
        let in_memory = remembered.filter(|Manifest { shards, .. }| {
            shards.len() == ranks && shards.iter().zip(&hellos).all(|(s, h)| h.held.contains(s))
        });
        let expected = hellos.iter().find_map(|hello| hello.expected_step);

        let id = hellos[0].id;
        let predecessors = tier.as_ref().map(|tier| tier.succeed(id)).unwrap_or_default();
        let patience = in_memory.map_or(PATIENCE, |_| PATIENCE_WITH_MEMORY);
        let claim = match claim(&objects.within(patience), group, id) {
            Err(outage @ Error::Unreachable { .. }) if in_memory.is_some() => {
                tracing::warn!("going on from the checkpoint in memory: {outage}");
                Claim::Deferred { id, predecessors }
            }
            claimed => Claim::Held(claimed?),
        };

        let newest = in_memory.cloned();
        let progress = Arc::new(Progress::default());
        progress.update(|state| state.newest = newest);
        let (jobs, inbox) = mpsc::sync_channel(1);
        let checkpointer = Self {
            objects: objects.clone(),
            tier: tier.clone(),
            staging: Staging::new(tier.clone()),
            progress: Arc::clone(&progress),
            jobs: Some(jobs),
            saves: 0,
            last_step: 0,
            in_memory: in_memory.cloned(),
            opened_offline: matches!(claim, Claim::Deferred { .. }),
            expected_step: expected.or(remembered.map(|manifest| manifest.step)),
        };
        let background = Background {
            objects,
            rank,
            ranks,
            options,
            tier,
            progress,
            claim,
            base: None,
            committed: 0,
        };
        let spawned =
            thread::Builder::new().name("checkpoint".into()).spawn(move || background.run(&inbox));
        spawned.map_err(|error| Error::local("start the checkpoint thread", error))?;
        Ok(checkpointer)
    }

    /// Copies the snapshot and returns; it is uploaded and committed in the background.
    ///
    /// Every rank must make the same sequence of saves. While [`is_saving`](Self::is_saving), this
    /// first waits for that upload. It fails only on a malformed snapshot, a lack of memory, or
    /// [`Error::Fenced`]. A failure in the background is logged as a warning and returned by
    /// [`wait`](Self::wait), and the next save starts afresh.
    pub fn save(&mut self, step: u64, snapshot: Snapshot<'_>) -> Result<()> {
        // Counted even if it fails, so that the next one still lines up with the other ranks'.
        (self.saves, self.last_step) = (self.saves + 1, step);
        let save = self.saves;
        self.stage(save, step, snapshot).inspect_err(|error| {
            self.progress.update(|state| state.settled = Some((save, Err(error.clone()))));
        })
    }

    fn stage(&mut self, save: u64, step: u64, snapshot: Snapshot<'_>) -> Result<()> {
        // An upload is finitely many requests, and each of those has a deadline.
        let state = self.progress.wait(Duration::MAX, |state| !state.uploading);
        let committed = state.fatal.clone().map_or_else(|| Ok(state.newest.clone()), Err)?;
        drop(state);
        let (staged, description) =
            self.staging
                .stage(snapshot.staged_len()?, committed.as_ref(), |to| snapshot.copy_to(to))?;
        self.progress.update(|state| (state.uploading, state.obstacle) = (!state.stopped, None));
        let job = Job { save, step, staged, description };
        let sent = self.jobs.as_ref().and_then(|jobs| jobs.send(job).ok());
        sent.ok_or_else(|| Error::local("save", "the checkpoint thread has panicked"))
    }

    /// Whether this rank is still uploading, so that a save would have to wait. Never blocks.
    ///
    /// Ranks may answer differently, yet must all save or all skip. To skip rather than wait, add
    /// this flag to a collective that the ranks make anyway, and save only if nobody set it.
    pub fn is_saving(&self) -> bool {
        self.progress.get().uploading
    }

    /// Waits until the last save is committed, which takes every rank's upload.
    ///
    /// When the time is up this gives [`Error::Pending`], and the save goes on. With a zero
    /// timeout it only looks.
    pub fn wait(&self, timeout: Duration) -> Result<Checkpoint> {
        require!(self.saves > 0, "there is no save to wait for");
        let fate = |state: &State| state.settled.clone().filter(|(save, _)| *save >= self.saves);
        let state = self.progress.wait(timeout, |state| fate(state).is_some());
        match fate(&state) {
            Some((_, fate)) => fate.map(|manifest| manifest.summary()),
            None => Err(Error::Pending {
                step: self.last_step,
                reason: state.obstacle.clone().unwrap_or_else(|| "it is still being saved".into()),
            }),
        }
    }

    /// The newest checkpoint that this rank has restored, or knows to be committed. Never blocks.
    pub fn newest(&self) -> Option<Checkpoint> {
        self.progress.get().newest.as_ref().map(Manifest::summary)
    }

    /// Waits for the last save, if there was one, and then for old checkpoints to be removed.
    pub fn close(mut self, timeout: Duration) -> Result<()> {
        let started = Instant::now();
        let outcome = if self.saves > 0 { self.wait(timeout).map(drop) } else { Ok(()) };
        self.jobs = None;
        drop(self.progress.wait(timeout.saturating_sub(started.elapsed()), |state| state.stopped));
        outcome
    }
}

impl Drop for Checkpointer {
    fn drop(&mut self) {
        self.progress.update(|state| state.abandoned = true);
    }
}

impl fmt::Debug for Checkpointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpointer")
            .field("store", &self.objects.name)
            .field("saves", &self.saves)
            .finish_non_exhaustive()
    }
}
