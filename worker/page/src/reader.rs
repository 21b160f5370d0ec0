//! Reads the counter page, for the node.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU64, fence};

use memmap2::MmapOptions;
use rustix::fs::{Mode, OFlags, SealFlags, fcntl_get_seals};

use crate::layout::{ATOMIC_SLOTS, Mapped, Page, Slot};
use crate::{CounterKind, CounterSource, Function, Signature, label};

/// Reads a page. It keeps the page alive, so it works after the rank and its keeper have ended.
#[derive(Debug)]
pub struct Reader(Source);

#[derive(Debug)]
enum Source {
    /// A page that nobody can resize, and that is therefore safe to map.
    Sealed(Mapped),
    /// A plain file, which is never mapped. If the rank shrank it, the next load would kill this
    /// process.
    Unsealed(File),
}

/// What a page said at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// A count that moves while the rank runs; `None` if it never has.
    pub heartbeat: Option<u64>,
    /// The last step that the rank has reported, if any.
    pub step: Option<u64>,
    /// The rank says that it is doing long work outside collectives.
    pub busy: bool,
    /// One entry for each communicator that is being counted.
    pub counters: Vec<Counters>,
}

/// The collectives of one communicator in one process, summed over functions.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// The id of the counting process, in its own PID namespace.
    pub pid: u32,
    /// The communicator's id, which is the same on all of its ranks.
    pub communicator: u64,
    /// Who counts.
    pub source: CounterSource,
    /// What is counted. For messages, the fields below count those in place of collectives.
    pub kind: CounterKind,
    /// How many collectives the host has put on the GPU's queue, at least `entered`.
    pub enqueued: u64,
    /// How many collectives have been entered.
    pub entered: u64,
    /// How many of those entered cannot finish before every rank has entered them, such as
    /// all-reduces. A broadcast is not one of them.
    pub synchronizing: u64,
    /// How many collectives have finished, at most `entered`. An aborted collective never finishes.
    pub finished: u64,
    /// Collective number `entered`, unless it was being written just then.
    pub latest: Option<Signature>,
}

impl Reader {
    /// Opens a page that [`crate::create`] or [`crate::create_at`] made.
    pub fn open(path: &Path) -> io::Result<Self> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        if fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            let page = Mapped::new(MmapOptions::new().map_raw_read_only(&file)?)?;
            return Ok(Self(Source::Sealed(page)));
        }
        Mapped::copy_of(&file)?;
        Ok(Self(Source::Unsealed(file)))
    }

    /// Reads the page without waiting. A slot that cannot be read whole is left out.
    pub fn snapshot(&self) -> Snapshot {
        match &self.0 {
            Source::Sealed(page) => snapshot([page; 3]),
            // The words of one copy are read in no certain order, so three successive copies stand
            // in for ordered loads.
            Source::Unsealed(file) => match [file; 3].map(Mapped::copy_of) {
                [Ok(before), Ok(during), Ok(after)] => snapshot([&before, &during, &after]),
                _ => Snapshot::default(),
            },
        }
    }
}

/// Builds a snapshot from three views of a page, each no older than the one before.
fn snapshot(views @ [.., page]: [&Page; 3]) -> Snapshot {
    let read_slot = |index| counters(index, views.map(|view| &view.slots[index]));
    Snapshot {
        heartbeat: Some(page.heartbeat.load(Relaxed)).filter(|&beats| beats != 0),
        step: page.step_plus_one.load(Relaxed).checked_sub(1),
        busy: page.busy.load(Relaxed) != 0,
        counters: (0..page.slots.len()).filter_map(read_slot).collect(),
    }
}

fn counters(index: usize, views @ [before, during, after]: [&Slot; 3]) -> Option<Counters> {
    let sequence = load(&before.sequence);
    if sequence.is_multiple_of(2) {
        return None;
    }
    let (owner, communicator) = (load(&during.owner), load(&during.communicator));
    let (source, kind) = label::decode(load(&during.label));
    // The hook of the first release wrote no label, and no other writer uses these slots.
    let source = if index < ATOMIC_SLOTS { source } else { CounterSource::Hook };
    // Read `finished` first, so that a concurrent writer cannot make it greater than `entered`.
    let finished = total(during.finished.each_ref().map(load))?;
    let by_function = after.entered.each_ref().map(load);
    let entered = total(by_function)?;
    let synchronizing = total(Function::SYNCHRONIZING.map(|it| by_function[it as usize]))?;
    let enqueued = load(&after.enqueued).max(entered);
    let latest = latest(views, entered);
    let whole = load(&after.sequence) == sequence && finished <= entered;
    whole.then_some(Counters {
        pid: owner.try_into().ok()?,
        communicator,
        source,
        kind,
        enqueued,
        entered,
        synchronizing,
        finished,
        latest,
    })
}

fn latest([before, during, after]: [&Slot; 3], entered: u64) -> Option<Signature> {
    let before = load(&before.latest_is_for);
    let words = during.latest.each_ref().map(load);
    let after = load(&after.latest_is_for);
    (entered != 0 && [before, after] == [entered; 2]).then(|| Signature::from_words(words))
}

fn total(counts: impl IntoIterator<Item = u64>) -> Option<u64> {
    counts.into_iter().try_fold(0, u64::checked_add)
}

/// An acquiring load, in the only form that Rust allows on read-only memory.
fn load(word: &AtomicU64) -> u64 {
    let value = word.load(Relaxed);
    fence(Acquire);
    value
}
