//! The page as a Rust type, and how it is made and mapped.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::{MmapMut, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

const MAGIC: u64 = u64::from_ne_bytes(*b"RINGPAGE");
const VERSION: u64 = 1;
const BYTES: usize = 32 * 1024;
const FUNCTIONS: usize = 12;
/// How many slots are claimed by compare-and-swap. The rest are claimed under `flock`.
pub const ATOMIC_SLOTS: usize = 96;
/// The first slot that may count the messages of one peer, so that peers leave room for communicators.
pub const FIRST_PEER_SLOT: usize = 64;

#[repr(C)]
pub struct Page {
    magic: AtomicU64,
    version: AtomicU64,
    pub heartbeat: AtomicU64,
    pub step_plus_one: AtomicU64,
    pub busy: AtomicU64,
    _reserved: [AtomicU64; 27],
    pub slots: [Slot; 127],
}

#[repr(C)]
pub struct Slot {
    pub owner: AtomicU64,
    pub sequence: AtomicU64,
    pub communicator: AtomicU64,
    pub latest_is_for: AtomicU64,
    pub latest: [AtomicU64; 2],
    pub label: AtomicU64,
    pub enqueued: AtomicU64,
    pub entered: [AtomicU64; FUNCTIONS],
    pub finished: [AtomicU64; FUNCTIONS],
}

const _: () = assert!(size_of::<Page>() == BYTES);

/// Makes an empty page that nobody can resize. Others open it as `/proc/<pid>/fd/<n>`.
pub fn create() -> io::Result<OwnedFd> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let mut file = File::from(memfd_create("ringkeeper-page", flags)?);
    write_blank(&mut file)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file.into())
}

/// Makes an empty page as a private file, which can be mounted into a container. It replaces
/// whatever was at `path`.
pub fn create_at(path: &Path) -> io::Result<()> {
    // Remove the old file, since truncating it would kill a process that still has it mapped.
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    write_blank(&mut File::options().write(true).create_new(true).mode(0o600).open(path)?)
}

/// Writes an empty page. It leaves no holes, since a store to a hole would be fatal on a full disk.
fn write_blank(file: &mut File) -> io::Result<()> {
    let mut blank = [MAGIC, VERSION].map(u64::to_ne_bytes).concat();
    blank.resize(BYTES, 0);
    file.write_all(&blank)
}

/// A mapping that was a page of our version when it was made.
#[derive(Debug)]
pub struct Mapped(MmapRaw);

impl Mapped {
    pub fn new(map: MmapRaw) -> io::Result<Self> {
        if map.len() < BYTES {
            return Err(invalid("it is too short to be a counter page"));
        }
        let page = Self(map);
        match (page.magic.load(Relaxed), page.version.load(Relaxed)) {
            (MAGIC, VERSION) => Ok(page),
            (MAGIC, other) => Err(invalid(&format!(
                "the counter page has version {other} and this build knows {VERSION}; \
                 build the program and the supervisor from the same release"
            ))),
            _ => Err(invalid("it is not a counter page")),
        }
    }

    /// A private copy of what `file` holds now.
    pub fn copy_of(file: &File) -> io::Result<Self> {
        let mut copy = MmapMut::map_anon(BYTES)?;
        file.read_exact_at(&mut copy, 0)?;
        Self::new(copy.into())
    }
}

impl Deref for Mapped {
    type Target = Page;

    #[inline]
    fn deref(&self) -> &Page {
        // SAFETY: the mapping is page-aligned, long enough (see `new`) and lives as long as `self`.
        // `Page` is all atomics, so any bytes are valid and other processes may change them.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

fn invalid(reason: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason)
}
