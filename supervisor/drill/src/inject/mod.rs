//! Carries out a fault's task on its node: injects one fault, holds it, and undoes it.
//!
//! The fault is undone when its time is up or the process is signalled, which the task's runner
//! does once the drill cancels the task or is gone. Whatever an injection changes is held by a
//! guard, so dropping the injection's future undoes it.

mod cgroup;
mod checkpoint_store;
mod network;
mod nft;
pub(crate) mod processes;
mod ranks;
mod sockets;

use std::future::pending;
use std::io;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ringkeeper_host::Home;
use ringkeeper_proto::fault::daemon::Which;
use ringkeeper_proto::fault::fault_event::Kind;
use ringkeeper_proto::fault::fault_request::Injection;
use ringkeeper_proto::fault::{FaultRequest, Injected, Processes};
use ringkeeper_proto::millis;
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use self::processes::{RunProcesses, StopGuard};

/// Clocks that differ by more than this cannot make two faults coincide, and must not delay one.
pub(crate) const MAX_START_DELAY: Duration = Duration::from_secs(3);
/// An injection that has not taken effect after this long is given up. It is longer than
/// the wait for orphans to end, so that a search can report them.
pub(crate) const INJECTION_TIMEOUT: Duration = Duration::from_secs(12);

/// Why a fault cannot be injected, in words that can follow "skipped:".
type Refusal = String;

/// Carries out a request on this machine, and passes each event to `send`. It returns once the
/// fault is undone.
pub async fn run(
    home: &Home,
    request: FaultRequest,
    send: &(dyn Fn(Kind) + Sync),
) -> io::Result<()> {
    let FaultRequest { run, not_before_ms, duration_ms, injection } = request;
    let mut terminations = signal(SignalKind::terminate())?;
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut hangups = signal(SignalKind::hangup())?;
    let notifier = Notifier { send, is_injected: Notify::new() };
    let time_is_up = async {
        if timeout(INJECTION_TIMEOUT, notifier.is_injected.notified()).await.is_ok() {
            sleep(Duration::from_millis(duration_ms)).await;
        }
    };
    let held = async {
        let delay = not_before_ms.saturating_sub(unix_millis(SystemTime::now()));
        sleep(Duration::from_millis(delay).min(MAX_START_DELAY)).await;
        tokio::select! {
            biased;
            outcome = inject(RunProcesses { home, run }, injection, &notifier) => outcome,
            () = time_is_up => Ok(()),
        }
    };
    tokio::select! {
        outcome = held => outcome.unwrap_or_else(|refusal| send(Kind::Refused(refusal))),
        _ = terminations.recv() => {}
        _ = interrupts.recv() => {}
        _ = hangups.recv() => {}
    }
    send(Kind::UndoneAtMs(unix_millis(SystemTime::now())));
    Ok(())
}

/// Injects the fault and holds it. It returns only if there is nothing to hold.
async fn inject(
    run: RunProcesses<'_>,
    injection: Option<Injection>,
    notifier: &Notifier<'_>,
) -> Result<(), Refusal> {
    if run.home.drill_ban().exists() {
        return Err("its machine forbids drills".into());
    }
    match injection.ok_or("its node's release does not know this fault")? {
        Injection::Kill(it) => ranks::kill(run, it.pid, notifier),
        Injection::KillTwice(it) => ranks::kill_twice(run, it, notifier).await,
        Injection::Freeze(it) => notifier.hold(StopGuard::new(run.tree(it.pid)?)).await,
        Injection::Throttle(it) => ranks::throttle(run, it, notifier).await,
        Injection::Misbehave(it) => notifier.hold(ranks::misbehave(run, it).await?).await,
        Injection::StopNode(it) => notifier.hold(ranks::stop_node(run, it)?).await,
        Injection::CutLink(it) => network::cut_link(run, it, notifier).await,
        Injection::CutEtcd(it) => network::cut_etcd(run.home, &it.urls, notifier).await,
        Injection::HideStore(it) => notifier.hold(checkpoint_store::hide(it.store.into())?).await,
        Injection::CorruptShard(it) => {
            notifier.hold(checkpoint_store::corrupt(run, it).await?).await
        }
        Injection::KillController(it) => kill_daemon(run, Some(Which::Controller(it)), notifier),
        Injection::KillDaemon(it) => kill_daemon(run, it.which, notifier),
        Injection::FreezeDaemon(it) => {
            notifier.hold(StopGuard::new(vec![run.daemon(it.which)?])).await
        }
        Injection::FindOrphans(members) => {
            let pids = run.lasting_orphans(&members.pids).await;
            (notifier.send)(Kind::Orphans(Processes { pids }));
            Ok(())
        }
    }
}

fn kill_daemon(run: RunProcesses, it: Option<Which>, notifier: &Notifier) -> Result<(), Refusal> {
    run.daemon(it)?.signal(Signal::KILL);
    notifier.injected(None);
    Ok(())
}

/// Tells the drill that a fault has taken effect, and starts the time for which it is held.
struct Notifier<'a> {
    send: &'a (dyn Fn(Kind) + Sync),
    is_injected: Notify,
}

impl Notifier<'_> {
    /// Reports the injection, and keeps its guard until this future is dropped.
    async fn hold<T>(&self, _guard: T) -> Result<(), Refusal> {
        self.injected(None);
        pending().await
    }

    fn injected(&self, pid: Option<u32>) {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        (self.send)(Kind::Injected(Injected { at_ms: unix_millis(SystemTime::now()), host, pid }));
        self.is_injected.notify_one();
    }
}

/// A time as it travels in a fault's messages.
pub(crate) fn unix_millis(time: SystemTime) -> u64 {
    millis(time.duration_since(UNIX_EPOCH).unwrap_or_default())
}
