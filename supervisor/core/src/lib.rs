//! Job files, verdicts and recovery plans, as a pure state machine.
//!
//! [`Cluster`] is handed the time and what was observed. It answers with a [`Commit`], and its
//! [`Orders`] follow a decision only once the store has taken it.
//! Invariant: no clock, file, socket, task or generated type in here.

#![warn(missing_docs)]

mod abilities;
mod cluster;
mod compat;
mod ids;
mod incident;
mod jitter;
mod job;
mod lifecycle;
mod members;
mod nodes;
mod offline_watchdog;
mod orders;
mod placement;
mod restart_budget;
pub mod signal;
pub mod spec;
mod start_phases;
mod status;
mod straggler;
mod time;
mod transport;
mod verdict;

pub use abilities::{Ability, NodeSoftware};
pub use cluster::{Cluster, Command, Commit, Input, StoredState, SubmitError, Submitted};
pub use compat::*;
pub use ids::{Epoch, NodeName, Part, Rank, RunId, Slot};
pub use incident::{Child, Culprit, Incident, IncidentOutcome, Kind};
pub use job::{Job, Origin, Outcome, Owner, Phase};
pub use members::Member;
pub use offline_watchdog::{OfflineWatchdog, PeerHealth, RankHealth};
pub use orders::{Launch, Orders, Ring, Route};
pub use restart_budget::{
    DEFAULT_RESTART_BUDGET, MAX_ALIKE_ATTEMPTS, RESTART_PROGRESS_MARGIN, START_COLLECTIVES,
    START_DURATION, UNLIMITED_RESTART_BUDGET,
};
pub use start_phases::{PhaseTime, StartPhase, StartProgress, StartSignals};
pub use status::{JobState, JobStatus, NodeState, NodeStatus, RankState, RankStatus, SignalSource};
/// Provides `iter()` on the enums of states and kinds.
pub use strum::IntoEnumIterator;
pub use time::{MAX_CLOCK_STEP, Now, Short, WallTime};
pub use verdict::RasQuery;
