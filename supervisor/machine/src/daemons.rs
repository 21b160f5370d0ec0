//! Starts and stops this machine's controller and node daemons.

use std::fs::{self, File};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use ringkeeper_client::Failure;
use ringkeeper_host::process::Identity;
use ringkeeper_host::program::{self, SECRET_VARIABLES};
use ringkeeper_host::{Home, Lock};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::Signal;
use tokio::time::timeout;

use crate::Settings;

const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// Starts the controller unless it runs. The controller starts the nodes.
pub fn start_controller(home: &Home) -> io::Result<()> {
    start(home, &home.controller_lock(), &["controller"])
}

/// Whether the controller or any of the nodes is running.
pub fn any_runs(home: &Home, settings: &Settings) -> bool {
    locks(home, settings).any(|lock| Lock::is_held(&lock))
}

/// Ends the controller and the nodes. Keepers are left alone, and wait for the next node daemon.
pub async fn stop(home: &Home, settings: &Settings) -> Result<(), Failure> {
    terminate(holders(home, settings)).await
}

/// Like [`stop`], for a home whose settings may be unreadable.
pub(crate) async fn stop_all(home: &Home) -> Result<(), Failure> {
    let nodes = home.nodes().into_iter().map(|node| home.node_lock(&node));
    let locks = [home.controller_lock()].into_iter().chain(nodes);
    terminate(locks.filter_map(|lock| Lock::holder(&lock))).await
}

/// Continues the daemons, in case any is stopped.
pub(crate) fn resume(home: &Home, settings: &Settings) {
    holders(home, settings).for_each(|daemon| daemon.signal(Signal::CONT));
}

/// Ends the daemons whose program file has been replaced since they started.
/// Returns whether there were any.
pub async fn stop_if_outdated(home: &Home, settings: &Settings) -> Result<bool, Failure> {
    let is_outdated = |daemon: &Identity| {
        fs::metadata(format!("/proc/{}/exe", daemon.pid)).is_ok_and(|file| file.nlink() == 0)
    };
    let outdated: Vec<_> = holders(home, settings).filter(is_outdated).collect();
    terminate(outdated.iter().cloned()).await?;
    Ok(!outdated.is_empty())
}

async fn terminate(daemons: impl Iterator<Item = Identity>) -> Result<(), Failure> {
    let daemons: Vec<_> = daemons.collect();
    for ending in [Signal::TERM, Signal::KILL] {
        // All are stopped first, so that none sees another end and starts it again.
        for signal in [Signal::STOP, ending, Signal::CONT] {
            daemons.iter().for_each(|daemon| daemon.signal(signal));
        }
        let all_gone = async {
            for daemon in &daemons {
                let _ = daemon.ended().await;
            }
        };
        if timeout(EXIT_TIMEOUT, all_gone).await.is_ok() {
            return Ok(());
        }
    }
    Err(Failure::failed("a daemon of this machine does not end, even on SIGKILL"))
}

fn holders(home: &Home, settings: &Settings) -> impl Iterator<Item = Identity> {
    locks(home, settings).filter_map(|lock| Lock::holder(&lock))
}

/// The daemons' lock files. The controller's comes first, since a controller that was ended after
/// its nodes would restart them.
fn locks(home: &Home, settings: &Settings) -> impl Iterator<Item = PathBuf> {
    let nodes = settings.nodes().into_iter().map(|node| home.node_lock(&node));
    [home.controller_lock()].into_iter().chain(nodes)
}

/// Starts a daemon unless its `lock` is held. If two are started at once, the second finds the lock
/// taken and exits.
pub fn start(home: &Home, lock: &Path, arguments: &[&str]) -> io::Result<()> {
    if Lock::is_held(lock) {
        return Ok(());
    }
    let path = home.daemon_log(&arguments.join("-"));
    let log = File::options().create(true).append(true).open(&path).map_err(|error| {
        let advice = "A daemon cannot start without its log, so make the home writable.";
        io::Error::new(error.kind(), format!("cannot write {}: {error}\n{advice}", path.display()))
    })?;
    keep_descriptors_from_children();
    let mut command = tokio::process::Command::new(program::path());
    command.args(arguments).env(Home::VARIABLE, home.root()).current_dir("/");
    SECRET_VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
    // A session of its own keeps the terminal's signals from the daemon, which must outlive ranks.
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.as_std_mut().pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
    command.spawn().map(drop)
}

/// Marks inherited descriptors close-on-exec, so that a caller's lock or pipe does not live on in a
/// daemon and its ranks.
fn keep_descriptors_from_children() {
    let Ok(listing) = fs::read_dir("/proc/self/fd") else { return };
    for fd in listing.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        if fd > 2 {
            // SAFETY: the descriptor was listed just now, and only gets a flag that all of ours have.
            let _ = fcntl_setfd(unsafe { BorrowedFd::borrow_raw(fd) }, FdFlags::CLOEXEC);
        }
    }
}
