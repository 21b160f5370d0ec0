//! The invariants. The checks see what is stored, ordered and run, and nothing inside the core.

mod liveness;
mod safety;

use std::fmt;

pub(crate) use liveness::{sole_leader, unsettled};
pub(crate) use safety::SafetyChecker;

/// A property that no run may break.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invariant {
    /// No order starts anything that the store does not hold.
    CommitThenAct,
    /// No epoch, run or incident number is used twice.
    NumbersAreNeverReused,
    /// No node starts a slot a second time.
    NoSlotStartsTwice,
    /// A job has all the ranks of an allowed size, or none.
    AllRanksOrNone,
    /// No GPU or port is given to two jobs.
    NothingIsGivenTwice,
    /// A job that was stored as over stays so.
    StoppedStaysStopped,
    /// Jitter and trouble with controllers end no rank.
    HarmlessFaultsRestartNothing,
    /// A single fault gets one incident, with the right culprits, within its timeout.
    RightBlameInTime,
    /// A fault that can clear restarts its job when the patience runs out, and not before.
    RestartsWaitForPatience,
    /// A persistent rank is replaced only for a fault of its own, and never beside an old engine.
    PersistentRanksPersist,
    /// An incident's outage begins no later than its fault.
    OutagesAreWhole,
    /// With no controller, broken rings end and whole ones go on.
    RanksEndWithoutAController,
    /// Once the faults have healed, every job comes to rest in the state that it should have.
    Progress,
    /// Neither the core nor the model panics.
    NoPanic,
}

/// A broken invariant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// Which invariant was broken.
    pub invariant: Invariant,
    /// What was observed.
    pub detail: String,
}

impl Violation {
    pub(crate) fn of(invariant: Invariant, detail: impl Into<String>) -> Self {
        Self { invariant, detail: detail.into() }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} is broken: {}", self.invariant, self.detail)
    }
}
