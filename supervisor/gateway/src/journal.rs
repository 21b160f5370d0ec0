//! A private, bounded folder of append-only entries, one for each request.
//!
//! An append has reached the kernel when it returns, so it outlives this process, though not the
//! machine. It cannot fail: what the disk refuses stays in memory, and is offered again next time.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use crate::keys::Caller;
use crate::limits::Retention;

const EXTENSION: &str = ".jsonl";
const NAME_DIGITS: usize = 32;
const SERIAL_DIGITS: usize = 8;
const WARN_EVERY: Duration = Duration::from_mins(1);

/// Names an entry, and is safe as a file's name whatever the client sent.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Name(String);

impl Name {
    pub fn of_key(caller: Caller, idempotency_key: &[u8]) -> Self {
        let hash = blake3::keyed_hash(caller.0.as_bytes(), idempotency_key);
        Self(hash.to_hex()[..NAME_DIGITS].into())
    }

    pub fn of_number(high: u64, low: u64) -> Self {
        Self(format!("{high:016x}{low:016x}"))
    }

    /// An answer's id, from which its entry can be found again.
    pub fn id(&self, prefix: &str, serial: u32) -> String {
        format!("{prefix}{}{serial:0SERIAL_DIGITS$x}", self.0)
    }

    pub fn within_id(id: &str) -> Option<Self> {
        let name =
            id.get(id.len().checked_sub(NAME_DIGITS + SERIAL_DIGITS)?..)?.get(..NAME_DIGITS)?;
        name.bytes().all(|byte| byte.is_ascii_hexdigit()).then(|| Self(name.into()))
    }
}

pub struct Journal {
    folder: PathBuf,
    retention: Retention,
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    entries: HashMap<Name, Entry>,
    warned_at: Option<Instant>,
}

#[derive(Default)]
struct Entry {
    /// How much of the file counts.
    written: u64,
    /// What follows that.
    unwritten: Vec<u8>,
    /// `None` while its request is open, which keeps it from being removed.
    closed_at: Option<SystemTime>,
}

impl Entry {
    fn bytes(&self) -> u64 {
        self.written + self.unwritten.len() as u64
    }
}

impl Journal {
    pub fn open(folder: PathBuf, retention: Retention) -> Self {
        let journal = Self { folder, retention, index: Mutex::default() };
        match take_stock(&journal.folder) {
            Ok(entries) => journal.index().entries = entries,
            Err(error) => journal.warn(&mut journal.index(), &error),
        }
        journal
    }

    /// Gives `parse` an entry, and keeps as many bytes as it finds sound.
    pub fn recall<T>(
        &self,
        name: &Name,
        parse: impl FnOnce(&[u8]) -> Option<(T, usize)>,
    ) -> io::Result<Option<T>> {
        let mut index = self.index();
        let Some(entry) = index.entries.get_mut(name) else { return Ok(None) };
        let mut bytes = match fs::read(self.path(name)) {
            Err(error) if entry.written == 0 || error.kind() == io::ErrorKind::NotFound => {
                Vec::new()
            }
            read => read?,
        };
        bytes.truncate(entry.written as usize);
        let on_disk = bytes.len();
        if on_disk as u64 == entry.written {
            bytes.extend(&entry.unwritten);
        }
        let (parsed, sound) =
            parse(&bytes).map_or((None, 0), |(parsed, sound)| (Some(parsed), sound));
        entry.written = sound.min(on_disk) as u64;
        entry.unwritten.truncate(sound.saturating_sub(on_disk));
        if sound < on_disk {
            File::options().write(true).open(self.path(name))?.set_len(entry.written)?;
        }
        Ok(parsed)
    }

    /// Keeps an entry, be it new or old, until [`Self::close`].
    pub fn hold(&self, name: &Name) {
        self.index().entries.entry(name.clone()).or_default().closed_at = None;
    }

    pub fn append(&self, name: &Name, bytes: &[u8]) {
        let mut index = self.index();
        let entry = index.entries.entry(name.clone()).or_default();
        entry.unwritten.extend(bytes);
        // Opening it each time costs microseconds, and saves a descriptor for each open stream.
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(self.path(name));
        match file.and_then(|file| file.write_all_at(&entry.unwritten, entry.written)) {
            Ok(()) => entry.written += std::mem::take(&mut entry.unwritten).len() as u64,
            Err(error) => self.warn(&mut index, &error),
        }
    }

    pub fn close(&self, name: &Name) {
        let mut index = self.index();
        match index.entries.get_mut(name) {
            Some(entry) if entry.bytes() > 0 => entry.closed_at = Some(SystemTime::now()),
            _ => self.remove(&mut index, name),
        }
        self.trim(&mut index);
    }

    /// Removes entries as they expire, and sleeps in between.
    pub async fn expire(&self) -> Infallible {
        loop {
            let oldest = self.trim(&mut self.index());
            tokio::time::sleep(self.retention.age.saturating_sub(oldest)).await;
        }
    }

    /// Brings the journal within its bounds. No entry that is left is older than the result.
    fn trim(&self, index: &mut Index) -> Duration {
        let now = SystemTime::now();
        let age = |entry: &Entry| Some(now.duration_since(entry.closed_at?).unwrap_or_default());
        let expired = |_: &Name, entry: &mut Entry| age(entry) >= Some(self.retention.age);
        for (name, _) in index.entries.extract_if(expired) {
            let _ = fs::remove_file(self.path(&name));
        }
        let mut bytes: u64 = index.entries.values().map(Entry::bytes).sum();
        while index.entries.len() > self.retention.entries || bytes > self.retention.bytes {
            let closed = index.entries.iter().filter(|(_, entry)| entry.closed_at.is_some());
            let Some((name, entry)) = closed.min_by_key(|(_, entry)| entry.closed_at) else {
                break;
            };
            bytes -= entry.bytes();
            let name = name.clone();
            self.remove(index, &name);
        }
        index.entries.values().filter_map(age).max().unwrap_or_default()
    }

    fn remove(&self, index: &mut Index, name: &Name) {
        index.entries.remove(name);
        let _ = fs::remove_file(self.path(name));
    }

    fn warn(&self, index: &mut Index, error: &io::Error) {
        if index.warned_at.is_none_or(|then| then.elapsed() >= WARN_EVERY) {
            index.warned_at = Some(Instant::now());
            tracing::warn!(
                "cannot write the journal in {:?}: {error}; answers go on from memory, \
                 but would not survive a restart of the gateway",
                self.folder
            );
        }
    }

    fn path(&self, name: &Name) -> PathBuf {
        self.folder.join(format!("{}{EXTENSION}", name.0))
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.index.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Makes the folder private, and lists what an earlier gateway left in it.
fn take_stock(folder: &Path) -> io::Result<HashMap<Name, Entry>> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    fs::set_permissions(folder, Permissions::from_mode(0o700))?;
    let entry = |file: fs::DirEntry| {
        let name = file.file_name().to_str()?.strip_suffix(EXTENSION)?.to_owned();
        let facts = file.metadata().ok()?;
        let closed_at = Some(facts.modified().ok()?);
        Some((Name(name), Entry { written: facts.len(), unwritten: Vec::new(), closed_at }))
    };
    Ok(fs::read_dir(folder)?.filter_map(|file| entry(file.ok()?)).collect())
}
