//! The calls of the CUDA driver that the SDK has no use for.

use std::ffi::c_void;
use std::ptr;

use anyhow::{Context, Result};
use cudarc::driver::sys;
use ringkeeper_collective::Device;

/// A CUDA graph that is ready to be replayed on a device's stream.
pub struct Graph {
    graph: sys::CUgraph,
    executable: sys::CUgraphExec,
    stream: sys::CUstream,
}

impl Graph {
    /// Records what `enqueue` puts on the device's stream, without running it.
    pub fn capture(device: &Device, enqueue: impl FnOnce() -> Result<()>) -> Result<Self> {
        let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
        // In the global mode, a call by one of NCCL's own threads could spoil the capture.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let stream = device.stream().cast();
        device.bind()?;
        // SAFETY: a rank never drops its device, so the stream lives.
        check("cuStreamBeginCapture", unsafe { sys::cuStreamBeginCapture_v2(stream, mode) })?;
        enqueue()?;
        // SAFETY: as above, and it writes one handle.
        check("cuStreamEndCapture", unsafe { sys::cuStreamEndCapture(stream, &mut graph) })?;
        // SAFETY: the graph was just made, and it writes one handle.
        let status = unsafe { sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0) };
        check("cuGraphInstantiate", status).map(|()| Self { graph, executable, stream })
    }

    pub fn replay(&self) -> Result<()> {
        // SAFETY: both handles live.
        check("cuGraphLaunch", unsafe { sys::cuGraphLaunch(self.executable, self.stream) })
    }

    pub fn destroy(self) -> Result<()> {
        // SAFETY: nothing else holds the handle.
        check("cuGraphExecDestroy", unsafe { sys::cuGraphExecDestroy(self.executable) })?;
        // SAFETY: as above.
        check("cuGraphDestroy", unsafe { sys::cuGraphDestroy(self.graph) })
    }
}

/// Keeps all that is enqueued from now on from ever starting, as a kernel that hangs would.
pub fn block_stream(device: &Device) -> Result<()> {
    extern "C" fn block(_: *mut c_void) {
        super::sleep_forever();
    }
    let stream = device.stream().cast();
    device.bind()?;
    // SAFETY: the stream lives, and the function ignores its argument.
    check("cuLaunchHostFunc", unsafe {
        sys::cuLaunchHostFunc(stream, Some(block), ptr::null_mut())
    })
}

fn check(name: &str, status: sys::CUresult) -> Result<()> {
    status.result().with_context(|| format!("{name} failed"))
}
