//! The node daemon, which launches and watches ranks, and the keepers that it puts over them.
//!
//! A node reports what it sees and carries out its orders. It decides for itself only while it has
//! no controller, and then only whether to end its ranks.

#![warn(missing_docs)]

mod background_read;
mod container;
mod daemon;
mod exit_watch;
mod file_thread;
mod first_failure;
mod gpu_usage;
pub mod keeper;
mod keeper_watch;
mod last_seen;
mod launch_id;
pub mod launch_rules;
mod launcher;
mod leftovers;
mod managed_process;
mod memory_floor;
mod offline_watchdog;
mod peer_probes;
mod ports;
mod rank_service;
mod readiness;
mod run_shm_folders;
mod shm_leftovers;
mod start_report;
mod submitter_watch;
pub mod tasks;
mod uplink;
mod warm_spares;

use std::io;
use std::path::PathBuf;

pub use container::prune_cache;
pub use launcher::has_keepers;
pub use leftovers::end_all_launches;
use ringkeeper_host::{Home, make_private};
pub use shm_leftovers::in_container::{list_leftovers, remove_leftovers};
use tonic::transport::Channel;

/// The settings of a node daemon.
pub struct Config {
    /// The home in which the node keeps its sockets and logs.
    pub home: Home,
    /// The node's name in the cluster.
    pub name: String,
    /// The machine's name, which is the same for all nodes of one home.
    pub machine: String,
    /// The IP address on the ring's network at which the node's ranks listen.
    pub address: String,
    /// The key that authenticates probes, which is the same in the whole cluster.
    pub probe_key: [u8; 32],
    /// The GPUs that the node offers to jobs.
    pub gpus: Vec<String>,
    /// Whether the node only stands in for nodes that a job has lost.
    pub is_spare: bool,
    /// Whether the controller starts this node whenever it is needed, so that it may exit when
    /// idle.
    pub is_on_call: bool,
    /// The `supervisor` binary, which is also the keeper and the gateway.
    pub program: PathBuf,
    /// The channel to the machine's own controller.
    pub controller: Channel,
    /// Starts the controller, unless it already runs. It may block.
    pub revive_controller: Box<dyn Fn() + Send + Sync>,
}

/// Runs a node daemon until the controller retires it. The caller holds the node's lock.
pub async fn run(config: Config) -> io::Result<()> {
    make_private(&config.home.node_folder(&config.name))?;
    daemon::Daemon::start(config).await?.run().await;
    Ok(())
}

fn random() -> u64 {
    getrandom::u64().expect("the kernel gives random numbers")
}
