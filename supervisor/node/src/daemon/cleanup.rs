//! Brings the node's files in line with its orders, away from the daemon's loop.

use ringkeeper_proto::node::Watch;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::Daemon;
use crate::file_thread::FileThread;
use crate::launch_id::LaunchId;
use crate::{leftovers, offline_watchdog, run_shm_folders};

/// The parts of the orders that decide what is kept on disk.
#[derive(Clone, Default, PartialEq)]
pub(super) struct WantedFiles {
    pub watch: Watch,
    /// `None` until the first orders have come.
    pub live_runs: Option<Vec<u64>>,
}

/// Saves the watchdogs' settings and removes the files of ended runs, after each change.
pub(super) async fn follow_orders(mut wanted: watch::Receiver<WantedFiles>, files: FileThread) {
    while wanted.changed().await.is_ok() {
        let wanted = wanted.clone();
        let done = files.run(move |launcher| {
            // Orders from before the wait in the queue could lack a run that has since launched.
            let WantedFiles { watch, live_runs } = wanted.borrow().clone();
            let live_runs = live_runs.unwrap_or_default();
            offline_watchdog::save(&launcher.folder, &watch);
            run_shm_folders::keep_only(&launcher.folder, &live_runs);
            launcher.home.prune_run_logs(&live_runs);
        });
        done.await;
    }
}

impl Daemon {
    /// Removes the cgroup, socket, container and shared memory that a keeper has left behind.
    pub(super) fn clean_up_after(&mut self, id: LaunchId) {
        // Launches wait in the same queue, so no replacement starts beside a process of the cgroup.
        let ended = self.files.run(move |it| leftovers::remove_cgroup_and_socket(&it.folder, id));
        let folder = self.folder.clone();
        while self.cleanups.try_join_next().is_some() {}
        // These steps retry for seconds, which must not hold up launches on the file thread.
        self.cleanups.spawn_blocking(move || {
            Handle::current().block_on(async {
                ended.await;
                leftovers::remove_container_and_memory(folder, id).await;
            });
        });
    }
}
