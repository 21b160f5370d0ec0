//! The throw-away homes in which `supervisor run` starts daemons of its own.
//!
//! They are the folders `runs/1`, `runs/2` and so on in the user's home. Home N numbers its run and
//! its incidents from N million and one, so a number is unique and says which home holds it. Once
//! its run has ended, a home keeps only the record and the logs, and the oldest homes are removed.

mod id_ranges;
pub mod merged;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use ringkeeper_client::{Answer, Failure};
use ringkeeper_host::cgroup::Cgroup;
use ringkeeper_host::{Home, make_private};
use ringkeeper_monitor::MonitoringSettings;
use serde::{Deserialize, Serialize};

use crate::{Settings, client, daemons, network};

const FOLDER: &str = "runs";
/// Holds the [`Owner`], and is locked for as long as the home's command lives.
const OWNER_FILE: &str = "run-owner.json";
const MAX_ENDED_HOMES: usize = 100;
/// The user's home may be any folder, so only this many of its entries are linked.
const MAX_LINKED_ENTRIES: usize = 256;

/// The home of this process's `supervisor run`. No other command removes it while this value lives.
pub struct RunHome {
    /// The home itself.
    pub home: Home,
    number: u64,
    _lock: File,
}

/// Where and when a home's command started.
#[derive(Serialize, Deserialize)]
struct Owner {
    /// Machines may share the user's home, as over NFS.
    host: String,
    /// The newest run of the user's home at that time, after which this one is listed.
    previous_run: u64,
}

impl RunHome {
    /// Makes a home inside the user's, with the GPUs and the ring address that are set there.
    pub async fn create(parent: &Home) -> Result<Self, Failure> {
        let (machine, mut settings) = (Settings::load(parent)?, Settings::lone());
        (settings.gpus, settings.ring_address) = (machine.gpus, machine.ring_address);
        // The run does not depend on the user's own store, so a failure costs only its place in lists.
        let own = client(parent).status(false).await.map(Answer::live_or_recorded);
        let previous_run = own.unwrap_or_default().jobs.last().map_or(0, |job| job.run);
        make_private(&parent.root().join(FOLDER))?;
        let mut number = list(parent).last().map_or(1, |(newest, _)| newest + 1);
        while let Err(error) = fs::create_dir(path(parent, number)) {
            if error.kind() != io::ErrorKind::AlreadyExists {
                let folder = path(parent, number);
                return Err(Failure::failed(format!("cannot make {}: {error}", folder.display())));
            }
            number += 1;
        }
        let home = Home::at(path(parent, number))?;
        let lock = File::create(home.root().join(OWNER_FILE))?;
        lock.lock()?;
        serde_json::to_writer(&lock, &Owner { host: network::host_name(), previous_run })?;
        home.create()?;
        settings.save(&home)?;
        link_user_files(parent, &home)?;
        prune(parent);
        Ok(Self { home, number, _lock: lock })
    }

    /// Prepares the home's store to hold the job. Node 0 calls this before it starts its daemons.
    pub async fn create_store(&self) -> Result<(), Failure> {
        id_ranges::reserve(&self.home, self.number).await
    }
}

impl Drop for RunHome {
    fn drop(&mut self) {
        remove_runtime_files(&self.home);
    }
}

/// Whether the home was made for one `supervisor run`.
pub fn is_run_home(home: &Home) -> bool {
    home.root().join(OWNER_FILE).exists()
}

/// Deletes a run home's credentials, the caller's variables and the ranks' shared memory, unless
/// its daemons still run.
pub(crate) fn remove_runtime_files(home: &Home) {
    if !is_run_home(home) || has_daemons(home) {
        return;
    }
    // A node that was killed leaves shared memory and cgroups behind, with links in its own folder.
    let runtime = home.root().join("run");
    let links = entries(&runtime).flat_map(|folder| entries(&folder));
    for link in links {
        if let Some(cgroup) = Cgroup::open(&link) {
            cgroup.remove();
        } else if let Some(target) =
            fs::read_link(link).ok().filter(|it| it.starts_with("/dev/shm"))
        {
            let _ = fs::remove_dir_all(target);
        }
    }
    let _ = fs::remove_dir_all(runtime);
    let _ = fs::remove_file(home.settings());
}

/// Makes the user's alerts and ban on drills apply to the run, even if they are written later.
/// Alert commands run in the home, so the user's other files are linked as well.
fn link_user_files(parent: &Home, home: &Home) -> io::Result<()> {
    for file in [MonitoringSettings::path, Home::drill_ban] {
        symlink(file(parent), file(home))?;
    }
    for entry in entries(parent.root()).take(MAX_LINKED_ENTRIES) {
        if let Some(name) = entry.file_name().filter(|name| *name != FOLDER) {
            // This fails for the names that the home has already.
            let _ = symlink(&entry, home.root().join(name));
        }
    }
    Ok(())
}

/// Removes the oldest ended homes, and cleans up in the others if their commands were killed.
fn prune(parent: &Home) {
    // This is read before the lock, since a command locks its home before it writes settings.
    let homes = list(parent).into_iter().rev().map(|(_, home)| (home.settings().exists(), home));
    let mut ended: Vec<_> = homes.filter(|(_, home)| !is_in_use(home)).collect();
    // A home is as old as its last commit, so that a long run does not expire as soon as it ends.
    let last_commit = |home: &Home| fs::metadata(home.database()).and_then(|it| it.modified()).ok();
    ended.sort_by_cached_key(|(_, home)| std::cmp::Reverse(last_commit(home)));
    for (age, (has_settings, home)) in ended.into_iter().enumerate() {
        if has_settings {
            remove_runtime_files(&home);
        }
        if age >= MAX_ENDED_HOMES {
            let _ = fs::remove_dir_all(home.root());
        }
    }
}

/// Whether a run home's command or any of its daemons lives, on this machine or another.
fn is_in_use(home: &Home) -> bool {
    let owner = File::open(home.root().join(OWNER_FILE));
    owner.is_ok_and(|file| file.try_lock_shared().is_err()) || has_daemons(home)
}

fn has_daemons(home: &Home) -> bool {
    Settings::load(home).is_ok_and(|settings| daemons::any_runs(home, &settings))
}

fn owner(home: &Home) -> Option<Owner> {
    serde_json::from_slice(&fs::read(home.root().join(OWNER_FILE)).ok()?).ok()
}

fn path(parent: &Home, number: u64) -> PathBuf {
    parent.root().join(FOLDER).join(number.to_string())
}

/// The run homes inside the user's, oldest first, with their numbers.
fn list(parent: &Home) -> Vec<(u64, Home)> {
    let numbered = |root: PathBuf| {
        let number: u32 = root.file_name()?.to_str()?.parse().ok()?;
        Some((u64::from(number), Home::at(root).ok()?))
    };
    let mut homes: Vec<_> = entries(&parent.root().join(FOLDER)).filter_map(numbered).collect();
    homes.sort_by_key(|(number, _)| *number);
    homes
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn ended_homes_are_bounded_and_a_live_one_is_never_removed() {
        let folder = tempfile::tempdir().unwrap();
        let parent = Home::at(folder.path()).unwrap();
        let live = RunHome::create(&parent).await.unwrap();
        for ended in 2..=120 {
            fs::create_dir(path(&parent, ended)).unwrap();
        }
        let _newest = RunHome::create(&parent).await.unwrap();

        let numbers: Vec<_> = list(&parent).into_iter().map(|(number, _)| number).collect();
        assert_eq!(numbers, [1].into_iter().chain(21..=121).collect::<Vec<_>>());
        assert!(live.home.settings().exists() && !parent.settings().exists());
    }

    #[tokio::test]
    async fn the_next_run_deletes_the_secrets_of_one_that_was_killed() {
        let folder = tempfile::tempdir().unwrap();
        let parent = Home::at(folder.path()).unwrap();
        let killed = RunHome::create(&parent).await.unwrap().home.clone();
        killed.create().unwrap();
        Settings::lone().save(&killed).unwrap();

        let _next = RunHome::create(&parent).await.unwrap();
        assert!(!killed.settings().exists() && !killed.root().join("run").exists());
        assert!(killed.root().join("logs").exists());
    }
}
