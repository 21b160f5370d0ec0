//! What a slot counts, and who counts it.

/// The part of Ringkeeper that writes a slot. The numbers are part of the page's layout.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CounterSource {
    /// The SDK or the plugin of the first release, which did not say, or a newer kind of writer.
    #[default]
    Unknown = 0,
    /// The Rust SDK's communicator.
    Sdk = 1,
    /// The NCCL plugin, which counts what the GPU does.
    Plugin = 2,
    /// The Python hook, which counts what the host has asked for.
    Hook = 3,
}

/// What a slot counts. The numbers are part of the page's layout.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CounterKind {
    /// The collectives of a communicator.
    #[default]
    Collectives = 0,
    /// The messages sent to one peer, which counts its receives under the same id.
    Sends = 1,
    /// The messages received from one peer, which counts its sends under the same id.
    Receives = 2,
    /// Messages and other waits for no known peer, under an id that no other process uses.
    OtherWaits = 3,
}

/// Everything about a slot that stays the same while it is in use.
#[derive(Clone, Copy, Debug)]
pub struct SlotLabel {
    /// The id of the writing process.
    pub pid: u32,
    /// The id that the slot shares with those of its peers.
    pub communicator: u64,
    /// Who writes the slot.
    pub source: CounterSource,
    /// What it counts.
    pub kind: CounterKind,
}

pub(crate) fn encode(source: CounterSource, kind: CounterKind) -> u64 {
    source as u64 | (kind as u64) << 8
}

pub(crate) fn decode(word: u64) -> (CounterSource, CounterKind) {
    let source = match word as u8 {
        1 => CounterSource::Sdk,
        2 => CounterSource::Plugin,
        3 => CounterSource::Hook,
        _ => CounterSource::Unknown,
    };
    let kind = match (word >> 8) as u8 {
        0 => CounterKind::Collectives,
        1 => CounterKind::Sends,
        2 => CounterKind::Receives,
        _ => CounterKind::OtherWaits,
    };
    (source, kind)
}
