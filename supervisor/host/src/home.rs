//! The layout of the home folder, which holds all of a machine's files. Two homes share nothing.

use std::fs::{self, DirBuilder, Permissions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, io};

/// How many ended runs keep their logs. It is as many as the store remembers.
const MAX_LOGGED_RUNS: usize = 500;

/// A home folder, by its absolute path.
#[derive(Clone, Debug)]
pub struct Home(PathBuf);

impl Home {
    /// The environment variable that names the home.
    pub const VARIABLE: &str = "RINGKEEPER_HOME";

    /// The home at `$RINGKEEPER_HOME`, or else at `ringkeeper` in the XDG state folder.
    pub fn from_env() -> io::Result<Self> {
        let set = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let state =
            || set("XDG_STATE_HOME").or_else(|| Some(env::home_dir()?.join(".local/state")));
        let root = set(Self::VARIABLE).or_else(|| Some(state()?.join("ringkeeper")));
        Self::at(
            root.ok_or_else(|| io::Error::other("there is no home folder: set RINGKEEPER_HOME"))?,
        )
    }

    /// The home at `root`, which need not exist yet.
    pub fn at(root: impl AsRef<Path>) -> io::Result<Self> {
        std::path::absolute(root).map(Self)
    }

    /// Creates the home's folders and closes them to other users. The root is left as it is, since
    /// the user may have made it.
    pub fn create(&self) -> io::Result<()> {
        let folders = ["state", "run", "logs", "journal", "checkpoints"];
        folders.iter().try_for_each(|folder| make_private(&self.0.join(folder)))
    }

    /// The home's own path.
    pub fn root(&self) -> &Path {
        &self.0
    }

    /// The embedded store's SQLite file.
    pub fn database(&self) -> PathBuf {
        self.0.join("state/controller.db")
    }

    /// The file of the machine's settings.
    pub fn settings(&self) -> PathBuf {
        self.0.join("state/machine.json")
    }

    /// The lock that a command holds while it changes the settings.
    pub fn settings_lock(&self) -> PathBuf {
        self.0.join("run/settings.lock")
    }

    /// The socket at which the machine's controller serves the API.
    pub fn controller_socket(&self) -> PathBuf {
        self.0.join("run/controller.sock")
    }

    /// The lock that the machine's controller holds while it runs.
    pub fn controller_lock(&self) -> PathBuf {
        self.0.join("run/controller.lock")
    }

    /// The folder of a node's socket, its keepers' sockets and what it needs after a restart.
    pub fn node_folder(&self, node: &str) -> PathBuf {
        self.0.join("run").join(format!("node-{node}"))
    }

    /// The nodes that have a folder here, whatever the settings say.
    pub fn nodes(&self) -> Vec<String> {
        let entries = fs::read_dir(self.0.join("run")).into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.path().is_dir());
        folders
            .filter_map(|it| Some(it.file_name().to_str()?.strip_prefix("node-")?.into()))
            .collect()
    }

    /// The lock that a node's daemon holds while it runs.
    pub fn node_lock(&self, node: &str) -> PathBuf {
        self.0.join("run").join(format!("node-{node}.lock"))
    }

    /// The file that a daemon logs to.
    pub fn daemon_log(&self, daemon: &str) -> PathBuf {
        self.0.join("logs").join(format!("{daemon}.log"))
    }

    /// The folder of the logs that a run's processes write on this machine.
    pub fn run_logs(&self, run: u64) -> PathBuf {
        self.0.join("logs").join(run.to_string())
    }

    /// The runs that have logs here, in no order.
    pub fn logged_runs(&self) -> Vec<u64> {
        runs_in(&self.0.join("logs")).collect()
    }

    /// Removes the logs of all but the newest runs and those that are `live`.
    pub fn prune_run_logs(&self, live: &[u64]) {
        let mut ended = self.logged_runs();
        ended.retain(|run| !live.contains(run));
        ended.sort_unstable();
        for run in ended.into_iter().rev().skip(MAX_LOGGED_RUNS) {
            let _ = fs::remove_dir_all(self.run_logs(run));
        }
    }

    /// Archives the run logs of the old store under its name, and brings back any of the new store.
    /// Every store numbers its runs from 1, so their logs must not mix.
    pub fn swap_run_logs(&self, old_store: &str, new_store: &str) -> io::Result<()> {
        let logs = self.0.join("logs");
        let archive = |store| logs.join("shelved").join(store);
        for (from, to) in [(logs.clone(), archive(old_store)), (archive(new_store), logs.clone())] {
            for run in runs_in(&from).map(|run| run.to_string()) {
                fs::create_dir_all(&to)?;
                fs::rename(from.join(&run), to.join(&run))?;
            }
        }
        Ok(())
    }

    /// The folder of a job's gateway journal.
    pub fn journal(&self, job: &str) -> PathBuf {
        self.0.join("journal").join(job)
    }

    /// The folder in which a job's containers keep what they have compiled.
    pub fn cache(&self, job: &str) -> PathBuf {
        self.0.join("cache").join(job)
    }

    /// The file that forbids all drills in the cluster for as long as it exists.
    pub fn drill_ban(&self) -> PathBuf {
        self.0.join("no-drills")
    }

    /// The folder that holds each job's default checkpoint store.
    pub fn checkpoints(&self) -> PathBuf {
        self.0.join("checkpoints")
    }
}

fn runs_in(folder: &Path) -> impl Iterator<Item = u64> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Makes sure that `folder` exists, is ours and is closed to everyone else.
pub fn make_private(folder: &Path) -> io::Result<()> {
    let attempt = || {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let found = fs::metadata(folder)?;
        if found.uid() != rustix::process::geteuid().as_raw() {
            return Err(io::Error::new(
                io::ErrorKind::PermissionDenied,
                "it belongs to another user",
            ));
        }
        if found.mode() & 0o077 != 0 {
            fs::set_permissions(folder, Permissions::from_mode(0o700))?;
        }
        Ok(())
    };
    attempt().map_err(|error| {
        io::Error::new(error.kind(), format!("cannot use {}: {error}", folder.display()))
    })
}

/// Writes a file so that a reader sees all of its old content or all of the new. It is not synced.
pub fn replace_file(path: &Path, content: &[u8]) -> io::Result<()> {
    let (folder, mode) = (path.with_file_name("."), Permissions::from_mode(0o666));
    let mut draft = tempfile::Builder::new().permissions(mode).tempfile_in(folder)?;
    draft.write_all(content)?;
    Ok(draft.persist(path).map(drop)?)
}
