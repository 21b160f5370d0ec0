//! The keeper, a tiny process over one rank. It reaps the rank's descendants, holds its output,
//! counter page and exit status, and ends all of its processes.
//!
//! A keeper outlives its node daemon for a while, so restarting the daemon does not touch the rank.

mod daemon_watch;
mod output;
mod output_analyzer;
mod parked;
mod process_tree;
pub(crate) mod protocol;
pub(crate) mod rank_files;
mod start_marks;
pub(crate) mod workload;

use std::future::pending;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use ringkeeper_host::cgroup::Cgroup;
use ringkeeper_host::process::{self, Identity};
use ringkeeper_proto::local;
use rustix::process::Signal;
use serde::de::DeserializeOwned;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep_until};
use tokio_stream::StreamExt;

use self::daemon_watch::{Action, DaemonWatch};
use self::output::Output;
use self::protocol::{Connection, Ending, Exit, LaunchSpec, State};
use self::rank_files::RankFiles;
use self::workload::{Workload, WorkloadEvent};
use crate::launch_rules::Order;

/// The time between SIGTERM and SIGKILL when the keeper stops a rank without an order.
const DEFAULT_STOP_GRACE: Duration = Duration::from_secs(1);
/// How often SIGKILL is repeated until a tree is gone, since it may fork while it is being killed.
const KILL_INTERVAL: Duration = Duration::from_millis(20);
/// The node is told of news in the output at once, but no more often than this.
const MIN_ERROR_INTERVAL: Duration = Duration::from_millis(50);

/// Runs a keeper. Standard input is a socket, on which the node says what to launch.
pub async fn run() -> io::Result<()> {
    let stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    stream.set_nonblocking(true)?;
    let mut node = Connection::new(stream.try_into()?);
    let Some(mut spec) = node.receive::<LaunchSpec>().await.transpose()? else { return Ok(()) };

    // The kernel sends SIGHUP to a stopped keeper whose daemon dies, since that orphans its process
    // group. The signal is caught, because a rank would inherit the setting to ignore it.
    let _hangups = signal(SignalKind::hangup())?;
    let mut terminations = signal(SignalKind::terminate())?;
    let mut owner_ended = std::pin::pin!(ended(spec.owner.clone()));
    let mut keeper = Keeper::new(node, spec.log.clone())?;
    keeper.cgroup = spec.cgroup_link.as_deref().and_then(Cgroup::create);
    let mut parked = None;
    if spec.is_parked {
        keeper.start(&mut spec);
        let woken = tokio::select! {
            spec = keeper.stay_parked() => spec,
            () = &mut owner_ended => None,
            _ = terminations.recv() => None,
        };
        let Some(woken) = woken else {
            keeper.kill_parked().await;
            keeper.close();
            return Ok(());
        };
        parked = Some(std::mem::replace(&mut spec, woken));
    }
    let mut daemons = local::incoming(&spec.socket)?;
    if let (Some(cgroup), Some(link), Some(_)) = (&mut keeper.cgroup, &spec.cgroup_link, &parked) {
        // A daemon ends the cgroup of any launch that has no socket, as that of the spare has not.
        cgroup.move_link(link);
    }
    match parked {
        // The next daemon may have looked for keepers before the socket was there. It would then
        // start the rank a second time.
        _ if keeper.node.as_mut().is_some_and(Connection::is_closed) => {
            keeper.kill_parked().await;
            (keeper.node, keeper.is_dismissed) = (None, true);
        }
        Some(parked) => keeper.wake(&parked, &mut spec).await,
        None => keeper.start(&mut spec),
    }
    keeper.pipes = None;
    keeper.send_state().await;

    while !(keeper.is_dismissed && keeper.workload.is_none()) {
        let errors_due = keeper.errors_due();
        tokio::select! {
            () = keeper.output.pump() => {}
            () = until(errors_due) => keeper.send_errors().await,
            event = Workload::next_event(&mut keeper.workload) => keeper.handle_event(event).await,
            order = receive(&mut keeper.node) => keeper.obey(order),
            Some(Ok(daemon)) = daemons.next() => keeper.attach_to(Connection::new(daemon)).await,
            () = until(keeper.kill_at) => keeper.kill(),
            () = sleep_until(keeper.daemon_watch.next_check), if !keeper.is_dismissed => {
                keeper.check_daemon().await;
            }
            () = &mut owner_ended, if !keeper.is_dismissed => keeper.shut_down(),
            _ = terminations.recv() => keeper.shut_down(),
        }
    }
    let _ = std::fs::remove_file(&spec.socket);
    keeper.close();
    Ok(())
}

struct Keeper {
    node: Option<Connection>,
    /// `None` once all of the rank's processes are gone.
    workload: Option<Workload>,
    cgroup: Option<Cgroup>,
    output: Output,
    /// The writing ends of the output pipes, kept for as long as a rank may still be started.
    pipes: Option<[OwnedFd; 2]>,
    rank_files: RankFiles,
    state: State,
    started: Instant,
    /// How the rank ended, and when.
    exit: Option<(Exit, Instant)>,
    is_stopping_gently: bool,
    kill_at: Option<Instant>,
    daemon_watch: DaemonWatch,
    is_dismissed: bool,
    errors_sent: Instant,
}

impl Keeper {
    fn new(node: Connection, log: PathBuf) -> io::Result<Self> {
        let (output, pipes) = Output::open(log.clone())?;
        Ok(Self {
            node: Some(node),
            workload: None,
            cgroup: None,
            output,
            pipes: Some(pipes),
            rank_files: RankFiles::new()?,
            state: State { keeper: std::process::id(), log: Some(log), ..State::default() },
            started: Instant::now(),
            exit: None,
            is_stopping_gently: false,
            kill_at: None,
            daemon_watch: DaemonWatch::new(),
            is_dismissed: false,
            errors_sent: Instant::now(),
        })
    }

    fn start(&mut self, spec: &mut LaunchSpec) {
        self.rank_files.create(spec);
        self.rank_files.expose(spec, &mut self.state);
        (self.started, self.exit, self.state.ancestor) = (Instant::now(), None, None);
        let Some([out, err]) = &self.pipes else { return };
        let pipes = out.try_clone().and_then(|out| Ok([out, err.try_clone()?]));
        let start = |pipes| Workload::start(spec, self.cgroup.as_ref(), pipes);
        match pipes.map_err(|error| error.to_string()).and_then(start) {
            Ok(workload) => self.workload = Some(workload),
            Err(reason) => self.exit = Some((Exit::now(Ending::NotStarted(reason)), self.started)),
        }
        self.state.pid = self.workload.as_ref().and_then(Workload::pid);
    }

    fn obey(&mut self, order: Option<serde_json::Result<Order>>) {
        match order {
            Some(Ok(Order::Stop(grace))) => self.stop(grace),
            Some(Err(_)) => {}
            Some(Ok(Order::Dismiss)) => {
                self.is_dismissed = true;
                self.kill();
            }
            None => (self.node, self.daemon_watch) = (None, DaemonWatch::new()),
        }
    }

    async fn attach_to(&mut self, node: Connection) {
        (self.node, self.daemon_watch) = (Some(node), DaemonWatch::new());
        self.send_state().await;
    }

    async fn check_daemon(&mut self) {
        let is_heard = self.node.as_mut().is_some_and(|node| !node.has_unread());
        match self.daemon_watch.check(is_heard) {
            Action::Probe => self.send_state().await,
            Action::Wait => {}
            Action::ContinueDaemon => {
                if let Some(daemon) = self.node.as_mut().and_then(Connection::peer_pid) {
                    process::signal(daemon, Signal::CONT);
                }
            }
            Action::EndRank => self.shut_down(),
        }
    }

    fn close(mut self) {
        if let Some(cgroup) = self.cgroup.take() {
            cgroup.remove();
        }
        self.output.close();
    }

    fn shut_down(&mut self) {
        self.is_dismissed = true;
        self.stop(DEFAULT_STOP_GRACE);
    }

    fn stop(&mut self, grace: Duration) {
        let Some(workload) = &mut self.workload else { return };
        if !std::mem::replace(&mut self.is_stopping_gently, true) {
            workload.terminate();
        }
        let deadline = Instant::now() + grace;
        self.kill_at = Some(self.kill_at.map_or(deadline, |set| set.min(deadline)));
    }

    fn kill(&mut self) {
        self.kill_at = self.workload.as_mut().map(|workload| {
            workload.kill();
            // This also reaches a process that has become another user's.
            self.cgroup.iter().for_each(Cgroup::kill);
            Instant::now() + KILL_INTERVAL
        });
    }

    async fn handle_event(&mut self, event: WorkloadEvent) {
        let ordered = self.workload.as_ref().is_some_and(Workload::was_ordered);
        let (root, is_gone) = match event {
            WorkloadEvent::Reaped { root, is_gone } => (root, is_gone),
            WorkloadEvent::Started { pid, ancestor } => {
                (self.state.pid, self.state.ancestor) = (Some(pid), Some(ancestor));
                self.started = Instant::now();
                return self.send_state().await;
            }
        };
        if is_gone {
            self.workload = None;
        }
        if let Some(how) = root {
            let at = Instant::now();
            self.output.drain();
            let analyzer = &mut self.output.analyzer;
            // A rank that was killed had no time to say why, and an engine that failed may exit
            // with 0.
            let has_explained = matches!(how, Ending::Code(1..) | Ending::Signal(6))
                || analyzer.diagnose().is_fatal;
            let findings = if has_explained && !ordered { analyzer.findings() } else { Vec::new() };
            let last_lines = analyzer.last_lines();
            self.exit = Some((Exit { ordered, last_lines, findings, ..Exit::now(how) }, at));
            if !self.is_stopping_gently {
                self.kill();
            }
            // A client that learns of the job's end reads the logs one last time, so they must be
            // written.
            self.output.flush().await;
        } else if !is_gone {
            return;
        }
        self.send_state().await;
    }

    fn errors_due(&self) -> Option<Instant> {
        let has_changed = self.node.is_some() && self.output.analyzer.has_changed();
        has_changed.then(|| self.errors_sent + MIN_ERROR_INTERVAL)
    }

    /// Sends the state if that cannot block. A frozen daemon must not hold up the rank's output.
    async fn send_errors(&mut self) {
        self.errors_sent = Instant::now();
        if self.node.as_mut().is_some_and(Connection::has_room) {
            self.send_state().await;
        }
    }

    async fn send_state(&mut self) {
        let is_gone = self.workload.is_none();
        // A wrapper script dies of SIGTERM at once, while the program under it may be saving.
        let exit = self.exit.clone().filter(|_| is_gone || !self.is_stopping_gently);
        let exit = exit.map(|(exit, at)| Exit { age: at.elapsed(), ..exit });
        let (age, diagnosis) = (self.started.elapsed(), self.output.analyzer.diagnose());
        let start_marks = self.output.analyzer.start_marks(self.started.into_std());
        let state = State { age, exit, is_gone, diagnosis, start_marks, ..self.state.clone() };
        if let Some(node) = &mut self.node {
            if !node.has_unread() {
                self.daemon_watch.hear();
            }
            // If the daemon is gone, the next read from it says so.
            let _ = node.send(&state).await;
        }
    }
}

impl Exit {
    pub(crate) fn now(how: Ending) -> Self {
        Self {
            how,
            ordered: false,
            age: Duration::ZERO,
            last_lines: Vec::new(),
            findings: Vec::new(),
        }
    }
}

/// The node's next message. One that cannot be decoded is logged to standard error, which the
/// keeper shares with its node.
async fn receive<T: DeserializeOwned>(
    node: &mut Option<Connection>,
) -> Option<serde_json::Result<T>> {
    let Some(node) = node else { return pending().await };
    let log = |error: &_| _ = writeln!(io::stderr(), "a keeper cannot read its node: {error}");
    Some(node.receive().await?.inspect_err(log))
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}

async fn ended(owner: Option<Identity>) {
    let Some(owner) = owner else { return pending().await };
    if owner.ended().await.is_err() {
        pending().await
    }
}
