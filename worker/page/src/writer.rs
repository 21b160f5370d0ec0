//! Writes the counter page, for the rank.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use memmap2::MmapRaw;

use crate::layout::{ATOMIC_SLOTS, FIRST_PEER_SLOT, Mapped, Slot};
use crate::{CounterKind, CounterSource, Function, Signature, SlotLabel, label};

/// Writes a page, from any thread. Clones are cheap.
#[derive(Clone, Debug)]
pub struct Writer(Arc<Mapped>);

impl Writer {
    /// Maps the page at `path`. Fails if the file is not a page of this version.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        Ok(Self(Arc::new(Mapped::new(MmapRaw::map_raw(&file)?)?)))
    }

    /// Updates the heartbeat. After the first beat, a heartbeat that stops counts as a frozen rank.
    pub fn beat(&self) {
        self.0.heartbeat.fetch_add(1, Relaxed);
    }

    /// Reports the step that the job has reached.
    pub fn step(&self, step: u64) {
        self.0.step_plus_one.store(step.saturating_add(1), Relaxed);
    }

    /// Declares long work outside collectives, for as long as the guard lives.
    pub fn busy(&self) -> Busy {
        self.0.busy.fetch_add(1, Relaxed);
        Busy(self.clone())
    }

    /// Claims a slot in which to count a communicator's collectives. `None` if all 96 are taken.
    pub fn claim_slot(&self, communicator: u64) -> Option<CounterSlot> {
        let (source, kind) = (CounterSource::Sdk, CounterKind::Collectives);
        self.claim_labelled(SlotLabel { pid: std::process::id(), communicator, source, kind })
    }

    /// Claims a slot of any kind, without a system call. The sends and receives of single peers get
    /// at most 32 of the 96 slots.
    pub fn claim_labelled(&self, label: SlotLabel) -> Option<CounterSlot> {
        let SlotLabel { pid, communicator, source, kind } = label;
        let is_for_a_peer = matches!(kind, CounterKind::Sends | CounterKind::Receives);
        let first = if is_for_a_peer { FIRST_PEER_SLOT } else { 0 };
        let take =
            |slot: &Slot| slot.owner.compare_exchange(0, pid.into(), Acquire, Relaxed).is_ok();
        let index = first + self.0.slots[first..ATOMIC_SLOTS].iter().position(take)?;
        let slot = &self.0.slots[index];
        for word in
            slot.entered.iter().chain(&slot.finished).chain([&slot.latest_is_for, &slot.enqueued])
        {
            word.store(0, Release);
        }
        slot.communicator.store(communicator, Release);
        slot.label.store(label::encode(source, kind), Release);
        slot.sequence.fetch_or(1, Release);
        Some(CounterSlot { page: self.clone(), index, entered: 0 })
    }

    /// Counts a collective as put on the GPU's queue, in the slot of this [`CounterSlot::index`].
    /// One thread may do so while another counts the slot's collectives as entered and finished.
    #[inline]
    pub fn enqueue(&self, index: usize) {
        if let Some(slot) = self.0.slots.get(index) {
            increment(&slot.enqueued);
        }
    }
}

/// Keeps a rank marked as busy until it is dropped.
#[derive(Debug)]
#[must_use = "the rank is busy only while this guard lives"]
pub struct Busy(Writer);

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.0.busy.fetch_sub(1, Relaxed);
    }
}

/// The counters of one communicator. Dropping it frees their slot.
#[derive(Debug)]
pub struct CounterSlot {
    page: Writer,
    index: usize,
    entered: u64,
}

impl CounterSlot {
    /// Counts a collective as entered, and records it as the latest.
    #[inline]
    pub fn enter(&mut self, collective: Signature) {
        self.entered += 1;
        let slot = self.slot();
        slot.latest_is_for.store(0, Release);
        for (word, value) in slot.latest.iter().zip(collective.to_words()) {
            word.store(value, Release);
        }
        slot.latest_is_for.store(self.entered, Release);
        increment(&slot.entered[collective.column()]);
    }

    /// Counts a collective as finished. Call it only for one that was entered and has succeeded.
    #[inline]
    pub fn finish(&mut self, collective: Signature) {
        increment(&self.slot().finished[collective.column()]);
    }

    /// Counts a message as entered. It has no signature, since its two ends need not agree on one.
    pub fn enter_message(&mut self) {
        increment(&self.slot().entered[Function::Other as usize]);
    }

    /// Counts a message as finished.
    pub fn finish_message(&mut self) {
        increment(&self.slot().finished[Function::Other as usize]);
    }

    /// The slot's place on the page, for [`Writer::enqueue`].
    pub fn index(&self) -> usize {
        self.index
    }

    /// Hides the counts from readers for good. The slot stays taken until it is dropped.
    pub fn withdraw(&mut self) {
        let sequence = &self.slot().sequence;
        if !sequence.load(Relaxed).is_multiple_of(2) {
            increment(sequence);
        }
    }

    #[inline]
    fn slot(&self) -> &Slot {
        &self.page.0.slots[self.index]
    }
}

impl Drop for CounterSlot {
    fn drop(&mut self) {
        self.withdraw();
        // The SDK of the first release may take the slot next, and does not clear the first two.
        let slot = self.slot();
        for word in [&slot.label, &slot.enqueued, &slot.owner] {
            word.store(0, Release);
        }
    }
}

/// Adds one to a counter. A slot has a single writer, so this needs no locked instruction.
#[inline]
fn increment(count: &AtomicU64) {
    count.store(count.load(Relaxed).wrapping_add(1), Release);
}
