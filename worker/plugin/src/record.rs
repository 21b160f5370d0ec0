//! What is known of one operation: a collective, a send or a receive.
//!
//! The program's thread fills a record in. After that, each word has one writer: the thread that
//! reports kernels, or the one that reports transfers. Up to NCCL 2.30 those are the same thread.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, AtomicU64};

use ringkeeper_page::Signature;

/// An operation that NCCL has put on a stream.
pub struct Operation {
    /// Which of the communicator's slots counts it.
    pub lane: usize,
    /// The number of the kernel launch that it is part of.
    pub launch: u64,
    /// The words of a collective's signature.
    pub signature: [u64; 2],
    /// How many channels the kernel uses, or 0 if NCCL does not say.
    pub channels: u8,
    /// Whether NCCL reports the end of each of its transfers.
    pub reports_transfers: bool,
}

#[derive(Default)]
pub struct Record {
    number: AtomicU64,
    launch: AtomicU64,
    signature: [AtomicU64; 2],
    lane: AtomicU8,
    channels: AtomicU8,
    follows_receives: AtomicBool,
    follows_sends: AtomicBool,
    channels_started: AtomicU16,
    channels_open: AtomicU16,
    transfers_started: AtomicU16,
    transfers_stopped: AtomicU16,
}

impl Record {
    #[inline]
    pub fn fill(&self, number: u64, operation: &Operation) {
        self.launch.store(operation.launch, Relaxed);
        for (word, value) in self.signature.iter().zip(operation.signature) {
            word.store(value, Relaxed);
        }
        self.lane.store(operation.lane as u8, Relaxed);
        self.channels.store(operation.channels, Relaxed);
        self.follows_receives.store(operation.reports_transfers, Relaxed);
        self.follows_sends.store(operation.reports_transfers, Relaxed);
        self.channels_started.store(0, Relaxed);
        self.channels_open.store(0, Relaxed);
        self.transfers_started.store(0, Relaxed);
        self.transfers_stopped.store(0, Relaxed);
        self.number.store(number, Release);
    }

    pub fn is_for(&self, number: u64) -> bool {
        self.number.load(Acquire) == number
    }

    pub fn lane(&self) -> usize {
        self.lane.load(Relaxed).into()
    }

    pub fn launch(&self) -> u64 {
        self.launch.load(Relaxed)
    }

    pub fn signature(&self) -> Signature {
        Signature::from_words(self.signature.each_ref().map(|word| word.load(Relaxed)))
    }

    /// Returns whether this is the first channel to start.
    pub fn start_channel(&self) -> bool {
        increment(&self.channels_started) == 1
    }

    /// Returns whether the end of a channel that has just started is followed. It is not if the
    /// operation has transfers, whose ends say the same and are never reported early.
    pub fn follow_channel(&self) -> bool {
        let is_followed = !self.has_transfers();
        if is_followed {
            increment(&self.channels_open);
        }
        is_followed
    }

    /// Returns whether the kernel has now ended.
    pub fn stop_channel(&self) -> bool {
        self.channels_open.store(self.channels_open.load(Relaxed).wrapping_sub(1), Relaxed);
        self.has_kernel_ended()
    }

    /// Returns whether the transfer is followed. Once a receive is, sends are not: a rank that has
    /// all its data waits for nobody, and each transfer that is followed costs two more calls.
    pub fn start_transfer(&self, is_send: bool) -> bool {
        let is_followed = if is_send { &self.follows_sends } else { &self.follows_receives };
        if !is_followed.load(Relaxed) {
            return false;
        }
        self.follows_sends.store(is_send, Relaxed);
        increment(&self.transfers_started);
        true
    }

    /// Returns whether no transfer is left open.
    pub fn stop_transfer(&self) -> bool {
        increment(&self.transfers_stopped) == self.transfers_started.load(Relaxed)
    }

    pub fn has_transfers(&self) -> bool {
        self.transfers_started.load(Relaxed) != 0
    }

    pub fn has_open_transfers(&self) -> bool {
        self.transfers_stopped.load(Relaxed) != self.transfers_started.load(Relaxed)
    }

    pub fn has_finished(&self) -> bool {
        self.has_kernel_ended() && !self.has_open_transfers()
    }

    /// If NCCL gave no count of channels, those that have started stand for all.
    fn has_kernel_ended(&self) -> bool {
        let expected = || if self.has_transfers() { 1 } else { self.channels.load(Relaxed).max(1) };
        self.channels_open.load(Relaxed) == 0
            && self.channels_started.load(Relaxed) >= expected().into()
    }
}

/// A count has a single writer, so this needs no locked instruction.
fn increment(count: &AtomicU16) -> u16 {
    let raised = count.load(Relaxed).wrapping_add(1);
    count.store(raised, Relaxed);
    raised
}
