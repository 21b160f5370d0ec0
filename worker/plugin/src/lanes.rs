//! Which slot of the page counts each of a communicator's operations.
//!
//! A lane is one such slot. The first counts collectives. The messages to or from each of the first
//! few peers have a lane of their own, under an id that the peer derives too, so that the controller
//! can see which end is behind. All other messages share a lane, which only shows that the rank waits.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use ringkeeper_page::CounterKind;

pub const MAX_LANES: usize = 16;
pub const COLLECTIVES: usize = 0;
const OTHER_MESSAGES: usize = 1;
const FIRST_PEER: usize = 2;

const UNUSED: u64 = 0;
const NO_SLOT: usize = usize::MAX;

/// The two ends of a message, by their ranks in the communicator.
#[derive(Clone, Copy)]
pub struct Route {
    pub own: u32,
    pub peer: u32,
    pub is_send: bool,
}

/// The lanes of one communicator. Only the thread that enqueues uses them.
#[derive(Default)]
pub struct Lanes([Lane; MAX_LANES]);

#[derive(Default)]
struct Lane {
    /// What the lane's id differs by from the communicator's, which is never [`UNUSED`] for messages.
    salt: AtomicU64,
    slot: AtomicUsize,
}

impl Lanes {
    pub fn reset(&self, collectives_slot: Option<usize>) {
        self.0.iter().for_each(|lane| lane.salt.store(UNUSED, Relaxed));
        self.0[COLLECTIVES].slot.store(collectives_slot.unwrap_or(NO_SLOT), Relaxed);
    }

    /// The index of a lane's slot. It is past the end of the page if the lane got none.
    pub fn slot(&self, lane: usize) -> usize {
        self.0[lane].slot.load(Relaxed)
    }

    /// The lane for a message. For a new one, `claim` is given the lane, its salt and its kind, and
    /// returns the index of the slot that it has taken.
    pub fn find(
        &self,
        Route { own, peer, is_send }: Route,
        claim: impl Fn(usize, u64, CounterKind) -> Option<usize>,
    ) -> usize {
        let open = |lane: usize, salt, kind| {
            if self.0[lane].salt.load(Relaxed) == UNUSED {
                self.0[lane].salt.store(salt, Relaxed);
                self.0[lane].slot.store(claim(lane, salt, kind).unwrap_or(NO_SLOT), Relaxed);
            }
            lane
        };
        let (pair, kind) = match is_send {
            true => (salt(own, peer), CounterKind::Sends),
            false => (salt(peer, own), CounterKind::Receives),
        };
        // A peer that got no slot keeps its lane, since counts that began late would be wrong.
        (FIRST_PEER..MAX_LANES)
            .find(|&lane| [pair, UNUSED].contains(&self.0[lane].salt.load(Relaxed)))
            .map(|lane| open(lane, pair, kind))
            .filter(|&lane| self.slot(lane) != NO_SLOT)
            .unwrap_or_else(|| open(OTHER_MESSAGES, salt(own, own), CounterKind::OtherWaits))
    }
}

/// A number that differs for each sender and receiver. The factor is odd, so it is never 0.
fn salt(sender: u32, receiver: u32) -> u64 {
    (1 << 63 | u64::from(sender) << 32 | u64::from(receiver)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
