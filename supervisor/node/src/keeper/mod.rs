//! A tiny process over one rank: it reaps the rank's descendants, holds its output, counter page
//! and exit status, and ends them all.
//!
//! It outlives its node daemon for a while, so that restarting that does not touch the rank.

mod output;
pub(crate) mod protocol;
mod tree;

use std::future::pending;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use ringkeeper_host::process::Identity;
use ringkeeper_proto::local;
use rustix::process::Signal;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep_until};
use tokio_stream::StreamExt;

use self::output::Output;
use self::protocol::{Charge, Ending, Exit, Link, Order, State};
use self::tree::Tree;

const ADOPTION_WITHIN: Duration = Duration::from_secs(30);
/// What a rank has between SIGTERM and SIGKILL when nobody is left to say.
const LAST_GRACE: Duration = Duration::from_secs(1);
/// A tree may fork while it is being killed, so it is killed until it is gone.
const KILL_AGAIN: Duration = Duration::from_millis(20);

/// Keeps the rank that the node names on standard input, which is a socket.
pub async fn run() -> io::Result<()> {
    let stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    stream.set_nonblocking(true)?;
    let mut node = Link::new(stream.try_into()?);
    let Some(charge) = node.receive::<Charge>().await else { return Ok(()) };

    let mut daemons = local::incoming(&charge.socket)?;
    let mut children = signal(SignalKind::child())?;
    let mut terminations = signal(SignalKind::terminate())?;
    let mut owner_ended = std::pin::pin!(ended(charge.owner.clone()));
    let mut keeper = Keeper::start(&charge, node)?;
    keeper.tell().await;

    while !(keeper.is_dismissed && keeper.tree.is_none()) {
        tokio::select! {
            () = keeper.output.pump() => {}
            _ = children.recv() => keeper.reap().await,
            order = orders(&mut keeper.node) => keeper.obey(order),
            Some(Ok(daemon)) = daemons.next() => keeper.be_adopted(Link::new(daemon)).await,
            () = until(keeper.kill_at) => keeper.kill(),
            () = until(keeper.abandoned_at), if !keeper.is_dismissed => keeper.leave(),
            () = &mut owner_ended, if !keeper.is_dismissed => keeper.leave(),
            _ = terminations.recv() => keeper.leave(),
        }
    }
    let _ = std::fs::remove_file(&charge.socket);
    keeper.output.close();
    Ok(())
}

struct Keeper {
    node: Option<Link>,
    /// Until all of it is gone.
    tree: Option<Tree>,
    output: Output,
    _page: OwnedFd,
    state: State,
    started: Instant,
    /// How the rank ended, and when.
    exit: Option<(Exit, Instant)>,
    is_stopping_gently: bool,
    kill_at: Option<Instant>,
    abandoned_at: Option<Instant>,
    is_dismissed: bool,
}

impl Keeper {
    fn start(charge: &Charge, node: Link) -> io::Result<Self> {
        let (keeper, page) = (std::process::id(), ringkeeper_page::create()?);
        let page_path = PathBuf::from(format!("/proc/{keeper}/fd/{}", page.as_raw_fd()));
        let (output, pipes) = Output::open(charge.log.clone())?;
        let (tree, exit) = match Tree::spawn(charge, &page_path, pipes) {
            Ok(tree) => (Some(tree), None),
            Err(reason) => (None, Some((Exit::now(Ending::NotStarted(reason)), Instant::now()))),
        };
        let pid = tree.as_ref().map(|tree| tree.root);
        Ok(Self {
            node: Some(node),
            tree,
            output,
            _page: page,
            state: State { keeper, pid, page: Some(page_path), ..State::default() },
            started: Instant::now(),
            exit,
            is_stopping_gently: false,
            kill_at: None,
            abandoned_at: None,
            is_dismissed: false,
        })
    }

    fn obey(&mut self, order: Option<Order>) {
        match order {
            Some(Order::Stop(grace)) => self.stop(grace),
            Some(Order::Dismiss) => {
                self.is_dismissed = true;
                self.kill();
            }
            None => (self.node, self.abandoned_at) = (None, Some(Instant::now() + ADOPTION_WITHIN)),
        }
    }

    async fn be_adopted(&mut self, node: Link) {
        (self.node, self.abandoned_at) = (Some(node), None);
        self.tell().await;
    }

    fn leave(&mut self) {
        self.is_dismissed = true;
        self.stop(LAST_GRACE);
    }

    fn stop(&mut self, grace: Duration) {
        let Some(tree) = &mut self.tree else { return };
        if !std::mem::replace(&mut self.is_stopping_gently, true) {
            tree.signal(Signal::TERM);
            // A stopped process would sit on its SIGTERM.
            tree.signal(Signal::CONT);
        }
        let deadline = Instant::now() + grace;
        self.kill_at = Some(self.kill_at.map_or(deadline, |set| set.min(deadline)));
    }

    fn kill(&mut self) {
        self.kill_at = self.tree.as_mut().map(|tree| {
            tree.signal(Signal::KILL);
            Instant::now() + KILL_AGAIN
        });
    }

    async fn reap(&mut self) {
        let Some(tree) = &self.tree else { return };
        let (reaped, ordered) = (tree.reap(), tree.was_ordered);
        if reaped.is_gone {
            self.tree = None;
        }
        if let Some(how) = reaped.root {
            let exit = Exit { ordered, last_lines: self.output.drain(), ..Exit::now(how) };
            self.exit = Some((exit, Instant::now()));
            if !self.is_stopping_gently {
                self.kill();
            }
        } else if !reaped.is_gone {
            return;
        }
        self.tell().await;
    }

    async fn tell(&mut self) {
        let is_gone = self.tree.is_none();
        // A wrapper script dies of SIGTERM at once, while the program under it may be saving.
        let exit = self.exit.clone().filter(|_| is_gone || !self.is_stopping_gently);
        let exit = exit.map(|(exit, at)| Exit { age: at.elapsed(), ..exit });
        let state = State { age: self.started.elapsed(), exit, is_gone, ..self.state.clone() };
        if let Some(node) = &mut self.node {
            // If the daemon is gone, reading from it says so next.
            let _ = node.send(&state).await;
        }
    }
}

impl Exit {
    pub(crate) fn now(how: Ending) -> Self {
        Self { how, ordered: false, age: Duration::ZERO, last_lines: Vec::new() }
    }
}

async fn orders(node: &mut Option<Link>) -> Option<Order> {
    match node {
        Some(node) => node.receive().await,
        None => pending().await,
    }
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}

async fn ended(owner: Option<Identity>) {
    let Some(owner) = owner else { return pending().await };
    let Some(process) = owner.watch() else { return };
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as it is owned.
    match unsafe { AsyncFd::register_with_interest(process, Interest::READABLE) } {
        Ok(process) => drop(process.readable().await),
        Err(_) => pending().await,
    }
}
