//! Garbage collection: removes old checkpoints, and the objects that no checkpoint needs. It takes
//! no lock and may die at any point.
//!
//! Three things make that safe beside saves, readers and other collections:
//! - Candidates are listed before the log is read, so none is from a writer that we do not know of.
//! - A save reuses only chunks of its rank's previous shard, so garbage never comes back to life.
//! - Manifests go before pins are listed, and readers pin before they look for their manifest.
//!
//! When it cannot tell whether an object is needed, it keeps the object.

use std::collections::{BTreeMap, HashSet};
use std::fs;

use super::objects::{Listed, MAX_READS, Objects};
use super::pin;
use crate::commit_log::{Log, MAX_ATTEMPTS};
use crate::error::{require, unless_damaged};
use crate::format::{self, LOG, Manifest, PACKS, PINS, PackId, SHARDS, Shard, ShardId};
use crate::write::UploadedShards;
use crate::{Error, Result, parallel};

/// The fewest checkpoints that are kept, so that there is one to fall back to.
pub const MIN_KEEP: usize = 2;

/// What a collection did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Collected {
    /// How many checkpoints are left.
    pub kept: usize,
    /// How many checkpoints were removed.
    pub removed: usize,
    /// The size of the shards and packs that were removed.
    pub freed_bytes: u64,
    /// The size of uploads that may yet be committed. If their writer is dead, they go once another
    /// has opened the store.
    pub unfinished_bytes: u64,
    /// Damage that hides what a kept checkpoint needs, so that no shard or pack was removed.
    pub blocked_by: Option<Error>,
}

pub(crate) fn check_keep(keep: usize) -> Result<()> {
    require!(keep >= MIN_KEEP, "cannot keep {keep}: at least {MIN_KEEP} checkpoints are kept");
    Ok(())
}

/// Keeps the newest `keep` checkpoints, without verifying them. A writer runs this after each
/// commit.
pub(crate) fn run(objects: &Objects, keep: usize) -> Result<()> {
    let oldest_kept = |log: &Log| Ok(log.manifests().nth(keep - 1).map_or(0, |it| it.number));
    sweep(objects, oldest_kept).map(drop)
}

/// Removes the log's entries below the number that `oldest_kept` picks, and every object that is
/// then unused.
pub(crate) fn sweep(
    objects: &Objects,
    oldest_kept: impl FnOnce(&Log) -> Result<u64>,
) -> Result<Collected> {
    let temp_files = temp_files(objects);
    let (packs, shards) = (objects.list(PACKS)?, objects.list(SHARDS)?);
    let mut log = Log::read(objects)?;
    let oldest = oldest_kept(&log)?;
    let (kept, removed): (Vec<_>, Vec<_>) = log.manifests().partition(|m| m.number >= oldest);
    let mut report = Collected { kept: kept.len(), removed: removed.len(), ..Default::default() };

    let expired = log.entries().filter(|&(number, _)| number < oldest);
    objects.delete(&expired.map(|(number, _)| format::entry_name(number)).collect::<Vec<_>>())?;

    let live = match unless_damaged(LiveSet::find_current(objects, &mut log, oldest, &shards))? {
        Ok(live) => live,
        Err(damage) => return Ok(Collected { blocked_by: Some(damage), ..report }),
    };
    let mut garbage = Vec::new();
    for Listed { name, bytes, .. } in shards.into_iter().chain(packs) {
        match live.classify(&name) {
            Status::Garbage => {
                report.freed_bytes += bytes;
                garbage.push(name);
            }
            Status::Unfinished => report.unfinished_bytes += bytes,
            Status::Keep => {}
        }
    }
    objects.delete(&garbage)?;

    for (path, temp) in temp_files {
        let lost_its_race = format::entry_number(&temp.name).is_some_and(|n| n <= log.head());
        let rewritten_often = temp.name == format::LATEST || format::is_pin(&temp.name);
        let dead = lost_its_race || (rewritten_often && pin::has_expired(&temp));
        match live.classify(&temp.name) {
            Status::Unfinished => report.unfinished_bytes += temp.bytes,
            Status::Keep if !dead => {}
            _ => report.freed_bytes += fs::remove_file(path).map_or(0, |()| temp.bytes),
        }
    }
    Ok(report)
}

/// Whether an object is needed, may yet be committed, or can be removed.
enum Status {
    Keep,
    Unfinished,
    Garbage,
}

/// The shards and packs that kept checkpoints, readers and unfinished saves need.
struct LiveSet {
    shards: HashSet<ShardId>,
    packs: HashSet<PackId>,
    /// The generation that may still commit, and its last committed save.
    generation: u64,
    committed: u64,
    /// Each rank's last uncommitted shard. Its next save builds on that.
    frontier: BTreeMap<usize, u64>,
}

impl LiveSet {
    /// Like [`Self::find`], but reads the log again if a shard is missing. Another collection may
    /// have removed its checkpoint meanwhile, which is no damage.
    fn find_current(
        objects: &Objects,
        log: &mut Log,
        oldest: u64,
        listed: &[Listed],
    ) -> Result<Self> {
        let kept = |log: &Log| {
            log.entries().map(|(number, _)| number).filter(|&n| n >= oldest).collect::<Vec<_>>()
        };
        for _ in 0..MAX_ATTEMPTS {
            let damage = match unless_damaged(Self::find(objects, log, oldest, listed))? {
                Ok(live) => return Ok(live),
                Err(damage) => damage,
            };
            let previous = std::mem::replace(log, Log::read(objects)?);
            if kept(&previous) == kept(log) {
                return Err(damage);
            }
        }
        // The log of a job that saves often may never stand still.
        Self::find(objects, log, oldest, listed)
    }

    fn find(objects: &Objects, log: &Log, oldest: u64, listed: &[Listed]) -> Result<Self> {
        for (_, entry) in log.entries().filter(|&(number, _)| number >= oldest) {
            entry.as_ref().map_err(Error::clone)?;
        }
        let generation = log.owner().map_or(0, |owner| owner.generation);
        let own = log.manifests().next().filter(|newest| newest.writer.generation == generation);
        let committed = own.map_or(0, |newest| newest.save);

        let uploads = UploadedShards::from_listing(listed, generation);
        let uncommitted = || uploads.shards.iter().filter(|id| id.save > committed);
        let frontier: BTreeMap<_, _> = uncommitted().map(|id| (id.rank, id.save)).collect();
        let committable = uncommitted()
            .filter(|id| uploads.failed(id.save).is_none() || frontier[&id.rank] == id.save);

        let pinned = pin::live(objects)?;
        let manifests = log.manifests().filter(|m| m.number >= oldest).chain(&pinned);
        let ids =
            |m: &Manifest| (0..m.shards.len()).map(|rank| m.shard_id(rank)).collect::<Vec<_>>();
        let shards: HashSet<_> = manifests.flat_map(ids).chain(committable.copied()).collect();
        let packs = parallel::try_map(MAX_READS, shards.iter().collect(), |&id| {
            Ok(Shard::decode(id, &objects.expect(&id.to_string())?)?.packs)
        })?;
        let packs = packs.into_iter().flatten().map(|pack| pack.name).collect();
        Ok(Self { shards, packs, generation, committed, frontier })
    }

    fn classify(&self, name: &str) -> Status {
        let (id, needed) = if let Some(pack) = PackId::parse(name) {
            (pack.shard, self.packs.contains(&pack))
        } else if let Some(id) = ShardId::parse(name) {
            (id, self.shards.contains(&id))
        } else if let Some(id) = ShardId::parse_failure(name) {
            // Keep a failure marker until every rank has moved past its save, since one may not
            // have seen it.
            (id, id.generation == self.generation && self.frontier.values().any(|&s| s == id.save))
        } else {
            return Status::Keep;
        };
        let at = (id.generation, id.save);
        let reached = self.frontier.get(&id.rank).copied().unwrap_or(self.committed);
        if at > (self.generation, reached) || (needed && at > (self.generation, self.committed)) {
            Status::Unfinished
        } else if needed {
            Status::Keep
        } else {
            Status::Garbage
        }
    }
}

/// The files `NAME#N` that a folder's writes go through, as the objects they were to become.
/// A killed writer leaves them behind, and `object_store` does not list them.
fn temp_files(objects: &Objects) -> Vec<(std::path::PathBuf, Listed)> {
    let Some(root) = &objects.folder else { return Vec::new() };
    let files = ["", LOG, SHARDS, PACKS, PINS].map(|folder| fs::read_dir(root.join(folder)));
    let temp = |file: fs::DirEntry| {
        let path = file.path();
        let (name, attempt) = path.strip_prefix(root).ok()?.to_str()?.rsplit_once('#')?;
        attempt.parse::<u32>().ok()?;
        let metadata = file.metadata().ok()?;
        let listed = Listed {
            name: name.into(),
            bytes: metadata.len(),
            modified: metadata.modified().ok()?,
        };
        Some((path, listed))
    };
    files.into_iter().flatten().flatten().flatten().filter_map(temp).collect()
}
