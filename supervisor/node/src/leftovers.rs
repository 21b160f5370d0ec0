//! Removes what a launch leaves behind when its keeper is gone.

use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::future::join_all;
use ringkeeper_host::Home;
use ringkeeper_host::cgroup::Cgroup;
use ringkeeper_host::process::{self, Identity};
use ringkeeper_proto::{env, local};
use rustix::process::Signal;
use tokio::time::timeout;

use crate::container::{MARKER_SUFFIX, remove_by_marker};
use crate::keeper::protocol::Connection;
use crate::launch_id::LaunchId;
use crate::launcher::{CGROUP_SUFFIX, KEEPER_SUFFIX, earlier_launches};
use crate::run_shm_folders;
use crate::shm_leftovers::{self, RECORD_SUFFIX};

/// How long a keeper may take to end its rank and exit, before it is killed.
const KEEPER_EXIT_TIMEOUT: Duration = Duration::from_secs(10);

/// Ends the processes in the launch's cgroup, and removes that and the keeper's socket. It blocks.
pub(crate) fn remove_cgroup_and_socket(node_folder: &Path, id: LaunchId) {
    if let Some(cgroup) = Cgroup::open(&id.file(node_folder, CGROUP_SUFFIX)) {
        cgroup.remove();
    }
    let _ = std::fs::remove_file(id.file(node_folder, KEEPER_SUFFIX));
}

/// Removes the launch's container and shared memory, which may take seconds.
pub(crate) async fn remove_container_and_memory(node_folder: PathBuf, id: LaunchId) {
    remove_by_marker(id.file(&node_folder, MARKER_SUFFIX)).await;
    shm_leftovers::finish(id.file(&node_folder, RECORD_SUFFIX)).await;
}

/// Ends every rank, setup command and gateway of a home, with no controller. It needs no daemon
/// either. Returns how many keepers it has found.
pub async fn end_all_launches(home: &Home) -> usize {
    let folders: Vec<_> = home.nodes().iter().map(|node| home.node_folder(node)).collect();
    let launches = folders.iter().flat_map(|folder| {
        earlier_launches(folder).into_iter().map(move |id| end_launch(folder, id))
    });
    let had_keepers = join_all(launches).await;
    folders.iter().for_each(|folder| run_shm_folders::keep_only(folder, &[]));
    had_keepers.into_iter().filter(|had_keeper| *had_keeper).count()
}

async fn end_launch(node_folder: &Path, id: LaunchId) -> bool {
    let connection = local::connect(&id.file(node_folder, KEEPER_SUFFIX)).map(Connection::new);
    let keeper = connection.ok().and_then(|mut it| Identity::of(it.peer_pid()?));
    if let Some(keeper) = &keeper {
        keeper.signal(Signal::TERM);
        keeper.signal(Signal::CONT);
        let _ = timeout(KEEPER_EXIT_TIMEOUT, keeper.ended()).await;
        keeper.signal(Signal::KILL);
    }
    for orphan in process::marked_with(env::SLOT, &id.to_string()) {
        process::signal(orphan, Signal::KILL);
    }
    remove_cgroup_and_socket(node_folder, id);
    remove_container_and_memory(node_folder.into(), id).await;
    keeper.is_some()
}
