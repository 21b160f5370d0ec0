//! The cgroup of one rank, which finds the rank's processes even after their keeper has died.
//!
//! It lies inside its creator's cgroup and limits nothing, so the accounting and the limits of
//! systemd or a container still cover it. A symbolic link in the home remembers where it is.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use rustix::process::Signal;

use crate::process::{self, Stat};

/// Where version 2 is mounted. It is in the second place on a machine that also has version 1.
const MOUNTS: [&str; 2] = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"];
/// A cgroup's name is this, its creator's pid, a dash and the name of a launch.
const PREFIX: &str = "ringkeeper-";
/// Slurm, PBS and LSF set these in a job. They expect no cgroups below those that they have made.
const SCHEDULER_VARIABLES: [&str; 3] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"];
/// The limits by which programs size their heaps and pools. Some look only in their own cgroup.
const LIMIT_FILES: [&str; 3] = ["memory.max", "memory.high", "cpu.max"];
/// How long a removal waits for killed processes to end.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// A cgroup that Ringkeeper has made.
#[derive(Debug)]
pub struct Cgroup {
    folder: PathBuf,
    link: PathBuf,
}

impl Cgroup {
    /// Makes an empty cgroup with a `link` to it, whose file stem must be unique on the machine.
    /// Returns `None` where we may not make one, or where one could do harm.
    pub fn create(link: &Path) -> Option<Self> {
        let is_scheduled = SCHEDULER_VARIABLES.iter().any(|name| env::var_os(name).is_some());
        let parent = own_folder().filter(|own| !is_scheduled && !has_limits(own))?;
        remove_abandoned(&parent);
        let name = format!("{PREFIX}{}-{}", std::process::id(), link.file_stem()?.to_str()?);
        let cgroup = Self { folder: parent.join(name), link: link.into() };
        // The link comes first, so that no crash leaves a cgroup which nothing names.
        symlink(&cgroup.folder, link).ok()?;
        if fs::create_dir(&cgroup.folder).is_err() {
            let _ = fs::remove_file(link);
            return None;
        }
        Some(cgroup)
    }

    /// The cgroup that `link` names. A link to anything that [`Self::create`] cannot have made is
    /// ignored.
    pub fn open(link: &Path) -> Option<Self> {
        let folder = fs::read_link(link).ok()?;
        let is_ours = folder.starts_with(MOUNTS[0])
            && folder.components().all(|part| part != Component::ParentDir)
            && creator(&folder).is_some();
        is_ours.then(|| Self { folder, link: link.into() })
    }

    /// Opens the file through which a process joins the cgroup, by writing `0` to it.
    pub fn procs_file(&self) -> io::Result<File> {
        File::options().write(true).open(self.folder.join("cgroup.procs"))
    }

    /// Renames the link. If that fails the old one is removed, and only this value names the cgroup.
    pub fn move_link(&mut self, link: &Path) {
        let old = std::mem::replace(&mut self.link, link.into());
        let _ = fs::rename(&old, link).or_else(|_| fs::remove_file(old));
    }

    /// Sends SIGKILL to every process in the cgroup and below it.
    pub fn kill(&self) {
        // Linux has this file since 5.14.
        if fs::write(self.folder.join("cgroup.kill"), "1").is_err() {
            let pids = subtree(&self.folder).into_iter().flat_map(|folder| members(&folder));
            pids.for_each(|pid| process::signal(pid, Signal::KILL));
        }
    }

    /// Kills the cgroup's processes, waits for their end, and removes it and its link. If a process
    /// outlives the wait, both stay for a later attempt.
    pub fn remove(self) {
        let deadline = Instant::now() + EXIT_TIMEOUT;
        while !remove_if_empty(&self.folder) {
            if Instant::now() >= deadline {
                return;
            }
            self.kill();
            thread::sleep(Duration::from_millis(5));
        }
        let _ = fs::remove_file(self.link);
    }
}

/// The folder of this process's own cgroup, of version 2.
fn own_folder() -> Option<PathBuf> {
    let cgroups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let path = cgroups.lines().find_map(|line| line.strip_prefix("0::/"))?;
    // A container may have another part of the tree mounted than the one that the path starts in.
    let holds_us = |folder: &PathBuf| {
        folder.join("cgroup.controllers").exists() && members(folder).contains(&std::process::id())
    };
    let folder = MOUNTS.iter().map(|mount| Path::new(mount).join(path)).find(holds_us);
    folder.filter(|_| !path.contains("slurmstepd"))
}

fn has_limits(folder: &Path) -> bool {
    let is_set = |name| fs::read(folder.join(name)).is_ok_and(|limit| !limit.starts_with(b"max"));
    LIMIT_FILES.into_iter().any(is_set)
}

/// Removes the empty cgroups of dead creators. These are left when a home is deleted after all of
/// its processes were killed.
fn remove_abandoned(parent: &Path) {
    for folder in children(parent) {
        if creator(&folder).is_some_and(|pid| Stat::of(pid).is_none_or(|it| it.state == 'Z')) {
            remove_if_empty(&folder);
        }
    }
}

/// Returns whether the cgroup is gone.
fn remove_if_empty(folder: &Path) -> bool {
    let _ = subtree(folder).iter().rev().try_for_each(fs::remove_dir);
    !folder.exists()
}

fn creator(folder: &Path) -> Option<u32> {
    folder.file_name()?.to_str()?.strip_prefix(PREFIX)?.split_once('-')?.0.parse().ok()
}

fn members(folder: &Path) -> Vec<u32> {
    let list = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
    list.lines().filter_map(|pid| pid.parse().ok()).collect()
}

/// A cgroup and all that its processes have made below it, parents first.
fn subtree(folder: &Path) -> Vec<PathBuf> {
    [folder.into()].into_iter().chain(children(folder).flat_map(|it| subtree(&it))).collect()
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_link_to_a_cgroup_of_ours_is_followed() {
        let home = tempfile::tempdir().unwrap();
        let is_followed = |target: &str| {
            let link = home.path().join("launch.cgroup");
            let _ = fs::remove_file(&link);
            symlink(target, &link).unwrap();
            Cgroup::open(&link).is_some()
        };
        assert!(is_followed("/sys/fs/cgroup/example.slice/ringkeeper-7-launch"));
        assert!(!is_followed("/sys/fs/cgroup/example.slice"));
        assert!(!is_followed("/sys/fs/cgroup/example.slice/ringkeeper-node.service"));
        assert!(!is_followed("/sys/fs/cgroup/../../../example/ringkeeper-7-launch"));
        assert!(!is_followed("/example/ringkeeper-7-launch"));
    }

    #[test]
    fn a_limit_is_any_value_but_max() {
        let folder = tempfile::tempdir().unwrap();
        assert!(!has_limits(folder.path()));
        fs::write(folder.path().join("cpu.max"), "max 100000\n").unwrap();
        assert!(!has_limits(folder.path()));
        fs::write(folder.path().join("memory.max"), "1073741824\n").unwrap();
        assert!(has_limits(folder.path()));
    }

    #[test]
    fn only_the_empty_cgroups_of_dead_creators_are_swept() {
        let parent = tempfile::tempdir().unwrap();
        let living = format!("ringkeeper-{}-a", std::process::id());
        let names = ["ringkeeper-0-a/nested", "ringkeeper-0-busy", &living, "ringkeeper-drill-0"];
        let folders = names.map(|name| parent.path().join(name));
        folders.iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
        fs::write(folders[1].join("process"), "").unwrap();

        remove_abandoned(parent.path());
        assert_eq!(folders.map(|folder| folder.exists()), [false, true, true, true]);
        assert_eq!(children(parent.path()).count(), 3);
    }
}
