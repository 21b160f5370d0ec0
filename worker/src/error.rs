use std::io;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::{DeviceError, RingError};

/// Why a rank cannot take part in its job.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(
        "WORLD_SIZE is {0}, but no supervisor started this process, so it cannot find its peers\n\
         Start it with `supervisor up`, or unset WORLD_SIZE to run it as a ring of one."
    )]
    Unsupervised(String),
    #[error(
        "{name} must be {expected}\n\
         The supervisor sets it: let it through any wrapper, and do not set it in the job's [env]."
    )]
    #[non_exhaustive]
    Environment { name: &'static str, expected: &'static str },
    #[error("this process has attached already; call Worker::attach once and pass the worker on")]
    AttachedTwice,
    #[error("cannot open the counter page {}: {cause}", path.display())]
    #[non_exhaustive]
    Page { path: PathBuf, cause: io::Error },
    #[error("cannot listen for the other ranks on {address}: {cause}")]
    #[non_exhaustive]
    Listen { address: IpAddr, cause: io::Error },
    #[error("the supervisor has not formed a ring in {0:?}; see `supervisor status`")]
    Abandoned(Duration),
    #[error("the system refused the worker a thread or a descriptor: {0}")]
    Resources(io::Error),
    #[error("this process was kept warm, and cannot take up its rank: {0}")]
    Parked(io::Error),
    #[error("RINGKEEPER_TRANSPORT is {0:?}; set it to auto, nccl or tcp")]
    UnknownTransport(String),
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error(transparent)]
    Checkpoint(#[from] crate::checkpoint::Error),
    /// Lets a program with no error type of its own use `?` on collectives.
    #[error(transparent)]
    Ring(#[from] RingError),
}
