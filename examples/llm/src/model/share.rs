//! Which part of the model a rank holds.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::Config;

pub struct Share {
    pub heads: Range<usize>,
    /// The KV heads that `heads` read. Neighbours both hold one whose group they split.
    pub kv_heads: Range<usize>,
    /// The part of `kv_heads` that no lower rank holds. These tile the whole.
    pub own_kv_heads: Range<usize>,
    /// For each of `kv_heads`, the heads that read it, counted from the first of `heads`.
    pub groups: Vec<Range<usize>>,
    pub intermediate: Range<usize>,
    pub vocabulary: Range<usize>,
}

impl Share {
    pub fn of(config: &Config, rank: usize, ranks: usize) -> Result<Self> {
        let most = config.heads.min(config.intermediate).min(config.vocabulary);
        ensure!(
            ranks <= most,
            "its {} attention heads cannot be split over {ranks} ranks; use at most {most}",
            config.heads
        );
        let heads = part(config.heads, rank, ranks);
        let group = config.heads / config.kv_heads;
        let kv_heads = heads.start / group..heads.end.div_ceil(group);
        let local = |head: usize| head.clamp(heads.start, heads.end) - heads.start;
        Ok(Self {
            groups: kv_heads.clone().map(|kv| local(kv * group)..local((kv + 1) * group)).collect(),
            own_kv_heads: heads.start.div_ceil(group)..kv_heads.end,
            intermediate: part(config.intermediate, rank, ranks),
            vocabulary: part(config.vocabulary, rank, ranks),
            heads,
            kv_heads,
        })
    }
}

/// A rank's part of `0..total`. Parts differ in length by one at most.
pub fn part(total: usize, rank: usize, ranks: usize) -> Range<usize> {
    total * rank / ranks..total * (rank + 1) / ranks
}
