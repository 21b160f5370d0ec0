//! The job file, and what it asks for once it is read.

mod error;
mod file;
mod serve;
mod table;
mod template;

use std::collections::BTreeMap;
use std::time::Duration;

pub use error::SpecError;
pub use file::{JobFile, LARGEST_FILE, Setting, decode};
use serde::{Deserialize, Serialize};
pub use serve::*;
pub use template::{Placeholder, Template};

/// A job with its variables filled in and every default applied.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobSpec {
    pub name: String,
    /// The job file's folder, in which its commands run.
    pub folder: String,
    pub command: Vec<Template>,
    /// Empty if there is nothing to prepare.
    pub prepare: Vec<Template>,
    /// The numbers of nodes that it can run on, ascending.
    pub nodes: Vec<u32>,
    pub ranks_per_node: u32,
    /// 0 leaves GPUs to the program, and reserves none.
    pub gpus_per_rank: u32,
    pub topology: Topology,
    pub intent: Intent,
    pub env: BTreeMap<String, Template>,
    pub timeouts: Timeouts,
    pub restart_budget: u32,
    /// An absolute path or a URL.
    pub checkpoint_store: String,
    pub serve: Option<Serve>,
}

/// Which of a job's nodes talk to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Topology {
    Mesh,
    /// Only neighbours, so the nodes can be reordered around a dead link.
    Ring,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Intent {
    Inference,
    Training,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timeouts {
    pub silent: Duration,
    pub collective: Duration,
    pub busy: Duration,
    pub startup: Duration,
    /// From SIGTERM to SIGKILL when a job is taken down.
    pub stop: Duration,
}

/// A file name for any text: readable, and different for different texts.
pub(crate) fn file_name(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    let plain: String = text.chars().map(|c| if is_plain(c) { c } else { '_' }).take(48).collect();
    if plain == text {
        return plain;
    }
    // FNV-1a. Stored checkpoints are found by this name, so it must never change.
    let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    format!("{plain}.{:016x}", text.bytes().fold(0xcbf2_9ce4_8422_2325, mix))
}
