//! The two halves of a save: each rank uploads a shard, and rank 0 commits them together.

mod base;
mod commit;
mod packer;

pub(crate) use base::Base;
pub(crate) use commit::{Arrivals, commit};
pub(crate) use packer::Packer;
