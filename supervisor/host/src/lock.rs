//! Lets one daemon of a kind run in a home. The kernel frees the lock however its holder ends.

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;
use rustix::process::{Flock, FlockType, fcntl_getlk};

/// A POSIX lock, since unlike `flock` it can be looked at without being taken, and no child
/// inherits it. Its holder must not look: closing any handle of the file would free it.
#[derive(Debug)]
pub struct Lock {
    _file: File,
}

impl Lock {
    /// `None` if another process has it.
    pub fn take(path: &Path) -> io::Result<Option<Self>> {
        let file = File::options().create(true).append(true).open(path)?;
        match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => Ok(Some(Self { _file: file })),
            Err(Errno::AGAIN | Errno::ACCESS) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    pub fn is_held(path: &Path) -> bool {
        let holder = |file| fcntl_getlk(file, &Flock::from(FlockType::WriteLock)).ok().flatten();
        File::open(path).ok().and_then(holder).is_some()
    }
}
