//! Reads the lines of a rank's notes in which the Python hook says what the script is doing.
//!
//! `ringkeeper_hook/watcher.py` writes the notes.

use crate::signal::{LOST_PEER_PHRASES, Process};

const HANDLING: &str = "is handling an exception: ";
const IN_RENDEZVOUS: &str = "waits in init_process_group";

/// Whether the script waits for its peers to make their first process group with it.
pub(super) fn is_in_rendezvous(process: &Process) -> bool {
    process.is_alive()
        && process.counters.is_empty()
        && process.notes.iter().any(|it| it == IN_RENDEZVOUS)
}

/// The collectives in which the script waits, each as its place and its function, such as
/// "collective 7 of gloo group 0" and "gloo:broadcast".
pub(super) fn awaited_collectives(process: &Process) -> impl Iterator<Item = (&str, &str)> {
    process.notes.iter().enumerate().filter_map(|(index, line)| {
        let place = line.strip_prefix("waits in ")?;
        let (number, _) = place.strip_prefix("collective ")?.split_once(' ')?;
        let calls = process.notes[index + 1..].iter().map_while(|line| line.strip_prefix("  "));
        let (_, call) = calls.filter_map(|it| it.split_once(": ")).find(|(it, _)| *it == number)?;
        Some((place, call.split([' ', ',']).next()?))
    })
}

/// The exception that the script is handling. Python prints it only once its `finally` has ended.
pub(super) fn exception(process: &Process) -> Option<&str> {
    process.notes.iter().find_map(|line| line.strip_prefix(HANDLING))
}

/// Whether that exception says that a peer went away.
pub(super) fn has_lost_a_peer(process: &Process) -> bool {
    let mut lines = process.notes.iter().skip_while(|line| !line.starts_with(HANDLING));
    lines.any(|line| LOST_PEER_PHRASES.iter().any(|it| line.contains(it)))
}
