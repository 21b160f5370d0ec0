//! Reads the state of one GPU.

use std::time::Instant;

use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::error::NvmlError;

/// GB10 reports no power limit. It draws 15 to 27 W spinning in a collective, and about 45 at work.
const GB10_WORKING_WATTS: f64 = 35.0;
/// For other GPUs: the share of the power limit that spinning is taken not to reach.
const WORKING_SHARE: f64 = 0.4;

/// The identity of a GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// The GPU's index in PCI order, as `nvidia-smi` counts.
    pub index: u32,
    /// The GPU's UUID. This and `name` are empty for a GPU that was lost before it was first read.
    pub uuid: String,
    /// The GPU's model.
    pub name: String,
}

/// The state of a GPU at one time. A figure is `None` if the GPU does not report it, which is no
/// fault.
#[derive(Clone, Debug)]
pub struct Reading {
    /// The GPU that was read.
    pub gpu: Gpu,
    /// When it was read.
    pub at: Instant,
    /// Whether the driver can no longer reach it, or refuses it until it is reset.
    pub is_lost: bool,
    /// The power that it draws.
    pub watts: Option<f64>,
    /// Its power limit.
    pub limit_watts: Option<f64>,
    /// The percentage of time in which a kernel ran, even one that only waited for a peer.
    pub utilization: Option<u32>,
    /// The use of its memory.
    pub memory: Option<Memory>,
    /// The processes that hold memory on the GPU, as the host numbers them.
    pub pids: Vec<u32>,
    /// How many uncorrectable memory errors the GPU has had since the driver was loaded.
    pub uncorrectable_errors: Option<u64>,
}

/// The use of a GPU's memory.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// The bytes in use.
    pub used: u64,
    /// The bytes that it has.
    pub total: u64,
}

impl Gpu {
    pub(super) fn all(nvml: &Nvml) -> Result<Vec<Self>, NvmlError> {
        let identify = |index| {
            let device = nvml.device_by_index(index).ok();
            let uuid = device.as_ref().and_then(|it| it.uuid().ok()).unwrap_or_default();
            Self { index, uuid, name: device.and_then(|it| it.name().ok()).unwrap_or_default() }
        };
        Ok((0..nvml.device_count()?).map(identify).collect())
    }

    /// Whether the GPU has no memory but the host's, like the GB10 of a DGX Spark.
    pub fn has_unified_memory(&self) -> bool {
        self.name.contains("GB10")
    }

    /// Whether an entry of `CUDA_VISIBLE_DEVICES`, an index or the start of a UUID, means this GPU.
    pub fn is_named(&self, name: &str) -> bool {
        name.parse() == Ok(self.index) || (name.starts_with("GPU-") && self.uuid.starts_with(name))
    }
}

impl Reading {
    pub(super) fn of(nvml: &Nvml, gpu: Gpu) -> Self {
        let handle = nvml.device_by_index(gpu.index);
        let device = handle.as_ref().ok();
        let power = device.map(|it| it.power_usage());
        let watts = |milliwatts: u32| f64::from(milliwatts) / 1000.0;
        let memory = device.and_then(|it| it.memory_info().ok());
        let processes = device.and_then(|it| it.running_compute_processes().ok());
        Self {
            is_lost: is_lost(&handle) || power.as_ref().is_some_and(is_lost),
            watts: power.and_then(Result::ok).map(watts),
            limit_watts: device.and_then(|it| it.enforced_power_limit().ok()).map(watts),
            utilization: device.and_then(|it| it.utilization_rates().ok()).map(|it| it.gpu),
            memory: memory.map(|it| Memory { used: it.used, total: it.total }),
            pids: processes.into_iter().flatten().map(|it| it.pid).collect(),
            uncorrectable_errors: device.and_then(|it| {
                it.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile).ok()
            }),
            gpu,
            at: Instant::now(),
        }
    }

    /// Whether the GPU is computing. Utilization cannot tell that from waiting in a collective, but
    /// power can.
    pub fn is_working(&self) -> Option<bool> {
        let working_watts = match self.gpu.has_unified_memory() {
            true => GB10_WORKING_WATTS,
            false => self.limit_watts? * WORKING_SHARE,
        };
        Some(self.watts? >= working_watts && self.utilization != Some(0))
    }
}

fn is_lost<T>(answer: &Result<T, NvmlError>) -> bool {
    matches!(answer, Err(NvmlError::GpuLost | NvmlError::ResetRequired))
}
