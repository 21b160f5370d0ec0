//! Reads the notes of a rank that has stalled, so that they are ready when a verdict comes.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

/// Notes are read once a rank's counters have stood still for this long.
pub(crate) const STALL_THRESHOLD: Duration = Duration::from_millis(300);
const MAX_NOTE_BYTES: u64 = 8 << 10;
const MAX_NOTE_LINES: usize = 60;

/// Reads the end of a rank's notes. The rank may have put anything at that path, such as a pipe or
/// a link to a file that it cannot read itself.
pub(crate) fn read_notes(path: &Path) -> Option<Vec<String>> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let mut file = File::options().read(true).custom_flags(flags).open(path).ok()?;
    let length = file.metadata().ok().filter(|it| it.is_file())?.len();
    file.seek(SeekFrom::Start(length.saturating_sub(MAX_NOTE_BYTES))).ok()?;
    let mut bytes = Vec::new();
    file.take(MAX_NOTE_BYTES).read_to_end(&mut bytes).ok()?;
    let lines: Vec<_> = String::from_utf8_lossy(&bytes).lines().map(String::from).collect();
    Some(lines[lines.len().saturating_sub(MAX_NOTE_LINES)..].to_vec())
}
