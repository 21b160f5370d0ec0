//! Turns the controller's launches into running keepers, and finds those of an earlier daemon.
//!
//! All of this touches files. Once the daemon reports, it is done only on the [`FileThread`].

mod launch_formats;
mod launch_spec;
pub(crate) mod nccl_plugin;
mod preflight;
mod python_hook;

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::{fs, io};

use ringkeeper_host::Home;
use tokio::process::{Child, Command};

use crate::Config;
use crate::container::MARKER_SUFFIX;
use crate::file_thread::FileThread;
use crate::keeper::protocol::{Connection, LaunchSpec};
use crate::launch_id::LaunchId;
use crate::ports::RasPorts;
use crate::shm_leftovers::RECORD_SUFFIX;

/// The suffix of a keeper's socket in the node's folder.
pub(crate) const KEEPER_SUFFIX: &str = ".keeper";
/// The suffix of the link to a launch's cgroup.
pub(crate) const CGROUP_SUFFIX: &str = ".cgroup";
/// The socket in the node's folder at which ranks reach their node.
pub(crate) const NODE_SOCKET: &str = "node.sock";

/// Whether a node has keepers, judged by their sockets. A keeper that was killed counts until the
/// node's daemon has cleaned up after it.
pub fn has_keepers(home: &Home, node: &str) -> bool {
    file_names(&home.node_folder(node)).any(|name| name.ends_with(KEEPER_SUFFIX))
}

/// What the node adds to each launch.
pub(crate) struct Launcher {
    pub home: Home,
    pub node: String,
    /// The node's folder in the home.
    pub folder: PathBuf,
    pub address: String,
    pub program: PathBuf,
    pub plugin: Option<PathBuf>,
    pub has_gpus: bool,
    pub ras_ports: RasPorts,
}

impl Launcher {
    /// A launcher without the NCCL plugin, which only ranks need.
    pub fn new(config: &Config) -> Self {
        Self {
            home: config.home.clone(),
            node: config.name.clone(),
            folder: config.home.node_folder(&config.name),
            address: config.address.clone(),
            program: config.program.clone(),
            plugin: None,
            has_gpus: !config.gpus.is_empty(),
            ras_ports: RasPorts::new(),
        }
    }
}

/// A keeper that the node has started, woken or adopted.
pub(crate) struct ConnectedKeeper {
    pub connection: Connection,
    /// `None` if the keeper is in a pid namespace that we cannot see, or has already exited.
    pub pid: Option<u32>,
    /// The warnings of the preflight checks.
    pub warnings: Vec<String>,
}

/// Starts a keeper and sends it `spec`. The runtime reaps the keeper if its handle is dropped.
pub(crate) async fn start_keeper(
    files: &FileThread,
    spec: &LaunchSpec,
) -> Result<(Connection, Child), String> {
    let start = async {
        let (ours, theirs) = UnixStream::pair()?;
        let spawned = files.run(|launcher| {
            let mut command = Command::new(&launcher.program);
            command.arg("keeper").process_group(0);
            command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn()
        });
        let keeper = spawned.await?;
        ours.set_nonblocking(true)?;
        let mut connection = Connection::new(ours.try_into()?);
        connection.send(spec).await?;
        io::Result::Ok((connection, keeper))
    };
    start.await.map_err(|error| format!("no keeper could be started: {error}"))
}

/// The launches that have left a socket, a cgroup, a container or a record in the node's folder.
pub(crate) fn earlier_launches(folder: &Path) -> Vec<LaunchId> {
    let stem = |name: String| {
        let suffixes = [KEEPER_SUFFIX, CGROUP_SUFFIX, MARKER_SUFFIX, RECORD_SUFFIX];
        suffixes.iter().find_map(|suffix| name.strip_suffix(suffix)).map(String::from)
    };
    let stems: BTreeSet<_> = file_names(folder).filter_map(stem).collect();
    stems.iter().filter_map(|stem| LaunchId::parse(stem)).collect()
}

pub(crate) fn file_names(folder: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}
