//! Calls a profiler plugin as NCCL does.
//!
//! Descriptors are built from offsets, and share no declaration with the plugin under test.

use std::ffi::{CStr, c_char, c_int};
use std::path::Path;
use std::{mem, ptr};

use libloading::Library;

pub type Handle = usize;
type Descriptor = [usize; 16];

/// The first version code of NCCL for each version of the interface.
const INTERFACES: [c_int; 6] = [22300, 22400, 22600, 22700, 22800, 22900];

const GROUP: usize = 1;
const COLL: usize = 2;
const P2P: usize = 4;
const PROXY_OP: usize = 8;
const KERNEL_CH: usize = 64;
const COLL_API: usize = 512;
const P2P_API: usize = 1024;
const PROXY_OP_IN_PROGRESS: c_int = 19;
const KERNEL_CH_STOP: c_int = 22;

#[derive(Clone, Copy)]
#[repr(C)]
struct Table {
    name: usize,
    init: usize,
    start: extern "C" fn(Handle, &mut Handle, &Descriptor) -> c_int,
    stop: extern "C" fn(Handle) -> c_int,
    record: extern "C" fn(Handle, c_int, &u64) -> c_int,
    finalize: extern "C" fn(Handle) -> c_int,
}

pub struct Profiler {
    table: Table,
    interface: usize,
    context: Handle,
    mask: usize,
    hash: usize,
    rank: usize,
    pid: usize,
    _library: Library,
}

pub struct Call {
    pub sequence: u64,
    pub function: &'static CStr,
    pub count: usize,
    pub data_type: &'static CStr,
    pub root: c_int,
    pub channels: u8,
}

pub struct MessageCall {
    pub function: &'static CStr,
    pub count: usize,
    pub data_type: &'static CStr,
    pub peer: usize,
    pub channels: u8,
}

impl Profiler {
    /// Takes the newest interface that both the plugin and NCCL of this `version` have.
    pub fn load(
        path: &Path,
        version: c_int,
        hash: u64,
        name: Option<&CStr>,
        place: [usize; 2],
    ) -> Option<Self> {
        type Name = *const c_char;
        type V1 = extern "C" fn(&mut Handle, &mut c_int) -> c_int;
        type V4 = extern "C" fn(&mut Handle, &mut c_int, Name, u64, i32, i32, i32, usize) -> c_int;
        type V5 = extern "C" fn(&mut Handle, u64, &mut c_int, Name, i32, i32, i32, usize) -> c_int;

        let newest = INTERFACES.partition_point(|first| *first <= version);
        let (name, [rank, size]) =
            (name.map_or(ptr::null(), CStr::as_ptr), place.map(|n| n as i32));
        let (mut context, mut mask) = (0, 0);
        // SAFETY: these are the types of NCCL's profiler interface.
        unsafe {
            let library = Library::new(path).ok()?;
            let (interface, table) = (1..=newest).rev().find_map(|interface| {
                let table = library.get::<*const Table>(format!("ncclProfiler_v{interface}"));
                Some((interface, **table.ok()?))
            })?;
            let (handle, bits, init) = (&mut context, &mut mask, table.init);
            let status = match interface {
                ..=3 => mem::transmute::<usize, V1>(init)(handle, bits),
                4 => mem::transmute::<usize, V4>(init)(handle, bits, name, hash, 1, size, rank, 0),
                _ => mem::transmute::<usize, V5>(init)(handle, hash, bits, name, 1, size, rank, 0),
            };
            (status == 0).then_some(Self {
                table,
                interface,
                context,
                mask: mask as usize,
                hash: hash as usize,
                rank: place[0],
                pid: std::process::id() as usize,
                _library: library,
            })
        }
    }

    /// A group is one kernel launch. The caller stops it when it has enqueued the group's tasks.
    pub fn group_started(&self) -> Handle {
        if self.mask == 0 { 0 } else { self.start(GROUP, 0, &[]) }
    }

    /// The handle is the parent of the collective's channels and transfers.
    pub fn collective_enqueued(&self, group: Handle, call: &Call) -> Handle {
        let Call { sequence, function, count, data_type, root, channels } = *call;
        let [function, data_type, ring] =
            [function, data_type, c"RING"].map(|it| it.as_ptr().addr());
        // Version 3 gives the most channels that the collective might use.
        let channels = if self.interface == 3 { 32 } else { channels.into() };
        let detail =
            [sequence as usize, function, 0, 0, count, root as usize, data_type, channels, ring];
        self.enqueued([COLL_API, COLL], group, &detail)
    }

    /// The handle is the parent of the message's channels and transfers.
    pub fn message_enqueued(&self, group: Handle, call: &MessageCall) -> Handle {
        let [function, data_type] = [call.function, call.data_type].map(|it| it.as_ptr().addr());
        let peer_and_channels = call.peer | usize::from(call.channels) << 32;
        self.enqueued(
            [P2P_API, P2P],
            group,
            &[function, 0, data_type, call.count, peer_and_channels],
        )
    }

    #[inline(always)]
    fn enqueued(&self, [api, kind]: [usize; 2], group: Handle, detail: &[usize]) -> Handle {
        if self.mask & (kind | PROXY_OP | KERNEL_CH) == 0 {
            return 0;
        }
        if self.interface >= 5 {
            self.stop(self.start(api, 0, &[]));
        }
        let task = match self.interface {
            3 => self.start(kind, group, &[&[0, self.hash], detail].concat()),
            _ => self.start(kind, group, detail),
        };
        self.stop(task);
        task
    }

    pub fn transfer_started(
        &self,
        task: Handle,
        channel: u8,
        peer: usize,
        is_send: bool,
    ) -> Handle {
        if self.mask & PROXY_OP == 0 {
            return 0;
        }
        // These are pairs of 32-bit fields: pid and channel, peer and steps, chunk size and direction.
        let detail = [self.pid | usize::from(channel) << 32, peer, usize::from(is_send) << 32];
        self.start(PROXY_OP, task, &detail)
    }

    pub fn transfer_stopped(&self, transfer: Handle) {
        if transfer != 0 && self.interface >= 4 {
            (self.table.record)(transfer, PROXY_OP_IN_PROGRESS, &0);
        }
        self.stop(transfer);
    }

    pub fn channel_started(&self, task: Handle, channel: u8) -> Handle {
        if self.mask & KERNEL_CH == 0 { 0 } else { self.start(KERNEL_CH, task, &[channel.into()]) }
    }

    pub fn channel_stopped(&self, channel: Handle) {
        if channel != 0 && self.interface >= 4 {
            (self.table.record)(channel, KERNEL_CH_STOP, &0);
        }
        self.stop(channel);
    }

    pub fn finalize(&self) {
        if self.context != 0 {
            (self.table.finalize)(self.context);
        }
    }

    /// The type is at byte 0, the parent at 8, the rank at 16, and the detail from 24 on.
    #[inline(always)]
    fn start(&self, kind: usize, parent: Handle, detail: &[usize]) -> Handle {
        let (mut descriptor, mut handle) = (Descriptor::default(), 0);
        // Before version 5 the type is one byte, and padding follows.
        descriptor[0] = if self.interface < 5 { kind | 0xabcd00 } else { kind };
        (descriptor[1], descriptor[2]) = (parent, self.rank);
        descriptor[3..][..detail.len()].copy_from_slice(detail);
        (self.table.start)(self.context, &mut handle, &descriptor);
        handle
    }

    pub fn stop(&self, event: Handle) {
        if event != 0 {
            (self.table.stop)(event);
        }
    }
}
