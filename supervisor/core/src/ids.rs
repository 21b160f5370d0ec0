//! Names and numbers, kept apart by type.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$attribute:meta])* $name:ident($inner:ty)) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

id! {
    /// One submission of a job, through all its epochs.
    #[derive(Copy)]
    RunId(u64)
}
id! {
    /// One formation of a run's ring. Raised, durably, before any order for the next leaves.
    #[derive(Copy)]
    Epoch(u64)
}
id! {
    #[derive(Copy)]
    Rank(u32)
}
id! {
    NodeName(String)
}

/// One process that is, or was, wanted. A node starts each at most once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot {
    pub run: RunId,
    pub part: Part,
    /// Tells a process from the one it replaces. For a rank, the epoch that it was launched in.
    pub launch: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Prepare,
    Gateway,
    Rank(Rank),
    BeforeLaunch,
}
