//! Finds a run's processes in `/proc`. A pid from the status is only a claim until it is checked here.

use std::ffi::OsStr;
use std::fs;
use std::time::Duration;

use procfs::process::Process;
use ringkeeper_host::process::{Identity, Stat, descendants, marked_with};
use ringkeeper_host::{Home, Lock};
use ringkeeper_proto::env;
use ringkeeper_proto::fault::daemon::Which;
use rustix::process::Signal;
use tokio::time::{Instant, sleep};

use super::Refusal;

/// A process that has been killed may take this long to give back its memory.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

/// The processes that one run of one home has on this machine.
#[derive(Clone, Copy)]
pub(crate) struct RunProcesses<'a> {
    pub home: &'a Home,
    pub run: u64,
}

impl RunProcesses<'_> {
    /// The process, if it is a rank or the gateway of this run.
    pub(super) fn member(self, pid: u32) -> Result<Identity, Refusal> {
        // A program that sets its title overwrites its environment, but is still a keeper's child.
        let is_ours = |_: &Identity| match variable(pid, env::SLOT) {
            Some(_) => self.slot(pid).is_some(),
            None => self.keeper(pid).is_some(),
        };
        let found = Identity::of(pid).filter(is_ours).filter(Identity::lives);
        found.ok_or_else(|| format!("pid {pid} is not a living process of this job"))
    }

    /// A rank or the gateway of this run, and all processes under it.
    pub(super) fn tree(self, pid: u32) -> Result<Vec<Identity>, Refusal> {
        let below = descendants(pid).into_iter().filter_map(Identity::of);
        Ok([self.member(pid)?].into_iter().chain(below).collect())
    }

    /// The parent of a process, if that is a keeper of this home.
    pub(super) fn keeper(self, pid: u32) -> Option<Identity> {
        let parent = Identity::of(Stat::of(pid)?.parent)?;
        let is_keeper = arguments(parent.pid).get(1).is_some_and(|it| it == "keeper");
        (is_keeper && self.is_home(&variable(parent.pid, Home::VARIABLE)?)).then_some(parent)
    }

    /// A daemon of this home, or a keeper of this run.
    pub(super) fn daemon(self, which: Option<Which>) -> Result<Identity, Refusal> {
        let (found, name) = match which.ok_or("its node's release does not know this daemon")? {
            Which::KeeperOf(pid) => (self.keeper(self.member(pid)?.pid), "the keeper"),
            Which::Node(name) => (Lock::holder(&self.home.node_lock(&name)), "the node's daemon"),
            Which::Controller(_) => (Lock::holder(&self.home.controller_lock()), "the controller"),
        };
        found.ok_or_else(|| format!("the process of {name} was not found"))
    }

    /// The run's orphans that are still there once they have had time to end. `members` are the
    /// ranks and the gateway that should be running.
    pub async fn lasting_orphans(self, members: &[u32]) -> Vec<u32> {
        let deadline = Instant::now() + EXIT_TIMEOUT;
        let mut orphans = self.orphans(members);
        while !orphans.is_empty() && Instant::now() < deadline {
            sleep(Duration::from_millis(50)).await;
            orphans.retain(Identity::lives);
        }
        orphans.iter().map(|it| it.pid).collect()
    }

    /// The processes that stem from one of the run's launches, but not from that of any of
    /// `members`.
    fn orphans(self, members: &[u32]) -> Vec<Identity> {
        let launches: Vec<_> = members.iter().filter_map(|pid| self.slot(*pid)).collect();
        let trees: Vec<_> = members.iter().flat_map(|pid| descendants(*pid)).collect();
        let is_standby = |pid| !members.is_empty() && variable(pid, env::PARKED).is_some();
        let mut found = marked_with(Home::VARIABLE, &self.home.root().display().to_string());
        found.retain(|pid| {
            self.slot(*pid).is_some_and(|slot| !launches.contains(&slot))
                && !trees.contains(pid)
                && !is_standby(*pid)
        });
        found.into_iter().filter_map(Identity::of).collect()
    }

    /// The name of the launch that a process stems from, if that is one of this run's.
    fn slot(self, pid: u32) -> Option<String> {
        let slot = variable(pid, env::SLOT)?;
        let is_local = variable(pid, Home::VARIABLE).is_none_or(|home| self.is_home(&home));
        (is_local && slot.starts_with(&format!("{}-", self.run))).then_some(slot)
    }

    fn is_home(self, path: &str) -> bool {
        fs::canonicalize(path).ok() == fs::canonicalize(self.home.root()).ok()
    }
}

/// Processes that stay stopped until this is dropped.
pub(super) struct StopGuard(Vec<Identity>);

impl StopGuard {
    pub fn new(processes: Vec<Identity>) -> Self {
        processes.iter().for_each(|process| process.signal(Signal::STOP));
        Self(processes)
    }
}

impl Drop for StopGuard {
    fn drop(&mut self) {
        self.0.iter().rev().for_each(|process| process.signal(Signal::CONT));
    }
}

/// A variable of the environment that a process was started with.
pub(super) fn variable(pid: u32, name: &str) -> Option<String> {
    let environment = Process::new(pid as i32).ok()?.environ().ok()?;
    Some(environment.get(OsStr::new(name))?.to_string_lossy().into())
}

pub(super) fn arguments(pid: u32) -> Vec<String> {
    Process::new(pid as i32).and_then(|it| it.cmdline()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::process::{Child, Command, Stdio};

    use super::*;

    /// Starts a stand-in for a rank. It ends with its standard input, so with the test at the
    /// latest.
    fn launch(home: &Path, slot: &str) -> Child {
        let mut command = Command::new("cat");
        command.env(Home::VARIABLE, home).env(env::SLOT, slot).stdin(Stdio::piped());
        let child = command.spawn().unwrap();
        while variable(child.id(), env::SLOT).is_none() {
            std::thread::yield_now();
        }
        child
    }

    #[test]
    fn only_this_run_in_this_home_has_members_and_orphans() {
        let [ours, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let children = [
            (&ours, "1-0-0-2-a"),
            (&ours, "1-0-0-1-b"),
            (&ours, "12-0-0-1-c"),
            (&other, "1-0-0-1-d"),
        ]
        .map(|(home, slot)| launch(home.path(), slot));
        let [rank, predecessor, of_another_run, of_another_home] =
            children.each_ref().map(Child::id);
        let run = RunProcesses { home: &Home::at(&ours).unwrap(), run: 1 };

        assert!(run.member(rank).is_ok());
        for stranger in [of_another_run, of_another_home, std::process::id()] {
            assert!(run.member(stranger).is_err());
        }
        assert_eq!(run.orphans(&[rank]), [Identity::of(predecessor).unwrap()]);
        children.into_iter().for_each(|mut child| _ = child.wait());
    }
}
