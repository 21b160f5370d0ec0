//! Writing: the ranks claim the store, each uploads a shard, and rank 0 commits them together.

mod base;
mod claim;
mod commit;
mod packer;

pub(crate) use base::Base;
pub(crate) use claim::Claim;
pub(crate) use commit::{Arrivals, commit};
pub(crate) use packer::{Extent, Packer};
