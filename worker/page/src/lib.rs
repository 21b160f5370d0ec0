//! The counter page: a little shared memory that a rank writes and its node reads.
//!
//! Counting a collective takes a few atomic stores, with no system call and no allocation, and the
//! counts outlive a frozen or dead rank. A writer may stop at any instruction or scribble, so the
//! [`Reader`] never waits and trusts nothing: what it cannot read whole, it reports as unknown.
//!
//! # Layout, version 1
//!
//! The page is 32 KiB of aligned 64-bit words in the machine's byte order: a header of 32 words and
//! 127 slots of 32 words. A slot counts for one communicator of one process. Words not listed are
//! zero, and may gain a meaning without a new version.
//!
//! | header word | meaning |
//! |---|---|
//! | 0 | the bytes `RINGPAGE` |
//! | 1 | the version |
//! | 2 | the heartbeat: 0 until the first beat, then changed by each |
//! | 3 | the step plus one; 0 until the first |
//! | 4 | how many stretches of declared work are open |
//!
//! | slot word | meaning |
//! |---|---|
//! | 0 | the owner's pid; 0 if the slot is free |
//! | 1 | the sequence number: raised by one before and after the slot is used, so odd while it is |
//! | 2 | the communicator's id |
//! | 3 | the total of collectives entered that words 4 and 5 belong to; 0 while they change |
//! | 4, 5 | the latest collective, as [`Signature::to_words`] gives it |
//! | 6 | the [`CounterSource`] in bits 0 to 7, and the [`CounterKind`] in bits 8 to 15 |
//! | 7 | collectives that the host has put on the GPU's queue; 0 if the writer does not know |
//! | 8 to 19 | collectives entered, by [`Function`] |
//! | 20 to 31 | collectives finished, by [`Function`] |
//!
//! To take a slot, swap your pid into a word 0 that is zero, clear words 3 to 31, set words 2 and 6,
//! and raise word 1. To leave it, raise word 1 and clear words 6, 7 and 0. Writers that have no
//! compare-and-swap, such as pure Python, use the last 31 slots, and take turns at taking them with
//! `flock`.

#![warn(missing_docs)]

mod compat;
mod label;
mod layout;
mod reader;
mod signature;
#[cfg(test)]
mod tests;
mod writer;

pub use compat::*;
pub use label::{CounterKind, CounterSource, SlotLabel};
pub use layout::{create, create_at};
pub use reader::{Counters, Reader, Snapshot};
pub use signature::{DataType, Function, Signature};
pub use writer::{Busy, CounterSlot, Writer};

/// The name of an NCCL communicator whose owner counts for it, and which the plugin therefore skips.
pub const SELF_COUNTED: &std::ffi::CStr = c"ringkeeper";
