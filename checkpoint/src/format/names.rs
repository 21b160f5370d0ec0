//! Object names. A name that does not parse is somebody else's file, and is never touched.
//!
//! Shards and packs carry their writer's generation, so a stale writer overwrites nothing.

use std::fmt;

use serde::{Deserialize, Serialize};

pub(crate) const LOG: &str = "log";
pub(crate) const SHARDS: &str = "shards";
pub(crate) const PACKS: &str = "packs";
pub(crate) const PINS: &str = "pins";
pub(crate) const LATEST: &str = "ringkeeper-latest.json";

pub(crate) fn entry_name(number: u64) -> String {
    format!("{LOG}/{number:020}.json")
}

pub(crate) fn entry_number(name: &str) -> Option<u64> {
    let [number] = numbers(name, LOG, ".json")?;
    (entry_name(number) == name && number < u64::MAX / 2).then_some(number)
}

pub(crate) fn pin_name(token: super::Digest) -> String {
    format!("{PINS}/{token}.pin")
}

pub(crate) fn is_pin(name: &str) -> bool {
    stem(name, PINS, ".pin").is_some_and(|token| token.len() == 32)
}

/// One rank's part of one save.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ShardId {
    pub generation: u64,
    pub save: u64,
    pub rank: usize,
}

impl ShardId {
    pub fn parse(name: &str) -> Option<Self> {
        numbers(name, SHARDS, ".json").map(Self::from)
    }

    /// The empty object by which a rank says that this save will never be committed.
    pub fn failure_name(self) -> String {
        format!("{SHARDS}/{}-{}-{}.failed", self.generation, self.save, self.rank)
    }

    pub fn parse_failure(name: &str) -> Option<Self> {
        numbers(name, SHARDS, ".failed").map(Self::from)
    }
}

impl From<[u64; 3]> for ShardId {
    fn from([generation, save, rank]: [u64; 3]) -> Self {
        Self { generation, save, rank: rank as usize }
    }
}

impl fmt::Display for ShardId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{SHARDS}/{}-{}-{}.json", self.generation, self.save, self.rank)
    }
}

/// One object of chunks, named for the shard that first wrote them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct PackId {
    pub shard: ShardId,
    pub index: u64,
}

impl PackId {
    pub fn parse(name: &str) -> Option<Self> {
        let [shard @ .., index] = numbers::<4>(name, PACKS, ".pack")?;
        Some(Self { shard: shard.into(), index })
    }
}

impl fmt::Display for PackId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ShardId { generation, save, rank } = self.shard;
        write!(f, "{PACKS}/{generation}-{save}-{rank}-{}.pack", self.index)
    }
}

impl From<PackId> for String {
    fn from(id: PackId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for PackId {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        Self::parse(&name).ok_or("not the name of a pack")
    }
}

fn stem<'a>(name: &'a str, folder: &str, extension: &str) -> Option<&'a str> {
    name.strip_prefix(folder)?.strip_prefix('/')?.strip_suffix(extension)
}

fn numbers<const N: usize>(name: &str, folder: &str, extension: &str) -> Option<[u64; N]> {
    let numbers = stem(name, folder, extension)?.split('-').map(|number| number.parse().ok());
    numbers.collect::<Option<Vec<u64>>>()?.try_into().ok()
}
