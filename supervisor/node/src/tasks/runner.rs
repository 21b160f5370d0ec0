//! The process that runs one task. Like a keeper, it ends all that the task's process started.
//!
//! It enforces the deadline itself, so a task ends on time even if no leader or caller is left.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::time::Duration;

use ringkeeper_host::Lock;
use ringkeeper_proto::node::Exit;
use ringkeeper_proto::task::event::Kind;
use ringkeeper_proto::task::{Control, Task};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};

use super::delivery::deliver;
use super::{CHUNK_BYTES, handler};
use crate::Config;
use crate::keeper::protocol::Ending;
use crate::keeper::workload::{Workload, WorkloadEvent};
use crate::launch_id::LaunchId;
use crate::launcher::Launcher;

/// The time between SIGTERM and SIGKILL, in which an injected fault is undone.
const STOP_GRACE: Duration = Duration::from_secs(5);
/// A tree may fork while it is being killed, so it is killed until it is gone.
const KILL_INTERVAL: Duration = Duration::from_millis(20);

type Results = mpsc::Sender<Kind>;

/// Runs the task with this id on the node that `config` describes.
pub async fn run(config: Config, id: u64) -> io::Result<()> {
    // A task that is assigned again, to a daemon that has restarted, must not run twice.
    let lock_file = LaunchId::of_task(id).file(&config.home.node_folder(&config.name), ".lock");
    let Some(_lock) = Lock::take(&lock_file)? else { return Ok(()) };
    let outcome = run_once(config, id).await;
    std::fs::remove_file(lock_file).and(outcome)
}

async fn run_once(config: Config, id: u64) -> io::Result<()> {
    let ((results, outbox), (latest, mut control)) =
        (mpsc::channel(1), watch::channel(Control::default()));
    let delivery = tokio::spawn(deliver(config.controller.clone(), id, outbox, latest));
    let first = control.wait_for(|it| it.task.is_some()).await;
    let Some(task) = first.ok().and_then(|it| it.task.clone()) else { return Ok(()) };
    let _ = results.send(Kind::Accepted(true)).await;

    let limit = Duration::from_millis(task.timeout_ms);
    let mut terminations = signal(SignalKind::terminate())?;
    let stop = async {
        tokio::select! {
            // This also fails once the delivery has ended, which means that the caller is gone.
            _ = control.wait_for(|it| it.is_cancelled) => {}
            () = sleep(limit) => {}
            _ = terminations.recv() => {}
        }
    };
    let execution = async move {
        let exit = execute(&config, id, task, &results, stop).await.unwrap_or_else(|reason| Exit {
            how: Some(Ending::NotStarted(reason).into()),
            ..Exit::default()
        });
        let _ = results.send(Kind::Exit(exit)).await;
    };
    Ok(tokio::join!(execution, delivery).1?)
}

/// Runs the task's process and passes on its output. The error says why it could not be started.
async fn execute(
    config: &Config,
    id: u64,
    task: Task,
    results: &Results,
    stop: impl Future<Output = ()>,
) -> Result<Exit, String> {
    let mut launch = task.launch.unwrap_or_default();
    if let Some(request) = &task.request {
        handler::prepare(&mut launch, request, &config.program);
    }
    let spec = Launcher::new(config).task_spec(LaunchId::of_task(id), &launch)?;
    let ((stdout, out), (stderr, err)) =
        open_pipe().and_then(|it| Ok((it, open_pipe()?))).map_err(|it| it.to_string())?;
    let workload = Workload::start(&spec, None, [out, err])?;
    let results_out = async {
        match task.request {
            Some(_) => handler::forward_events(stdout, results).await,
            None => forward_bytes(stdout, Kind::Stdout, results).await,
        }
    };
    let errors_out = forward_bytes(stderr, Kind::Stderr, results);
    Ok(tokio::join!(supervise(workload, stop), results_out, errors_out).0)
}

fn open_pipe() -> io::Result<(pipe::Receiver, OwnedFd)> {
    let (sender, receiver) = pipe::pipe()?;
    Ok((receiver, sender.into_blocking_fd()?))
}

/// Waits until the process and all that it started are gone, and ends them once `stop` is ready.
async fn supervise(workload: Workload, stop: impl Future<Output = ()>) -> Exit {
    let (mut workload, mut stop, mut exit) = (Some(workload), pin!(stop), Exit::default());
    let mut kill_at = None;
    loop {
        tokio::select! {
            event = Workload::next_event(&mut workload) => {
                let WorkloadEvent::Reaped { root, is_gone } = event else { continue };
                if let Some(ending) = root {
                    (exit.how, kill_at) = (Some(ending.into()), Some(Instant::now()));
                }
                if is_gone {
                    return exit;
                }
            }
            () = &mut stop, if kill_at.is_none() => {
                workload.iter_mut().for_each(Workload::terminate);
                (exit.ordered, kill_at) = (true, Some(Instant::now() + STOP_GRACE));
            }
            () = sleep_until(kill_at.unwrap_or_else(Instant::now)), if kill_at.is_some() => {
                workload.iter_mut().for_each(Workload::kill);
                kill_at = Some(Instant::now() + KILL_INTERVAL);
            }
        }
    }
}

/// Output that no caller takes any more is still read, so that the process can end in order.
async fn forward_bytes(mut pipe: pipe::Receiver, event: fn(Vec<u8>) -> Kind, results: &Results) {
    let mut chunk = vec![0; CHUNK_BYTES];
    while let Ok(length @ 1..) = pipe.read(&mut chunk).await {
        let _ = results.send(event(chunk[..length].to_vec())).await;
    }
}
