//! What must hold. The checks see what is stored, ordered and run, and nothing inside the core.

mod progress;
mod referee;

use std::fmt;

pub(crate) use progress::{sole_leader, unsettled};
pub(crate) use referee::Referee;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Promise {
    CommitThenAct,
    NumbersAreNeverReused,
    NoSlotStartsTwice,
    AllRanksOrNone,
    NothingIsGivenTwice,
    StoppedStaysStopped,
    HarmlessFaultsRestartNothing,
    RightBlameInTime,
    RanksEndWithoutAController,
    Progress,
    NoPanic,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub promise: Promise,
    pub detail: String,
}

impl Violation {
    pub(crate) fn of(promise: Promise, detail: impl Into<String>) -> Self {
        Self { promise, detail: detail.into() }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} is broken: {}", self.promise, self.detail)
    }
}
