//! The scenarios that read NVML or a clock, and so need the GPU to themselves.

use std::ffi::CStr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ringkeeper_collective::DeviceFunction;
use ringkeeper_fabric::gpu::{self, Fault, GpuMonitor, Reading};
use serde::{Deserialize, Serialize};

use super::{Rank, counters};
use crate::notes;

pub const OVERHEAD_NOTE: &str = "overhead.json";
const TIMED_CALLS: usize = 100;
/// NVML averages the power over a second, and is asked halfway through this.
const POWER_DELAY: Duration = Duration::from_secs(3);
/// The monitor does not say when it has subscribed to Xids, which takes one call for each GPU.
const SUBSCRIPTION_TIME: Duration = Duration::from_secs(1);
const XID_TIMEOUT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(100);

/// A kernel that stores a word at the address that it is given.
const STORE_PTX: &CStr = c"
.version 7.0
.target sm_70
.address_size 64

.visible .entry store(.param .u64 p_address)
{
    .reg .u64 %address;
    ld.param.u64 %address, [p_address];
    st.global.u64 [%address], %address;
    ret;
}
";
const UNMAPPED_ADDRESS: u64 = 4096;

/// What enqueuing all-reduces cost rank 0.
#[derive(Serialize, Deserialize)]
pub struct Overhead {
    pub median_us: f64,
    /// How many collectives the plugin counted.
    pub counted: u64,
}

pub fn overhead(rank: &mut Rank) -> Result<()> {
    let world = rank.warm_world()?;
    let mut times = Vec::new();
    for _ in 0..TIMED_CALLS {
        let began = Instant::now();
        world.all_reduce()?;
        times.push(began.elapsed());
        rank.device.synchronize()?;
    }
    if rank.number == 0 {
        times.sort();
        let median_us = times[TIMED_CALLS / 2].as_secs_f64() * 1e6;
        let counted = counters()?.iter().map(|it| it.finished).sum();
        notes::write(OVERHEAD_NOTE, serde_json::to_string(&Overhead { median_us, counted })?)?;
    }
    rank.leave(world)
}

/// A GPU that only waits must not count as working, or each hang would get `timeouts.busy`.
pub fn power(rank: &mut Rank) -> Result<()> {
    let world = rank.warm_world()?;
    let reading = rank.hold_back(POWER_DELAY, || world.all_reduce(), first_gpu)?.transpose()?;
    rank.expect("an all-reduce", &[world.sum()])?;
    if let Some(reading) = reading {
        let watts = reading.watts.unwrap_or_default();
        let limit = reading.limit_watts.map(|it| format!(" of {it:.0} W")).unwrap_or_default();
        let draw = format!("a GPU that waits in a collective draws {watts:.0} W{limit}");
        match reading.is_working() {
            None => notes::write(notes::SKIPPED, "NVML does not give this GPU's power and limit")?,
            Some(false) => notes::write(notes::RESULT, format_args!("{draw}, and counts as idle"))?,
            Some(true) => bail!("{draw} and counts as working, so hangs get `timeouts.busy`"),
        }
    }
    rank.leave(world)
}

/// The reading of the GPU that CUDA numbers 0, which is rank 0's.
fn first_gpu() -> Result<Reading> {
    let visible = ringkeeper_machine::gpus::visible().unwrap_or_default();
    let name = visible.first().map_or("0", String::as_str);
    let reading = gpu::survey()?.readings.into_iter().find(|it| it.gpu.is_named(name));
    reading.with_context(|| format!("NVML does not list GPU {name}"))
}

/// An illegal address ends only this process's context. Its Xid must arrive, and count as harmless.
pub fn xid(rank: &Rank) -> Result<()> {
    let monitor = GpuMonitor::start();
    let kernel = DeviceFunction::load(&rank.device, STORE_PTX, c"store")?;
    while monitor.readings().is_empty() {
        thread::sleep(POLL);
    }
    thread::sleep(SUBSCRIPTION_TIME);
    // SAFETY: the kernel takes one address. Nothing is mapped there, so it can damage nothing.
    unsafe { kernel.launch([1, 1], [1, 1], [UNMAPPED_ADDRESS]) }?;
    ensure!(rank.device.synchronize().is_err(), "a store to an illegal address raised no error");

    let began = Instant::now();
    while began.elapsed() < XID_TIMEOUT {
        let faults: Vec<Fault> = monitor.take_faults().into_iter().map(|(_, it)| it).collect();
        if let Some(fatal) = faults.iter().find(|it| it.is_fatal()) {
            bail!("an illegal address gave {fatal}, for which a node goes into quarantine");
        } else if let Some(fault) = faults.first() {
            let result = format!("NVML delivered {fault}, which counts as harmless");
            return Ok(notes::write(notes::RESULT, result)?);
        }
        thread::sleep(POLL);
    }
    bail!("NVML delivered no Xid for an illegal address, so no Xid would lead to a `gpu-fault`")
}
