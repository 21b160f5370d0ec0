//! The faults, by the names that users write.

use std::str::FromStr;

use serde::Serialize;
use strum::{Display, VariantArray};

/// A fault that a drill can inject.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Display, VariantArray)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Fault {
    /// A rank is killed.
    #[default]
    Kill,
    /// A rank and all processes under it are stopped.
    Freeze,
    /// A rank is stopped for less than it takes to restart the job.
    Pause,
    /// A rank of the stress worker does not enter a collective.
    Stuck,
    /// A rank is slowed down.
    Slow,
    /// A rank of the stress worker enters another collective than its peers.
    Mismatch,
    /// A node's daemon, keepers and ranks are stopped.
    LostNode,
    /// A node's probes and its ranks' connections are dropped both ways.
    LinkCut,
    /// A node's probes and its ranks' connections are dropped as they arrive.
    OneWayCut,
    /// A node's link is cut several times, each for much less than the timeout.
    FlappingLink,
    /// The connections of a node's ranks are dropped, while its probes pass.
    WrongInterface,
    /// The leading controller is killed.
    KillController,
    /// The job's gateway is killed.
    KillGateway,
    /// The leading controller cannot reach etcd for longer than its lease.
    EtcdDown,
    /// The checkpoint store is out of reach for at least two saves.
    StoreDown,
    /// A rank's shard of the newest checkpoint is damaged, and the rank is killed.
    CorruptCheckpoint,
    /// Two ranks are killed together.
    TwoAtOnce,
    /// A rank is killed, and then its replacement before the job runs again.
    DuringRecovery,
}

impl Fault {
    /// Every fault, in the order in which a drill injects them by default.
    pub const ALL: [Self; 18] = *Self::VARIANTS.as_array().expect("all are counted");
}

impl FromStr for Fault {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|fault| fault.to_string() == name.trim());
        found.ok_or_else(|| {
            format!("the faults are {}", Self::ALL.map(|it| it.to_string()).join(", "))
        })
    }
}
