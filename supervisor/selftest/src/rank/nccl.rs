//! NCCL's blocking interface, as engines use it. The SDK's communicator would not do, since the
//! plugin skips it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

use anyhow::{Context, Result, bail};
use libloading::Library;
use ringkeeper_collective::{Device, Nccl, NcclId};

use super::term;

/// The elements of one block, which is what each call moves.
pub const COUNT: usize = 1024;
const FLOAT32: c_int = 7;
const SUM: c_int = 0;

type Pointer = *mut c_void;

/// `ncclUniqueId`, which is passed by value.
#[repr(C)]
struct UniqueId(NcclId);

/// Calls a function of nccl.h that returns an `ncclResult_t`. Each argument is given with its type.
macro_rules! call {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        let function = function::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name))?;
        // SAFETY: the types are those of nccl.h, and the buffers are never freed.
        check(stringify!($name), unsafe { function($($argument),*) })
    }};
}

/// A communicator that works on its rank's two buffers. Its calls only enqueue.
pub struct Communicator {
    handle: Pointer,
    /// The job's ranks that it joins, in its own order.
    members: Vec<usize>,
    stream: Pointer,
    input: u64,
    output: u64,
}

impl Communicator {
    /// Joins as `members[place]`. Each of the `buffers` has a block for every rank of the job.
    pub fn init(
        id: NcclId,
        members: &[usize],
        place: usize,
        device: &Device,
        (input, output): (u64, u64),
    ) -> Result<Self> {
        device.bind()?;
        let (mut handle, size) = (ptr::null_mut(), members.len() as c_int);
        let (slot, place) = (&raw mut handle, place as c_int);
        call!(ncclCommInitRank(
            slot => *mut Pointer, size => c_int, UniqueId(id) => UniqueId, place => c_int
        ))?;
        Ok(Self { handle, members: members.into(), stream: device.stream(), input, output })
    }

    /// What an all-reduce must give.
    pub fn sum(&self) -> f32 {
        self.members.iter().copied().map(term).sum()
    }

    pub fn all_reduce(&self) -> Result<()> {
        call!(ncclAllReduce(
            self.input => u64, self.output => u64, COUNT => usize, FLOAT32 => c_int, SUM => c_int,
            self.handle => Pointer, self.stream => Pointer
        ))
    }

    pub fn broadcast(&self, root: usize) -> Result<()> {
        call!(ncclBroadcast(
            self.input => u64, self.output => u64, COUNT => usize, FLOAT32 => c_int,
            root as c_int => c_int, self.handle => Pointer, self.stream => Pointer
        ))
    }

    pub fn send(&self, peer: usize) -> Result<()> {
        call!(ncclSend(
            self.input => u64, COUNT => usize, FLOAT32 => c_int, peer as c_int => c_int,
            self.handle => Pointer, self.stream => Pointer
        ))
    }

    /// Receives into this `block` of the output.
    pub fn receive(&self, peer: usize, block: usize) -> Result<()> {
        let target = self.output + (block * COUNT * size_of::<f32>()) as u64;
        call!(ncclRecv(
            target => u64, COUNT => usize, FLOAT32 => c_int, peer as c_int => c_int,
            self.handle => Pointer, self.stream => Pointer
        ))
    }

    /// Exchanges a block with every rank, this one included, as PyTorch does.
    pub fn all_to_all(&self) -> Result<()> {
        call!(ncclGroupStart())?;
        for peer in 0..self.members.len() {
            self.send(peer)?;
            self.receive(peer, peer)?;
        }
        call!(ncclGroupEnd())
    }

    /// Every graph that has captured the communicator must be gone, or this never returns.
    pub fn destroy(self) -> Result<()> {
        call!(ncclCommDestroy(self.handle => Pointer))
    }
}

fn function<F: Copy>(name: &str) -> Result<F> {
    static LIBRARY: OnceLock<Library> = OnceLock::new();
    let library = match LIBRARY.get() {
        Some(library) => library,
        None => {
            // The SDK knows where to look. Once it has loaded NCCL, the bare name finds that copy.
            Nccl::load()?;
            // SAFETY: the library is loaded already, so nothing runs.
            let library = unsafe { Library::new("libnccl.so.2") }?;
            LIBRARY.get_or_init(|| library)
        }
    };
    // SAFETY: the callers give the types of nccl.h, and the library is never unloaded.
    Ok(*unsafe { library.get(name) }.with_context(|| format!("NCCL lacks {name}"))?)
}

fn check(name: &str, status: c_int) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    let kind = function::<extern "C" fn(c_int) -> *const c_char>("ncclGetErrorString")?;
    let detail = function::<extern "C" fn(Pointer) -> *const c_char>("ncclGetLastError")?;
    // SAFETY: both return static strings.
    let text = |pointer| unsafe { CStr::from_ptr(pointer) }.to_string_lossy();
    bail!(
        "{name} failed: {} (result {status}) {}",
        text(kind(status)),
        text(detail(ptr::null_mut()))
    )
}
