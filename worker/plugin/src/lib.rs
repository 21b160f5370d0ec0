//! The NCCL plugin, for programs that do not use the SDK. Its `profiler` counts their collectives,
//! sends and receives on the counter page, and its `tuner` chooses the algorithms.
//!
//! An operation is enqueued when the host has launched it, and entered when its kernel starts on the
//! GPU. It is finished when its network transfers have ended, or if it has none, when the kernel has
//! on every channel. NCCL may report a kernel's start and end too early, but never a transfer's end.
//!
//! The plugin must never disturb its host program. It reports success whatever happens, and once a
//! communicator is made it never allocates, sleeps or makes a system call. The handles that it gives
//! NCCL are numbers and not pointers, so a late or repeated event cannot touch freed memory.

#![warn(missing_docs)]

mod descriptor;
mod event_log;
mod handle;
mod lanes;
mod profiler;
mod record;
#[cfg(test)]
mod tests;
mod tracker;
mod tuner;

use std::ffi::{CStr, c_int};
use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use descriptor::{Coll, Event, P2p};
use handle::{Handle, Kind};
use lanes::Route;
use ringkeeper_page::{SELF_COUNTED, Writer};
use tracker::Tracker;

/// One tracker for each slot of the page. Each is made when first needed, and then reused.
static TRACKERS: [OnceLock<Tracker>; 96] = [const { OnceLock::new() }; _];

/// The counter page. It holds `None` without a supervisor.
static PAGE: OnceLock<Option<Writer>> = OnceLock::new();

/// This process's id, which would cost a system call to ask for at each event.
static PID: AtomicU32 = AtomicU32::new(0);

fn page() -> Option<&'static Writer> {
    let open = || {
        let path = std::env::var_os("RINGKEEPER_PAGE")?;
        let problem = |error: &io::Error| {
            warn(&format!("cannot open {}, so no collective is counted: {error}", path.display()));
        };
        Writer::open(path.as_ref()).inspect_err(problem).ok()
    };
    PAGE.get_or_init(open).as_ref()
}

fn pid() -> u32 {
    PID.load(Relaxed)
}

/// Writes a line to the rank's log. Unlike `eprintln!`, it cannot panic.
fn warn(problem: &str) {
    let _ = io::stderr().write_all(format!("ringkeeper: {problem}\n").as_bytes());
}

/// Starts to track a communicator. Before NCCL 2.27, its id comes only with its first operation.
fn open(communicator: Option<u64>, name: Option<&CStr>) -> Option<Handle> {
    let page = page().filter(|_| name != Some(SELF_COUNTED))?;
    PID.store(std::process::id(), Relaxed);
    event_log::open();
    let (index, tracker) = (TRACKERS.iter().enumerate())
        .map(|(index, tracker)| (index, tracker.get_or_init(|| Tracker::new(page))))
        .find(|(_, tracker)| tracker.claim())?;
    if let Some(communicator) = communicator {
        tracker.identify(communicator);
    }
    Some(Handle::new(Kind::Communicator, index))
}

/// Records the start of an event. NCCL reports the stop only of one that gets a handle.
#[inline(always)]
fn start(context: Handle, event: Option<Event>) -> Option<Handle> {
    match event? {
        Event::KernelCh { parent, .. } => {
            let number = parent.number_of(Kind::Operation)?;
            tracker_of(parent)?.channel_started(number).then(|| parent.with(Kind::Channel, number))
        }
        // Another process's transfer comes with a handle of that process.
        Event::ProxyOp { detail, .. } if detail.pid != pid() => None,
        Event::ProxyOp { parent, detail } => {
            let number = parent.number_of(Kind::Operation)?;
            let is_followed = tracker_of(parent)?.transfer_started(number, detail.is_send != 0);
            is_followed.then(|| parent.with(Kind::Transfer, number))
        }
        Event::Coll { communicator, detail } => enqueue_collective(context, communicator, detail),
        Event::P2p { communicator, rank, detail } => {
            enqueue_message(context, communicator, rank, detail)
        }
        Event::Group => {
            tracker_of(context)?.launched();
            // With a null handle, NCCL would leave the replays of a CUDA graph out of its own counts.
            Some(context)
        }
    }
}

#[inline(never)]
fn enqueue_collective(context: Handle, communicator: Option<u64>, call: &Coll) -> Option<Handle> {
    // The version that gives the communicator here gives no exact number of channels.
    let channels = if communicator.is_some() { 0 } else { call.channels };
    let tracker = identified(context, communicator)?;
    let number = tracker.enqueue_collective(call.signature(), channels, call.reports_transfers());
    Some(context.with(Kind::Operation, number))
}

#[inline(never)]
fn enqueue_message(
    context: Handle,
    communicator: Option<u64>,
    rank: c_int,
    call: &P2p,
) -> Option<Handle> {
    // A message to the rank itself waits for nobody, and NCCL reports no kernel for it.
    let tracker = identified(context, communicator).filter(|_| call.peer != rank)?;
    let is_send = call.function.bytes() == b"Send";
    let route = Route { own: rank as u32, peer: call.peer as u32, is_send };
    Some(context.with(Kind::Operation, tracker.enqueue_message(route)))
}

#[inline(always)]
fn stop(event: Handle) -> Option<()> {
    if let Some(number) = event.number_of(Kind::Channel) {
        tracker_of(event)?.channel_stopped(number);
    } else if let Some(number) = event.number_of(Kind::Transfer) {
        tracker_of(event)?.transfer_stopped(number);
    }
    Some(())
}

fn close(context: Handle) {
    if let Some(tracker) = tracker_of(context) {
        tracker.release();
    }
}

fn identified(context: Handle, communicator: Option<u64>) -> Option<&'static Tracker> {
    let tracker = tracker_of(context)?;
    communicator.inspect(|id| tracker.identify(*id));
    Some(tracker)
}

#[inline]
fn tracker_of(handle: Handle) -> Option<&'static Tracker> {
    TRACKERS.get(handle.tracker()?)?.get()
}
