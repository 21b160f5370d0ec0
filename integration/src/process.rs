//! Signals for processes that a test has started, and what `/proc` says of them.

use ringkeeper_host::process::{Stat, signal};
use rustix::process::Signal;

pub fn kill(pid: u32) {
    signal(pid, Signal::KILL);
}

pub fn freeze(pid: u32) {
    signal(pid, Signal::STOP);
}

pub fn thaw(pid: u32) {
    signal(pid, Signal::CONT);
}

pub fn interrupt(pid: u32) {
    signal(pid, Signal::INT);
}

pub fn terminate(pid: u32) {
    signal(pid, Signal::TERM);
}

pub fn is_alive(pid: u32) -> bool {
    Stat::of(pid).is_some_and(|stat| stat.state != 'Z')
}

#[track_caller]
pub fn parent(pid: u32) -> u32 {
    Stat::of(pid).expect("the process lives").parent
}
