//! An NVML that tests can script, through the file that `STAND_IN_NVML` names.
//!
//! To load it, link it as `libnvidia-ml.so.1` in a folder on `LD_LIBRARY_PATH`.
//! A device's handle is its index plus one.

#![allow(non_snake_case, reason = "the names are NVIDIA's")]
#![allow(clippy::missing_safety_doc, reason = "the contracts are those of nvml.h")]

mod script;

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::sync::Mutex;
use std::thread::sleep;
use std::time::{Duration, Instant};

use script::Gpu;

type Out<'a, T> = &'a mut MaybeUninit<T>;

const SUCCESS: u32 = 0;
const INVALID_ARGUMENT: u32 = 2;
const NOT_SUPPORTED: u32 = 3;
const INSUFFICIENT_SIZE: u32 = 7;
const TIMEOUT: u32 = 10;
const GPU_IS_LOST: u32 = 15;
const RESET_REQUIRED: u32 = 16;
const XID_EVENT: u64 = 8;
const POLL: Duration = Duration::from_millis(20);

#[repr(C)]
pub struct Memory {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

#[repr(C)]
pub struct Process {
    pid: u32,
    used: u64,
    instances: [u32; 2],
}

#[repr(C)]
pub struct Event {
    device: usize,
    kind: u64,
    data: u64,
    instances: [u32; 2],
}

fn gpu(device: usize) -> Result<Gpu, u32> {
    script::current().gpus.get(device.wrapping_sub(1)).cloned().ok_or(INVALID_ARGUMENT)
}

fn answer<T>(out: Out<T>, value: Result<T, u32>) -> u32 {
    value.map(|value| out.write(value)).err().unwrap_or(SUCCESS)
}

fn measure<T>(device: usize, figure: impl FnOnce(Gpu) -> Option<T>) -> Result<T, u32> {
    while gpu(device)?.hangs {
        sleep(POLL);
    }
    match gpu(device)? {
        Gpu { lost: true, .. } => Err(GPU_IS_LOST),
        Gpu { needs_reset: true, .. } => Err(RESET_REQUIRED),
        gpu => figure(gpu).ok_or(NOT_SUPPORTED),
    }
}

unsafe fn answer_text(out: *mut u8, room: u32, text: &str) -> u32 {
    if text.len() >= room as usize {
        return INSUFFICIENT_SIZE;
    }
    // SAFETY: the caller has `room` bytes at `out`, which is enough for the text and its end.
    unsafe { out.copy_from(format!("{text}\0").as_ptr(), text.len() + 1) };
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInit_v2() -> u32 {
    script::current().init_error
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlShutdown() -> u32 {
    SUCCESS
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlSystemGetDriverVersion(out: *mut u8, room: u32) -> u32 {
    // SAFETY: passed on from the caller.
    unsafe { answer_text(out, room, script::current().driver.as_deref().unwrap_or("580.95.05")) }
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlSystemGetCudaDriverVersion_v2(out: Out<i32>) -> u32 {
    answer(out, Ok(script::current().cuda.unwrap_or(13000)))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCount_v2(out: Out<u32>) -> u32 {
    answer(out, Ok(script::current().gpus.len() as u32))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, out: Out<usize>) -> u32 {
    let device = index as usize + 1;
    answer(out, gpu(device).map(|_| device))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetIndex(device: usize, out: Out<u32>) -> u32 {
    answer(out, gpu(device).map(|_| device as u32 - 1))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetName(device: usize, out: *mut u8, room: u32) -> u32 {
    let name = gpu(device).ok().and_then(|it| it.name);
    // SAFETY: passed on from the caller.
    unsafe { answer_text(out, room, name.as_deref().unwrap_or("NVIDIA GB10")) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetUUID(device: usize, out: *mut u8, room: u32) -> u32 {
    let uuid = format!("GPU-{:08x}-0000-0000-0000-000000000000", device.wrapping_sub(1));
    // SAFETY: passed on from the caller.
    unsafe { answer_text(out, room, &uuid) }
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetPowerUsage(device: usize, out: Out<u32>) -> u32 {
    answer(out, measure(device, |gpu| Some(gpu.watts? * 1000)))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetEnforcedPowerLimit(device: usize, out: Out<u32>) -> u32 {
    answer(out, measure(device, |gpu| Some(gpu.limit_watts? * 1000)))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetUtilizationRates(device: usize, out: Out<[u32; 2]>) -> u32 {
    answer(out, measure(device, |gpu| Some([gpu.utilization?, 0])))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMemoryInfo_v2(device: usize, out: Out<Memory>) -> u32 {
    let memory = |gpu: Gpu| {
        let (total, used) = (gpu.total_mib? << 20, gpu.used_mib << 20);
        Some(Memory { version: 0, total, reserved: 0, free: total.saturating_sub(used), used })
    };
    answer(out, measure(device, memory))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetTotalEccErrors(device: usize, _: u32, _: u32, out: Out<u64>) -> u32 {
    answer(out, measure(device, |gpu| gpu.uncorrectable_errors))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    device: usize,
    count: &mut u32,
    out: *mut Process,
) -> u32 {
    let pids = match measure(device, |gpu| Some(gpu.pids)) {
        Ok(pids) => pids,
        Err(error) => return error,
    };
    if std::mem::replace(count, pids.len() as u32) < pids.len() as u32 {
        return INSUFFICIENT_SIZE;
    }
    for (at, pid) in pids.into_iter().enumerate() {
        // SAFETY: the caller has room for as many as it said, which is enough.
        unsafe { out.add(at).write(Process { pid, used: u64::MAX, instances: [u32::MAX; 2] }) };
    }
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlEventSetCreate(out: Out<usize>) -> u32 {
    answer(out, Ok(1))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlEventSetFree(_set: usize) -> u32 {
    SUCCESS
}

/// For each device that was registered, how many of its Xids have been delivered.
static DELIVERED: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceRegisterEvents(device: usize, kinds: u64, _set: usize) -> u32 {
    if kinds & XID_EVENT != 0 {
        DELIVERED.lock().expect("nothing panics with the lock").entry(device).or_default();
    }
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlEventSetWait_v2(_set: usize, out: Out<Event>, millis: u32) -> u32 {
    let deadline = Instant::now() + Duration::from_millis(millis.into());
    while Instant::now() < deadline {
        for (&device, delivered) in &mut *DELIVERED.lock().expect("nothing panics with the lock") {
            if let Some(data) = gpu(device).ok().and_then(|it| it.xids.get(*delivered).copied()) {
                *delivered += 1;
                let event = Event { device, kind: XID_EVENT, data, instances: [u32::MAX; 2] };
                return answer(out, Ok(event));
            }
        }
        sleep(POLL);
    }
    TIMEOUT
}
