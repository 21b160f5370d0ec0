//! NCCL's profiler interface in its six versions. NCCL takes the newest one that it knows.
//!
//! | version | NCCL | what is new for us |
//! |---|---|---|
//! | 1, 2 | 2.23, 2.24 | Nothing shows when a kernel ends, so nothing is counted. |
//! | 3 | 2.26 | Kernel channels. |
//! | 4 | 2.27 | A communicator's id comes at its start; a collective has its number of channels. |
//! | 5, 6 | 2.28, 2.29 | The event's type is wider, and the id comes earlier among the arguments. |

#![allow(non_upper_case_globals, reason = "NCCL names the symbols")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Once;

use crate::descriptor::{self, COLL, Event, GROUP, KERNEL_CH, P2P, PROXY_OP};
use crate::event_log;
use crate::handle::Handle;

const SUCCESS: c_int = 0;

/// With either of these on, NCCL copies within a node in transfers whose end it never reports.
const COPY_ENGINE_SWITCHES: [&str; 2] = ["NCCL_P2P_USE_CUDA_MEMCPY", "NCCL_SHM_USE_CUDA_MEMCPY"];

type Out<'a, T> = Option<&'a mut T>;
type InitV1 = extern "C" fn(Out<Handle>, Out<c_int>) -> c_int;
/// Versions 4 and 5 go on with arguments that we ignore, as the C calling conventions allow.
type InitV4 = unsafe extern "C" fn(Out<Handle>, Out<c_int>, *const c_char, u64) -> c_int;
type InitV5 = unsafe extern "C" fn(Out<Handle>, u64, Out<c_int>, *const c_char) -> c_int;
type Start = unsafe extern "C" fn(Handle, Out<Handle>, *const c_void) -> c_int;

/// The table of functions that NCCL looks up, `ncclProfiler_vN_t`.
#[repr(C)]
pub struct Profiler<Init> {
    name: &'static u8,
    pub init: Init,
    pub start: Start,
    pub stop: extern "C" fn(Handle) -> c_int,
    pub record: extern "C" fn(Handle, c_int, *const c_void) -> c_int,
    pub finalize: extern "C" fn(Handle) -> c_int,
}

const fn profiler<Init>(init: Init, start: Start) -> Profiler<Init> {
    Profiler { name: &c"ringkeeper".to_bytes_with_nul()[0], init, start, stop, record, finalize }
}

#[unsafe(no_mangle)]
pub static ncclProfiler_v1: Profiler<InitV1> = profiler(decline, ignore);
#[unsafe(no_mangle)]
pub static ncclProfiler_v2: Profiler<InitV1> = profiler(decline, ignore);
#[unsafe(no_mangle)]
pub static ncclProfiler_v3: Profiler<InitV1> = profiler(init_v3, start::<3>);
#[unsafe(no_mangle)]
pub static ncclProfiler_v4: Profiler<InitV4> = profiler(init_v4, start::<4>);
#[unsafe(no_mangle)]
pub static ncclProfiler_v5: Profiler<InitV5> = profiler(init_v5, start::<5>);
#[unsafe(no_mangle)]
pub static ncclProfiler_v6: Profiler<InitV5> = profiler(init_v5, start::<5>);

extern "C" fn decline(context: Out<Handle>, mask: Out<c_int>) -> c_int {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        crate::warn(
            "this NCCL does not report its kernels, so its collectives are not counted; \
             that takes NCCL 2.26 or newer",
        );
    });
    set(mask, 0);
    set(context, Handle::default())
}

extern "C" fn ignore(_: Handle, handle: Out<Handle>, _: *const c_void) -> c_int {
    set(handle, Handle::default())
}

extern "C" fn init_v3(context: Out<Handle>, mask: Out<c_int>) -> c_int {
    init(context, mask, None, None)
}

unsafe extern "C" fn init_v4(
    context: Out<Handle>,
    mask: Out<c_int>,
    name: *const c_char,
    id: u64,
) -> c_int {
    // SAFETY: NCCL passes the communicator's name, or null.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
    init(context, mask, Some(id), name)
}

unsafe extern "C" fn init_v5(
    context: Out<Handle>,
    id: u64,
    mask: Out<c_int>,
    name: *const c_char,
) -> c_int {
    // SAFETY: the same arguments in another order.
    unsafe { init_v4(context, mask, name, id) }
}

fn init(context: Out<Handle>, mask: Out<c_int>, id: Option<u64>, name: Option<&CStr>) -> c_int {
    let tracker = crate::open(id, name);
    // All communicators share the event mask, so one that is not tracked must leave it alone.
    if tracker.is_some() {
        let is_on = |name| std::env::var_os(name).is_some_and(|value| value != "0");
        let transfers = if COPY_ENGINE_SWITCHES.into_iter().any(is_on) { 0 } else { PROXY_OP };
        set(mask, (GROUP | COLL | P2P | KERNEL_CH | transfers) as c_int);
    }
    set(context, tracker.unwrap_or_default())
}

/// Channels and transfers come dozens of times for each collective, so they have a path of their own
/// that is as short as can be.
unsafe extern "C" fn start<const VERSION: u8>(
    context: Handle,
    handle: Out<Handle>,
    descriptor: *const c_void,
) -> c_int {
    // SAFETY: NCCL passes a whole descriptor of the version that it chose.
    unsafe {
        let kind = descriptor::kind::<VERSION>(descriptor);
        let started = match (kind, event_log::is_open()) {
            (KERNEL_CH, false) => {
                crate::start(context, Event::read::<VERSION>(descriptor, KERNEL_CH))
            }
            (PROXY_OP, false) => {
                crate::start(context, Event::read::<VERSION>(descriptor, PROXY_OP))
            }
            _ => return start_any::<VERSION>(context, handle, descriptor),
        };
        set(handle, started.unwrap_or_default())
    }
}

#[inline(never)]
unsafe extern "C" fn start_any<const VERSION: u8>(
    context: Handle,
    handle: Out<Handle>,
    descriptor: *const c_void,
) -> c_int {
    // SAFETY: the same contract.
    let event =
        unsafe { Event::read::<VERSION>(descriptor, descriptor::kind::<VERSION>(descriptor)) };
    let mut started = crate::start(context, event);
    if let Some(event) = event.filter(|_| event_log::is_open()) {
        started = Some(event_log::started(context, event, started));
    }
    set(handle, started.unwrap_or_default())
}

extern "C" fn stop(event: Handle) -> c_int {
    if event_log::is_open() {
        event_log::stopped(event);
    }
    crate::stop(event);
    SUCCESS
}

extern "C" fn record(_: Handle, _: c_int, _: *const c_void) -> c_int {
    SUCCESS
}

extern "C" fn finalize(context: Handle) -> c_int {
    crate::close(context);
    SUCCESS
}

fn set<T>(place: Out<T>, value: T) -> c_int {
    if let Some(place) = place {
        *place = value;
    }
    SUCCESS
}
