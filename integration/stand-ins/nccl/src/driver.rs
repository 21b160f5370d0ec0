//! The stand-in driver, whose streams run our kernels.

use std::sync::LazyLock;

use libloading::Library;

pub type Stream = usize;
pub type Node = Box<dyn Fn() + Send + Sync>;
type Kernel = Box<dyn FnOnce() + Send>;

fn function<F: Copy>(name: &str) -> F {
    // SAFETY: it is the stand-in, which does nothing on being loaded.
    static DRIVER: LazyLock<Library> =
        LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.expect("the stand-in driver"));
    // SAFETY: the callers below give the types.
    *unsafe { DRIVER.get(name) }.expect("the stand-in driver's function")
}

pub fn has_context() -> bool {
    let mut context = 0;
    function::<extern "C" fn(&mut usize) -> i32>("cuCtxGetCurrent")(&mut context);
    context != 0
}

pub fn enqueue(stream: Stream, kernel: impl FnOnce() + Send + 'static) {
    extern "C" fn run(kernel: Box<Kernel>) {
        kernel();
    }
    type Launch = extern "C" fn(Stream, extern "C" fn(Box<Kernel>), Box<Kernel>) -> i32;
    function::<Launch>("cuLaunchHostFunc")(stream, run, Box::new(Box::new(kernel)));
}

pub fn is_capturing(stream: Stream) -> bool {
    let mut status = 0;
    function::<extern "C" fn(Stream, &mut i32) -> i32>("cuStreamIsCapturing")(stream, &mut status);
    status != 0
}

/// Adds work to the graph that `stream` is capturing. At each replay, the host's work for all of a
/// graph's kernels runs when the graph starts.
pub fn capture(stream: Stream, on_host: Node, kernel: Node) {
    extern "C" fn run(node: &Node) {
        node();
    }
    type Launch = extern "C" fn(Stream, extern "C" fn(&Node), &Node);
    for (symbol, node) in [("standInCaptureOnSideBranch", on_host), ("cuLaunchHostFunc", kernel)] {
        function::<Launch>(symbol)(stream, run, Box::leak(Box::new(node)));
    }
}

pub fn read(address: u64, bytes: usize) -> Vec<u8> {
    // SAFETY: the driver has checked the range.
    unsafe { std::slice::from_raw_parts(on_host(address, bytes), bytes) }.to_vec()
}

pub fn write(address: u64, bytes: &[u8]) {
    // SAFETY: the driver has checked the range.
    unsafe { on_host(address, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) };
}

fn on_host(address: u64, bytes: usize) -> *mut u8 {
    function::<extern "C" fn(u64, usize) -> *mut u8>("standInHostPointer")(address, bytes)
}
