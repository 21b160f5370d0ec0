//! Who decides.

use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// One controller's time as leader. The first is 1, and each is higher than the last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Term(pub u64);

impl Term {
    pub(super) fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A controller that is willing to lead.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Candidate {
    /// Unique in the cluster.
    pub machine: String,
    /// Where other machines reach it.
    pub address: Option<SocketAddr>,
    pub pid: u32,
}

/// What a candidate last knew. While the store is away, only `trouble` changes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Leadership {
    /// Absent until the store has answered.
    pub leader: Option<Candidate>,
    pub term: Term,
    pub is_ours: bool,
    /// The controllers that hold a lease, by machine.
    pub members: Vec<Candidate>,
    /// Why the rest may be out of date.
    pub trouble: Option<String>,
}

impl Leadership {
    /// The term to commit in, if we lead.
    pub fn our_term(&self) -> Option<Term> {
        self.is_ours.then_some(self.term)
    }
}
