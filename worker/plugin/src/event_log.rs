//! Writes each of NCCL's events to the file that `RINGKEEPER_NCCL_EVENTS` names, if it is set. That
//! costs a system call an event, so it is for `supervisor selftest` and for bug reports.

use std::fs::File;
use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use crate::descriptor::{Coll, Event, P2p, ProxyOp};
use crate::handle::{Handle, Kind};

const VARIABLE: &str = "RINGKEEPER_NCCL_EVENTS";

static FILE: OnceLock<File> = OnceLock::new();

pub fn open() {
    let Some(path) = std::env::var_os(VARIABLE).filter(|_| !is_open()) else { return };
    match File::options().append(true).create(true).open(&path) {
        Ok(file) => _ = FILE.set(file),
        Err(error) => {
            crate::warn(&format!("cannot open {} for {VARIABLE}: {error}", path.display()));
        }
    }
}

#[inline]
pub fn is_open() -> bool {
    FILE.get().is_some()
}

/// Logs a start. An event that the plugin does not track gets a handle, so that its stop is seen.
pub fn started(context: Handle, event: Event, tracked: Option<Handle>) -> Handle {
    static UNTRACKED: AtomicU64 = AtomicU64::new(0);
    let handle =
        tracked.unwrap_or_else(|| context.with(Kind::Logged, UNTRACKED.fetch_add(1, Relaxed)));
    let description = match event {
        Event::Group => "Group".into(),
        Event::Coll {
            detail: Coll { function, sequence, count, channels, algorithm, .. }, ..
        } => {
            let [function, algorithm] = [function, algorithm].map(|it| it.bytes().escape_ascii());
            format!(
                "Coll func={function} seq={sequence} count={count} channels={channels} \
                 algo={algorithm}"
            )
        }
        Event::P2p { detail: P2p { function, count, peer, .. }, .. } => {
            format!("P2p func={} count={count} peer={peer}", function.bytes().escape_ascii())
        }
        Event::ProxyOp { parent, detail: ProxyOp { pid, channel, peer, is_send, .. } } => {
            let parent = parent.bits();
            format!(
                "ProxyOp parent={parent:x} pid={pid} channel={channel} peer={peer} send={is_send}"
            )
        }
        Event::KernelCh { parent, channel } => {
            format!("KernelCh parent={:x} channel={channel}", parent.bits())
        }
    };
    write(&format!("start handle={:x} {description}", handle.bits()));
    handle
}

#[cold]
pub fn stopped(handle: Handle) {
    write(&format!("stop handle={:x}", handle.bits()));
}

fn write(line: &str) {
    let microseconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
    if let Some(mut file) = FILE.get() {
        // One write for the whole line keeps the lines of several threads apart.
        let _ = file.write_all(format!("{microseconds} {line}\n").as_bytes());
    }
}
