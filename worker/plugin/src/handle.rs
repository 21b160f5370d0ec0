//! The opaque handles that NCCL keeps for the plugin, as a `void *`.

/// A handle packs, from the low bits up: a kind, a tracker's index, and the number of one of its
/// operations.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Handle(u64);

const _: () = assert!(size_of::<Handle>() == size_of::<*const ()>());

const KIND: u64 = 0x7;
const TRACKER: u64 = 0x7f8;
const NUMBER_SHIFT: u32 = 11;

/// What a handle stands for. No kind is 0, so a null pointer is never a valid handle.
#[derive(Clone, Copy)]
pub enum Kind {
    Communicator = 1,
    /// A collective, a send or a receive.
    Operation = 2,
    /// An operation's kernel on one channel.
    Channel = 3,
    /// An operation's use of one network connection.
    Transfer = 4,
    /// An event that only the event log follows.
    Logged = 5,
}

impl Handle {
    pub fn new(kind: Kind, tracker: usize) -> Self {
        Self(kind as u64 | (tracker as u64) << TRACKER.trailing_zeros())
    }

    /// Another handle of the same tracker.
    pub fn with(self, kind: Kind, number: u64) -> Self {
        Self(kind as u64 | self.0 & TRACKER | number << NUMBER_SHIFT)
    }

    pub fn tracker(self) -> Option<usize> {
        (self.0 & KIND != 0).then_some(((self.0 & TRACKER) >> TRACKER.trailing_zeros()) as usize)
    }

    pub fn number_of(self, kind: Kind) -> Option<u64> {
        (self.0 & KIND == kind as u64).then_some(self.0 >> NUMBER_SHIFT)
    }

    pub fn bits(self) -> u64 {
        self.0
    }
}
