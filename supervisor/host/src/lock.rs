//! Lets one daemon of a kind run in a home. The kernel frees the lock however its holder ends.

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Flock, FlockType, fcntl_getlk};

use crate::process::Identity;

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

    /// Blocks until it is free.
    pub fn wait(path: &Path) -> io::Result<Self> {
        let file = File::options().create(true).append(true).open(path)?;
        retry_on_intr(|| fcntl_lock(&file, FlockOperation::LockExclusive))?;
        Ok(Self { _file: file })
    }

    pub fn is_held(path: &Path) -> bool {
        held(path).is_some()
    }

    /// `None` also if the holder is in a pid namespace that we cannot see.
    pub fn holder(path: &Path) -> Option<Identity> {
        let pid = held(path)?.pid?;
        let holder = Identity::of(pid.as_raw_pid().try_into().ok()?)?;
        (held(path)?.pid == Some(pid)).then_some(holder)
    }
}

fn held(path: &Path) -> Option<Flock> {
    fcntl_getlk(File::open(path).ok()?, &Flock::from(FlockType::WriteLock)).ok()?
}
