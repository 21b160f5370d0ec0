//! Notes: the files in which ranks leave their findings. Each check has a folder for them on every
//! node, which is its ranks' working directory. `torch_rank.py` writes the same names.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use ringkeeper_terminal::print;

/// What rank 0 found, as a sentence.
pub const RESULT: &str = "result.txt";
/// Why the scenario does not apply here.
pub const SKIPPED: &str = "skipped.txt";
/// Written by the victim just before its fault. It tells that fault from an earlier one.
pub const FAULT: &str = "fault.txt";
/// The start of the name under which a rank states the error that ends it.
pub const ERROR: &str = "error-";
/// The start of the name of a rank's list of the processes that have run it, one on each line.
pub const LAUNCHES: &str = "launches-";
/// The start of the name of a rank's raw log of NCCL's profiler events.
pub const EVENTS: &str = "events-";

const MAX_NOTE_BYTES: u64 = 4 << 20;

/// The notes of a check, by name.
pub type Notes = BTreeMap<String, String>;

/// Writes a note whole, since it may be fetched at any moment.
pub fn write(name: &str, text: impl Display) -> io::Result<()> {
    ringkeeper_host::replace_file(&Path::new(".").join(name), text.to_string().as_bytes())
}

/// The notes whose names start with `prefix`.
pub fn starting_with<'a>(notes: &'a Notes, prefix: &'a str) -> impl Iterator<Item = &'a str> {
    notes.iter().filter(move |(name, _)| name.starts_with(prefix)).map(|(_, text)| text.as_str())
}

/// Prints the notes in `folder` as one JSON object.
pub fn print(folder: &Path) -> anyhow::Result<()> {
    let mut notes = Notes::new();
    for entry in fs::read_dir(folder)?.flatten() {
        let mut bytes = Vec::new();
        let file = File::open(entry.path());
        if file.and_then(|it| it.take(MAX_NOTE_BYTES).read_to_end(&mut bytes)).is_ok() {
            let name = entry.file_name().to_string_lossy().into();
            notes.insert(name, String::from_utf8_lossy(&bytes).into());
        }
    }
    print::json(&notes);
    Ok(())
}
