//! The faults, by the names that users write.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    Kill,
    Freeze,
    Pause,
    Stuck,
    Slow,
    Mismatch,
    LostNode,
    LinkCut,
    OneWayCut,
    FlappingLink,
    WrongInterface,
    KillController,
    KillGateway,
    EtcdDown,
    StoreDown,
    CorruptCheckpoint,
    TwoAtOnce,
    DuringRecovery,
}

impl Fault {
    pub const ALL: [Self; 18] = [
        Self::Kill,
        Self::Freeze,
        Self::Pause,
        Self::Stuck,
        Self::Slow,
        Self::Mismatch,
        Self::LostNode,
        Self::LinkCut,
        Self::OneWayCut,
        Self::FlappingLink,
        Self::WrongInterface,
        Self::KillController,
        Self::KillGateway,
        Self::EtcdDown,
        Self::StoreDown,
        Self::CorruptCheckpoint,
        Self::TwoAtOnce,
        Self::DuringRecovery,
    ];
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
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
