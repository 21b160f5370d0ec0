//! Tracks one communicator's operations from being enqueued to having finished, and counts them on
//! the page.
//!
//! The program's thread enqueues, and NCCL's own threads report kernels and transfers. They take the
//! lock only when an operation is first entered or may have finished, and for a peer's first message.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use ringkeeper_page::{CounterKind, CounterSlot, CounterSource, Signature, SlotLabel, Writer};
use spin::mutex::SpinMutex;

use crate::lanes::{COLLECTIVES, Lanes, MAX_LANES, Route};
use crate::record::{Operation, Record};

/// How many operations may be unfinished. Past that, the communicator is no longer counted.
pub const MAX_UNFINISHED: u64 = 4096;

/// A ring buffer of one communicator's unfinished operations.
pub struct Tracker {
    page: &'static Writer,
    claimed: AtomicBool,
    identified: AtomicBool,
    launches: AtomicU64,
    /// The newest operation's number. They start at 1, and go on across communicators.
    newest: AtomicU64,
    records: Box<[Record; MAX_UNFINISHED as usize]>,
    lanes: Lanes,
    /// It is held for nanoseconds, and sleeping on it would be a system call.
    progress: SpinMutex<Progress>,
}

/// What the page has been told.
#[derive(Default)]
struct Progress {
    /// The communicator's id, while it is being counted.
    communicator: Option<u64>,
    slots: [Option<CounterSlot>; MAX_LANES],
    /// The numbers of the last operations counted.
    entered: u64,
    finished: u64,
    /// The newest launch of which an operation has finished, and of which one did over the network.
    finished_launch: u64,
    transferred_launch: u64,
}

impl Tracker {
    pub fn new(page: &'static Writer) -> Self {
        // Build the records on the heap, since the host program's stack may be small.
        let records: Box<[_]> = (0..MAX_UNFINISHED).map(|_| Record::default()).collect();
        let Ok(records) = records.try_into() else { unreachable!("there are that many") };
        let (claimed, identified, launches, newest, lanes, progress) = Default::default();
        Self { page, claimed, identified, launches, newest, records, lanes, progress }
    }

    /// Reserves this tracker for a new communicator. False if it is in use.
    pub fn claim(&self) -> bool {
        !self.claimed.swap(true, Acquire)
    }

    /// Takes a slot of the page, the first time that it is called after a claim.
    pub fn identify(&self, communicator: u64) {
        if !self.identified.load(Relaxed) {
            self.identified.store(true, Relaxed);
            let (communicator, before) = (Some(communicator), self.newest.load(Relaxed));
            *self.progress.lock() =
                Progress { communicator, entered: before, finished: before, ..Progress::default() };
            self.lanes.reset(self.claim_slot(COLLECTIVES, 0, CounterKind::Collectives));
        }
    }

    fn claim_slot(&self, lane: usize, salt: u64, kind: CounterKind) -> Option<usize> {
        let mut progress = self.progress.lock();
        let (communicator, source) = (progress.communicator? ^ salt, CounterSource::Plugin);
        let label = SlotLabel { pid: crate::pid(), communicator, source, kind };
        Some(progress.slots[lane].insert(self.page.claim_labelled(label)?).index())
    }

    pub fn release(&self) {
        self.lanes.reset(None);
        *self.progress.lock() = Progress::default();
        self.identified.store(false, Relaxed);
        self.claimed.store(false, Release);
    }

    pub fn launched(&self) {
        self.launches.store(self.launches.load(Relaxed) + 1, Relaxed);
    }

    #[inline]
    pub fn enqueue_collective(
        &self,
        call: Signature,
        channels: u8,
        reports_transfers: bool,
    ) -> u64 {
        let (launch, signature) = (self.launches.load(Relaxed), call.to_words());
        self.enqueue(Operation {
            lane: COLLECTIVES,
            launch,
            signature,
            channels,
            reports_transfers,
        })
    }

    pub fn enqueue_message(&self, route: Route) -> u64 {
        let lane = self.lanes.find(route, |lane, salt, kind| self.claim_slot(lane, salt, kind));
        let launch = self.launches.load(Relaxed);
        let (signature, channels) = Default::default();
        self.enqueue(Operation { lane, launch, signature, channels, reports_transfers: true })
    }

    #[inline]
    fn enqueue(&self, operation: Operation) -> u64 {
        let number = self.newest.load(Relaxed) + 1;
        self.newest.store(number, Relaxed);
        self.records[(number % MAX_UNFINISHED) as usize].fill(number, &operation);
        self.page.enqueue(self.lanes.slot(operation.lane));
        number
    }

    /// Returns whether the end of the channel is of interest.
    #[inline(always)]
    pub fn channel_started(&self, number: u64) -> bool {
        let record = self.record(number);
        let is_followed = record.is_some_and(Record::follow_channel);
        if record.is_none_or(Record::start_channel) {
            self.advance(number, Self::enter);
        }
        is_followed
    }

    #[inline]
    pub fn channel_stopped(&self, number: u64) {
        if self.record(number).is_none_or(Record::stop_channel) {
            self.advance(number, Self::finish);
        }
    }

    /// Returns whether the end of the transfer is of interest.
    #[inline]
    pub fn transfer_started(&self, number: u64, is_send: bool) -> bool {
        self.record(number).is_some_and(|record| record.start_transfer(is_send))
    }

    #[inline]
    pub fn transfer_stopped(&self, number: u64) {
        if self.record(number).is_none_or(Record::stop_transfer) {
            self.advance(number, Self::finish);
        }
    }

    /// Counts an operation as entered, and every earlier one too. Operations that share a kernel
    /// start in any order, and all ranks must count them in the order in which they were enqueued.
    fn enter(&self, number: u64, progress: &mut Progress) -> Option<()> {
        while progress.entered < number {
            progress.entered += 1;
            let next = self.record(progress.entered)?;
            match (next.lane(), &mut progress.slots[next.lane()]) {
                (COLLECTIVES, Some(slot)) => slot.enter(next.signature()),
                (_, Some(slot)) => slot.enter_message(),
                (_, None) => {}
            }
        }
        // Its transfers may have ended before its kernel's start was reported.
        self.finish(number, progress)
    }

    /// Counts operations as finished, in order, if this one now has. Its kernel and its transfers
    /// may end on two threads at once, and the second to take the lock sees both.
    fn finish(&self, number: u64, progress: &mut Progress) -> Option<()> {
        if number <= progress.finished {
            return Some(());
        }
        let record = self.record(number)?;
        if !record.has_finished() {
            return Some(());
        }
        progress.finished_launch = progress.finished_launch.max(record.launch());
        if record.has_transfers() {
            progress.transferred_launch = progress.transferred_launch.max(record.launch());
        }
        while progress.finished < progress.entered {
            let next = self.record(progress.finished + 1)?;
            if !next.has_finished() && !progress.has_passed(next) {
                break;
            }
            progress.finished += 1;
            match (next.lane(), &mut progress.slots[next.lane()]) {
                (COLLECTIVES, Some(slot)) => slot.finish(next.signature()),
                (_, Some(slot)) => slot.finish_message(),
                (_, None) => {}
            }
        }
        Some(())
    }

    /// Runs `step` under the lock. If it finds a record overwritten, counting ends for good, since
    /// no counters are better than wrong ones.
    #[inline(never)]
    fn advance(&self, number: u64, step: impl FnOnce(&Self, u64, &mut Progress) -> Option<()>) {
        let mut progress = self.progress.lock();
        if progress.communicator.is_some() && step(self, number, &mut progress).is_none() {
            progress.communicator = None;
            // The slots stay taken, because the program's thread goes on counting what it enqueues.
            progress.slots.iter_mut().flatten().for_each(CounterSlot::withdraw);
        }
    }

    /// The record of an operation, or `None` once a newer one has overwritten it.
    fn record(&self, number: u64) -> Option<&Record> {
        Some(&self.records[(number % MAX_UNFINISHED) as usize]).filter(|it| it.is_for(number))
    }
}

impl Progress {
    /// Whether an operation whose end NCCL has not reported must be over, because a later launch is.
    /// A later kernel's end may be reported early, so only a later transfer ends an open one.
    fn has_passed(&self, record: &Record) -> bool {
        let launch = if record.has_open_transfers() {
            self.transferred_launch
        } else {
            self.finished_launch
        };
        record.launch() < launch
    }
}
