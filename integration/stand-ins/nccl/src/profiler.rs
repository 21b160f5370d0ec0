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
const KERNEL_CH: usize = 64;
const COLL_API: usize = 512;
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
    mask: c_int,
    hash: u64,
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
                mask,
                hash,
                _library: library,
            })
        }
    }

    /// The events on the caller's thread. The handle is the parent of the kernel's channels.
    pub fn enqueued(&self, call: &Call) -> Handle {
        if self.mask as usize & (COLL | KERNEL_CH) == 0 {
            return 0;
        }
        if self.interface >= 5 {
            self.stop(self.start(COLL_API, 0, &[]));
        }
        let group = self.start(GROUP, 0, &[]);
        let (function, data_type) = (call.function.as_ptr().addr(), call.data_type.as_ptr().addr());
        let (sequence, root, channels) =
            (call.sequence as usize, call.root as usize, call.channels.into());
        let collective = match self.interface {
            // It gives the most channels that the collective might use.
            3 => {
                let hash = self.hash as usize;
                let detail = [0, hash, sequence, function, 0, 0, call.count, root, data_type, 32];
                self.start(COLL, group, &detail)
            }
            _ => self.start(
                COLL,
                group,
                &[sequence, function, 0, 0, call.count, root, data_type, channels],
            ),
        };
        self.stop(collective);
        self.stop(group);
        collective
    }

    pub fn channel_started(&self, collective: Handle) -> Handle {
        if self.mask as usize & KERNEL_CH == 0 { 0 } else { self.start(KERNEL_CH, collective, &[]) }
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

    /// The type is at byte 0, the parent at 8, and the detail from 24 on.
    #[inline(always)]
    fn start(&self, kind: usize, parent: Handle, detail: &[usize]) -> Handle {
        let (mut descriptor, mut handle) = (Descriptor::default(), 0);
        // Before version 5 the type is one byte, and padding follows.
        descriptor[0] = if self.interface < 5 { kind | 0xabcd00 } else { kind };
        descriptor[1] = parent;
        descriptor[3..][..detail.len()].copy_from_slice(detail);
        (self.table.start)(self.context, &mut handle, &descriptor);
        handle
    }

    fn stop(&self, event: Handle) {
        if event != 0 {
            (self.table.stop)(event);
        }
    }
}
