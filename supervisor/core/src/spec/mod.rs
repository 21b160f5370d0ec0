//! The job file, and what it asks for once it is read.

mod container;
mod error;
mod file;
mod idle;
mod parking;
mod patience;
mod performance;
mod role;
mod serve;
mod template;
mod toml_reader;

use std::collections::BTreeMap;
use std::time::Duration;

pub use container::{Container, ContainerOptions, Mount};
pub use error::SpecError;
pub use file::{FileContext, JobFile, MAX_FILE_BYTES, decode};
pub use idle::IdleTimeout;
pub use parking::{Parking, loads_python_hook};
pub use patience::Patience;
pub use performance::*;
pub(crate) use role::RankPosition;
pub use role::{Role, RoleNodes};
use serde::{Deserialize, Serialize};
pub use serve::*;
pub use template::{Local, Placeholder, Template};

use crate::NodeName;
pub use crate::compat::in_spec::*;

/// Starts the name of each job that Ringkeeper submits for itself, such as `baseline`'s.
pub const SYSTEM_JOB_PREFIX: &str = "errand: ";
/// The variable that `nccl.require_rdma` sets, and the value that forbids NCCL to use sockets.
const NCCL_NET: &str = "NCCL_NET";
const RDMA_ONLY: &str = "IB";

/// A job with its variables filled in and every default applied.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobSpec {
    /// The job's name. One job of a name runs at a time.
    pub name: String,
    /// The job file's folder, in which its commands run.
    pub folder: String,
    /// What each rank runs. In a job with roles, this is the last role's command.
    pub command: Vec<Template>,
    /// The command that runs once on each node before the first launch there. Empty if there is
    /// none.
    pub prepare: Vec<Template>,
    /// The numbers of nodes that the job can run on, ascending.
    pub nodes: Vec<u32>,
    /// How many ranks of each role run on a node.
    pub ranks_per_node: u32,
    /// How many GPUs are reserved for each rank. 0 leaves GPUs to the program, and reserves none.
    pub gpus_per_rank: u32,
    /// Which nodes talk to each other.
    pub topology: Topology,
    /// What the job is for.
    pub intent: Intent,
    /// The variables that are added to the environment of ranks and setup commands.
    pub env: BTreeMap<String, Template>,
    /// How long each kind of wait may last.
    pub timeouts: Timeouts,
    /// How many restarts in a row may make no progress, or [`crate::UNLIMITED_RESTART_BUDGET`].
    pub restart_budget: u32,
    /// How long a fault that can clear may last. `None` in a job that release 0.1.0 stored, which
    /// restarts at the verdict.
    pub patience: Option<Patience>,
    /// Where checkpoints are kept, as an absolute path or a URL.
    pub checkpoint_store: String,
    /// The gateway's settings, if the job serves.
    pub serve: Option<Serve>,
    /// The gateway's further settings.
    #[serde(default)]
    pub serve_options: ServeOptions,
    /// The roles, in the order in which they start. Empty for a job of one command.
    #[serde(default)]
    pub roles: Vec<Role>,
    /// The command that runs on a node each time ranks are about to start there. May be empty.
    #[serde(default)]
    pub before_launch: Vec<Template>,
    /// The only nodes that the job may use, in order of preference. Empty for any.
    #[serde(default)]
    pub on: Vec<NodeName>,
    /// The container that each rank runs in, if any.
    pub container: Option<Container>,
    /// The container's further settings.
    #[serde(default)]
    pub container_options: ContainerOptions,
    /// The bandwidth check and the tuning.
    #[serde(default)]
    pub performance: Performance,
    /// A node ends the job's ranks once it has fewer bytes than this available.
    #[serde(default)]
    pub memory_floor: u64,
    /// Whether the NCCL profiler plugin is kept out of the ranks.
    #[serde(default)]
    pub is_plugin_off: bool,
    /// Whether NCCL's RAS is never asked about the job.
    #[serde(default)]
    pub is_ras_off: bool,
    /// Whether each rank's replacement is started ahead of the fault.
    #[serde(default)]
    pub restarts_warm: bool,
    /// A limit on the restarts of the whole run, whatever its progress. It replaces both budgets.
    pub restart_limit: Option<u32>,
    /// The restart budget for a program that exits with an error before it has ever made progress.
    pub start_budget: Option<u32>,
    /// Whether ranks that restart on the same nodes are told not to call the model hub.
    #[serde(default)]
    pub restarts_offline: bool,
    /// Whether a straggler is replaced and its node quarantined.
    #[serde(default)]
    pub evicts_stragglers: bool,
}

impl JobSpec {
    /// Whether one of Ringkeeper's own commands submitted the job, and not a user.
    pub fn is_system_job(&self) -> bool {
        self.name.starts_with(SYSTEM_JOB_PREFIX)
    }

    /// Whether NCCL must fail rather than fall back to sockets, by `nccl.require_rdma` or `[env]`.
    pub fn requires_rdma(&self) -> bool {
        let network = self.env.get(NCCL_NET).and_then(Template::literal);
        network.is_some_and(|network| network.eq_ignore_ascii_case(RDMA_ONLY))
    }
}

/// Which of a job's nodes talk to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Topology {
    /// Every node talks to every other.
    Mesh,
    /// Only neighbours talk, so the nodes can be reordered around a dead link.
    Ring,
}

/// What a job is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Intent {
    /// Serving a model.
    Inference,
    /// Training a model.
    Training,
}

/// The `[timeouts]` table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timeouts {
    /// How long a rank may be frozen, or a node or link silent.
    pub silent: Duration,
    /// How long peers may wait in a collective for an idle rank.
    pub collective: Duration,
    /// How long peers may wait for a rank that is visibly working.
    pub busy: Duration,
    /// How long each of `prepare`, the ranks becoming ready, and the engine's first answer may
    /// take.
    pub startup: Duration,
    /// The time from SIGTERM to SIGKILL when a job is taken down.
    pub stop: Duration,
    /// How long one rank must keep the others waiting, again and again, to be a straggler.
    #[serde(default = "Timeouts::default_straggler")]
    pub straggler: Duration,
    /// How long a training job that has made progress may do nothing.
    #[serde(default)]
    pub idle: IdleTimeout,
}

impl Timeouts {
    fn default_straggler() -> Duration {
        Duration::from_secs(60)
    }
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
