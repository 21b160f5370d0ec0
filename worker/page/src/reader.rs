//! The node's side of the page.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU64, fence};

use memmap2::MmapOptions;
use rustix::fs::{SealFlags, fcntl_get_seals};

use crate::Signature;
use crate::layout::{Mapped, Slot, invalid};

/// Reads a page. It keeps the page alive, so it works after the rank and its keeper have ended.
#[derive(Debug)]
pub struct Reader(Mapped);

/// What a page said at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// A count that moves while the rank runs; `None` if it never has.
    pub heartbeat: Option<u64>,
    pub step: Option<u64>,
    /// The rank says that it is doing long work outside collectives.
    pub busy: bool,
    pub counters: Vec<Counters>,
}

/// The collectives of one communicator in one process, summed over functions.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// As the process sees it.
    pub pid: u32,
    pub communicator: u64,
    pub entered: u64,
    /// At most `entered`. An aborted collective never finishes.
    pub finished: u64,
    /// Collective number `entered`, unless it was being written just then.
    pub latest: Option<Signature>,
}

impl Reader {
    /// Opens a page that [`crate::create`] made.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        // Were the rank to shrink the file, the next read would kill this process.
        if !fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return Err(invalid("it is not sealed, so it is not a counter page"));
        }
        Mapped::new(MmapOptions::new().map_raw_read_only(&file)?).map(Self)
    }

    pub fn snapshot(&self) -> Snapshot {
        let page = &*self.0;
        Snapshot {
            heartbeat: Some(page.heartbeat.load(Relaxed)).filter(|&beats| beats != 0),
            step: page.step_plus_one.load(Relaxed).checked_sub(1),
            busy: page.busy.load(Relaxed) != 0,
            counters: page.slots.iter().filter_map(counters).collect(),
        }
    }
}

fn counters(slot: &Slot) -> Option<Counters> {
    let tenancy = load(&slot.tenancy);
    if tenancy.is_multiple_of(2) {
        return None;
    }
    let (owner, communicator) = (load(&slot.owner), load(&slot.communicator));
    // In this order, a writer that runs meanwhile cannot make `finished` the greater.
    let finished = total(&slot.finished)?;
    let entered = total(&slot.entered)?;
    let latest = latest(slot, entered);
    let whole = load(&slot.tenancy) == tenancy && finished <= entered;
    whole.then_some(Counters {
        pid: owner.try_into().ok()?,
        communicator,
        entered,
        finished,
        latest,
    })
}

fn latest(slot: &Slot, entered: u64) -> Option<Signature> {
    let before = load(&slot.latest_is_for);
    let words = slot.latest.each_ref().map(load);
    let after = load(&slot.latest_is_for);
    (entered != 0 && [before, after] == [entered; 2]).then(|| Signature::from_words(words))
}

fn total(counts: &[AtomicU64]) -> Option<u64> {
    counts.iter().map(load).try_fold(0, u64::checked_add)
}

/// An acquiring load, in the only form that Rust allows on read-only memory.
fn load(word: &AtomicU64) -> u64 {
    let value = word.load(Relaxed);
    fence(Acquire);
    value
}
