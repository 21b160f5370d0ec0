//! Reads NCCL's description of an event, `ncclProfilerEventDescr_vN_t`, from version 3 on.

use std::ffi::{CStr, c_char, c_int, c_void};

use ringkeeper_page::{DataType, Function, Signature};

use crate::handle::Handle;

pub const GROUP: u64 = 1;
pub const COLL: u64 = 2;
pub const P2P: u64 = 4;
pub const PROXY_OP: u64 = 8;
pub const KERNEL_CH: u64 = 64;

/// A descriptor. `detail` is a union in C, and before version 5 only the first byte of `kind` counts.
#[repr(C)]
pub struct Descriptor<Detail> {
    pub kind: u64,
    pub parent: Handle,
    pub rank: c_int,
    pub detail: Aligned<Detail>,
}

#[repr(C, align(8))]
pub struct Aligned<T>(pub T);

/// How version 3 begins the detail of an operation.
#[repr(C)]
struct WithCommunicator<Rest> {
    name: *const c_char,
    communicator: u64,
    rest: Rest,
}

#[repr(C)]
pub struct Coll {
    pub sequence: u64,
    pub function: Text,
    pub buffers: [usize; 2],
    pub count: usize,
    pub root: c_int,
    pub data_type: Text,
    /// In version 3 this is only an upper bound.
    pub channels: u8,
    pub warps: u8,
    pub algorithm: Text,
}

/// Later versions go on with a number of channels, which may be more than NCCL then reports.
#[repr(C)]
pub struct P2p {
    pub function: Text,
    pub buffer: usize,
    pub data_type: Text,
    pub count: usize,
    pub peer: c_int,
}

#[repr(C)]
pub struct ProxyOp {
    /// The process that enqueued the operation. With PXN, that may be another one.
    pub pid: u32,
    pub channel: u8,
    pub peer: c_int,
    pub steps: c_int,
    pub chunk_bytes: c_int,
    pub is_send: c_int,
}

/// One of NCCL's constant strings, or null.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(*const c_char);

/// An event that has started. Only version 3 gives an operation's `communicator`.
#[derive(Clone, Copy)]
pub enum Event<'a> {
    Group,
    Coll { communicator: Option<u64>, detail: &'a Coll },
    P2p { communicator: Option<u64>, rank: c_int, detail: &'a P2p },
    ProxyOp { parent: Handle, detail: &'a ProxyOp },
    KernelCh { parent: Handle, channel: u8 },
}

/// The kind of event that a descriptor is for, or 0 if it is null.
///
/// # Safety
/// `descriptor` must be null, or a whole descriptor of this `VERSION`.
#[inline(always)]
pub unsafe fn kind<const VERSION: u8>(descriptor: *const c_void) -> u64 {
    // SAFETY: by the contract.
    unsafe {
        match VERSION {
            _ if descriptor.is_null() => 0,
            ..5 => descriptor.cast::<u8>().read().into(),
            _ => descriptor.cast::<u64>().read(),
        }
    }
}

impl Event<'_> {
    /// # Safety
    /// `kind` must be the [`kind`] of a descriptor of this `VERSION` that outlives the event.
    #[inline(always)]
    pub unsafe fn read<const VERSION: u8>(descriptor: *const c_void, kind: u64) -> Option<Self> {
        if kind == 0 {
            return None;
        }
        // SAFETY: by the contract, and each detail is read only for its own kind of event.
        unsafe {
            let header = descriptor.cast::<Descriptor<()>>();
            let (parent, rank) = ((*header).parent, (*header).rank);
            let detail = (&raw const (*header).detail).cast::<c_void>();
            Some(match kind {
                KERNEL_CH => Self::KernelCh { parent, channel: *detail.cast() },
                PROXY_OP => Self::ProxyOp { parent, detail: &*detail.cast() },
                COLL => {
                    let (communicator, detail) = operation::<VERSION, _>(detail);
                    Self::Coll { communicator, detail }
                }
                P2P => {
                    let (communicator, detail) = operation::<VERSION, _>(detail);
                    Self::P2p { communicator, rank, detail }
                }
                GROUP => Self::Group,
                _ => return None,
            })
        }
    }
}

unsafe fn operation<'a, const VERSION: u8, T>(detail: *const c_void) -> (Option<u64>, &'a T) {
    if VERSION > 3 {
        // SAFETY: the caller passes the detail of a `T`.
        return (None, unsafe { &*detail.cast() });
    }
    // SAFETY: the same, as version 3 lays it out.
    let detail = unsafe { &*detail.cast::<WithCommunicator<T>>() };
    (Some(detail.communicator), &detail.rest)
}

impl Coll {
    #[inline]
    pub fn signature(&self) -> Signature {
        let (function, root) = match self.function.bytes() {
            b"AllReduce" => (Function::AllReduce, 0),
            b"AllGather" => (Function::AllGather, 0),
            b"ReduceScatter" => (Function::ReduceScatter, 0),
            b"Broadcast" => (Function::Broadcast, self.root),
            b"Reduce" => (Function::Reduce, self.root),
            _ => (Function::Other, 0),
        };
        let data_type = match self.data_type.bytes() {
            b"ncclInt8" | b"ncclUint8" => DataType::U8,
            b"ncclFloat16" => DataType::F16,
            b"ncclBfloat16" => DataType::BF16,
            b"ncclFloat32" => DataType::F32,
            _ => DataType::Other,
        };
        Signature::new(function, data_type, self.count as u64).with_root(root as u32)
    }

    /// Whether NCCL reports the end of this collective's transfers. For those through a switch that
    /// reduces (CollNet and NVLS), it reports only the start.
    #[inline]
    pub fn reports_transfers(&self) -> bool {
        matches!(self.algorithm.bytes(), b"RING" | b"TREE" | b"PAT" | b"NVLS_TREE")
    }
}

impl Text {
    #[inline]
    pub fn bytes(self) -> &'static [u8] {
        // SAFETY: a `Text` is a constant C string or null.
        if self.0.is_null() { &[] } else { unsafe { CStr::from_ptr(self.0) }.to_bytes() }
    }
}

#[cfg(test)]
impl From<&'static CStr> for Text {
    fn from(text: &'static CStr) -> Self {
        Self(text.as_ptr())
    }
}
