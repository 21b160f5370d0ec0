//! The faults that signal or instruct a run's processes.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ringkeeper_client::{Client, HasState};
use ringkeeper_core::JobState;
use ringkeeper_proto::fault::daemon::Which;
use ringkeeper_proto::fault::{KillTwice, Misbehave, StopNode, Throttle};
use ringkeeper_proto::operator::Job;
use rustix::process::Signal;
use tokio::time::sleep;

use super::processes::{RunProcesses, StopGuard, arguments};
use super::{Notifier, Refusal};

const POLL: Duration = Duration::from_millis(1);

pub(super) fn kill(run: RunProcesses, pid: u32, notifier: &Notifier) -> Result<(), Refusal> {
    run.member(pid)?.signal(Signal::KILL);
    notifier.injected(Some(pid));
    Ok(())
}

/// Kills a rank and then its replacement. A recovery can be over in milliseconds, which is too soon
/// for a second task to arrive.
pub(super) async fn kill_twice(
    run: RunProcesses<'_>,
    KillTwice { rank, pid: first }: KillTwice,
    notifier: &Notifier<'_>,
) -> Result<(), Refusal> {
    let mut updates = Client::new(run.home).follow(run.run);
    updates.until(|_| true).await.map_err(|it| it.to_string())?;
    kill(run, first, notifier)?;
    let replacement = |job: &Job| job.ranks.get(rank as usize)?.pid.filter(|pid| *pid != first);
    let job = updates.until(|job| replacement(job).is_some()).await.map_err(|it| it.to_string())?;
    let second = replacement(&job).filter(|_| !job.is(JobState::Running));
    kill(run, second.ok_or("the recovery was over before the second blow")?, notifier)
}

pub(super) async fn throttle(
    run: RunProcesses<'_>,
    Throttle { pid, period_ms }: Throttle,
    notifier: &Notifier<'_>,
) -> Result<(), Refusal> {
    let (tree, half_period) = (run.tree(pid)?, Duration::from_millis(period_ms) / 2);
    notifier.injected(None);
    loop {
        let stopped = StopGuard::new(tree.clone());
        sleep(half_period).await;
        drop(stopped);
        sleep(half_period).await;
    }
}

pub(super) fn stop_node(run: RunProcesses, target: StopNode) -> Result<StopGuard, Refusal> {
    let mut all = vec![run.daemon(Some(Which::Node(target.node)))?];
    for pid in target.pids {
        all.extend(run.keeper(pid));
        all.extend(run.tree(pid)?);
    }
    Ok(StopGuard::new(all))
}

/// The file that holds a request to the stress worker. Dropping this withdraws the request.
pub(super) struct RequestFile(PathBuf);

impl Drop for RequestFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Asks a rank of the stress worker to misbehave, and returns once it has obeyed.
pub(super) async fn misbehave(
    run: RunProcesses<'_>,
    target: Misbehave,
) -> Result<RequestFile, Refusal> {
    let Misbehave { rank, pid, request: what } = target;
    run.member(pid)?;
    let arguments = arguments(pid);
    let folder = arguments.iter().skip_while(|it| *it != "--faults").nth(1);
    let folder = Path::new(&format!("/proc/{pid}/cwd")).join(folder.ok_or("it has no --faults")?);
    let write = || {
        fs::create_dir_all(&folder)?;
        // The path through /proc would go with the worker, and the file must be removed later.
        let request = RequestFile(fs::canonicalize(&folder)?.join(format!("rank-{rank}")));
        let draft = request.0.with_extension("new");
        fs::write(&draft, &what)?;
        fs::rename(draft, &request.0).map(|()| request)
    };
    let request = write().map_err(|error| format!("its --faults folder is of no use: {error}"))?;
    // The worker removes the file as it obeys, unless the request is one that lasts.
    while !what.starts_with("slow") && request.0.exists() {
        sleep(POLL).await;
    }
    Ok(request)
}
