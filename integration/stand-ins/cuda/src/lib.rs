//! A stand-in for `libcuda.so.1`, for tests: its GPUs are host memory, and its streams are threads.
//!
//! A misuse that a GPU might forgive panics, which ends the process. There are as many GPUs as
//! `CUDA_VISIBLE_DEVICES` lists, or else eight.

#![allow(
    non_snake_case,
    clippy::missing_safety_doc,
    reason = "the names and contracts are cuda.h's"
)]

mod linear;
mod memory;
mod stream;

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::slice;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use stream::{Graph, Stream};

type Status = c_int;
const SUCCESS: Status = 0;
const INVALID_VALUE: Status = 1;
const NO_DEVICE: Status = 100;
const INVALID_CONTEXT: Status = 201;
const NOT_READY: Status = 600;
const ILLEGAL_ADDRESS: Status = 700;

const GPUS: c_int = 8;

/// The kernels that can be loaded: the example server's, and the selftest's illegal store.
const LINEAR: usize = 1;
const STORE: usize = 2;

/// As on a GPU, an illegal address spoils the context for good.
static HAS_FAULTED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static CONTEXT: Cell<usize> = const { Cell::new(0) };
}

fn gpus() -> c_int {
    let listed = |list: String| list.split_terminator(',').count() as c_int;
    std::env::var("CUDA_VISIBLE_DEVICES").map_or(GPUS, listed)
}

fn answer<T>(place: &mut T, value: T) -> Status {
    *place = value;
    SUCCESS
}

fn in_context(call: impl FnOnce()) -> Status {
    if CONTEXT.get() == 0 {
        return INVALID_CONTEXT;
    } else if HAS_FAULTED.load(SeqCst) {
        return ILLEGAL_ADDRESS;
    }
    call();
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(_flags: c_uint) -> Status {
    if gpus() == 0 { NO_DEVICE } else { SUCCESS }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorName(status: Status, name: &mut *const c_char) -> Status {
    match status {
        INVALID_VALUE => answer(name, c"CUDA_ERROR_INVALID_VALUE".as_ptr()),
        INVALID_CONTEXT => answer(name, c"CUDA_ERROR_INVALID_CONTEXT".as_ptr()),
        _ => INVALID_VALUE,
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorString(status: Status, text: &mut *const c_char) -> Status {
    cuGetErrorName(status, text)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetCount(count: &mut c_int) -> Status {
    answer(count, gpus())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGet(device: &mut c_int, ordinal: c_int) -> Status {
    answer(device, ordinal)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRetain(context: &mut usize, device: c_int) -> Status {
    answer(context, device as usize + 1)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetCurrent(context: usize) -> Status {
    CONTEXT.set(context);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetCurrent(context: &mut usize) -> Status {
    answer(context, CONTEXT.get())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: &mut *mut Stream, _flags: c_uint) -> Status {
    in_context(|| *stream = Box::into_raw(Box::new(Stream::new())))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(_stream: Box<Stream>) -> Status {
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: &Stream) -> Status {
    if stream.is_idle() { SUCCESS } else { NOT_READY }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: &Stream) -> Status {
    in_context(|| stream.synchronize())
}

/// How the stand-in NCCL puts its kernels on a stream.
#[unsafe(no_mangle)]
extern "C" fn cuLaunchHostFunc(stream: &Stream, run: extern "C" fn(usize), data: usize) -> Status {
    stream.enqueue(move || run(data));
    SUCCESS
}

/// How the stand-in NCCL captures its work on the host, which the real one does on a stream of its
/// own. The real driver has no such function.
#[unsafe(no_mangle)]
extern "C" fn standInCaptureOnSideBranch(stream: &Stream, run: extern "C" fn(usize), data: usize) {
    stream.capture_on_side_branch(move || run(data));
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: &Stream, status: &mut c_int) -> Status {
    answer(status, stream.is_capturing().into())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: &Stream, _mode: c_int) -> Status {
    in_context(|| stream.begin_capture())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: &Stream, graph: &mut *mut Graph) -> Status {
    in_context(|| *graph = Box::into_raw(Box::new(stream.end_capture())))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(
    executable: &mut *mut Graph,
    graph: &Graph,
    _flags: u64,
) -> Status {
    in_context(|| *executable = Box::into_raw(Box::new(graph.clone())))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: &Graph, stream: &Stream) -> Status {
    in_context(|| stream.launch(executable.clone()))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(_graph: Box<Graph>) -> Status {
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(_executable: Box<Graph>) -> Status {
    SUCCESS
}

/// How NCCL's kernels reach device memory. The real driver has no such function.
#[unsafe(no_mangle)]
pub extern "C" fn standInHostPointer(address: u64, bytes: usize) -> *mut u8 {
    memory::with(address, bytes, <[u8]>::as_mut_ptr)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAlloc_v2(address: &mut u64, bytes: usize) -> Status {
    if bytes == 0 { INVALID_VALUE } else { in_context(|| *address = memory::allocate(bytes)) }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree_v2(address: u64) -> Status {
    in_context(|| memory::free(address))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(address: u64, byte: u8, bytes: usize, stream: &Stream) -> Status {
    in_context(|| stream.enqueue(move || memory::with(address, bytes, |all| all.fill(byte))))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    to: u64,
    from: *const c_void,
    bytes: usize,
    stream: &Stream,
) -> Status {
    // SAFETY: the caller's buffer has that many bytes.
    let staged = unsafe { slice::from_raw_parts(from.cast::<u8>(), bytes) }.to_vec();
    in_context(|| {
        stream.enqueue(move || memory::with(to, bytes, |all| all.copy_from_slice(&staged)))
    })
}

/// Into pageable memory, the real one blocks too.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(
    to: *mut c_void,
    from: u64,
    bytes: usize,
    stream: &Stream,
) -> Status {
    // SAFETY: the caller's buffer has that many bytes.
    let to = unsafe { slice::from_raw_parts_mut(to.cast::<u8>(), bytes) };
    in_context(|| {
        stream.synchronize();
        memory::with(from, bytes, |all| to.copy_from_slice(all));
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleLoadData(module: &mut usize, _image: *const c_void) -> Status {
    in_context(|| *module = 1)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    kernel: &mut usize,
    _: usize,
    name: *const c_char,
) -> Status {
    // SAFETY: the name is a C string.
    match unsafe { CStr::from_ptr(name) }.to_bytes() {
        b"linear" => answer(kernel, LINEAR),
        b"store" => answer(kernel, STORE),
        _ => INVALID_VALUE,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    kernel: usize,
    grid_x: c_uint,
    grid_y: c_uint,
    _grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    _block_z: c_uint,
    _shared_bytes: c_uint,
    stream: &Stream,
    arguments: *const [&u64; 6],
) -> Status {
    if kernel == STORE {
        return in_context(|| HAS_FAULTED.store(true, SeqCst));
    } else if block_x != 32 || grid_x == 0 || !(1..65536).contains(&grid_y) {
        return INVALID_VALUE;
    }
    // SAFETY: the linear kernel is launched with its six arguments.
    let arguments = unsafe { &*arguments };
    let (arguments, covers) =
        (arguments.map(|it| *it), [grid_x, grid_y * block_y].map(|n| n as usize));
    in_context(|| stream.enqueue(move || linear::run(arguments, covers)))
}
