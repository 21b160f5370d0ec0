//! Ties what NVML says of the node's GPUs to the ranks that use them.

use std::collections::BTreeMap;
use std::time::Duration;

use ringkeeper_fabric::gpu::{Gpu, GpuMonitor, Reading};
use ringkeeper_proto::node::Alarm;
use ringkeeper_proto::node::alarm::Cause;

use crate::launch_id::LaunchId;
use crate::managed_process::ManagedProcess;

pub(crate) struct GpuUsage {
    monitor: GpuMonitor,
    /// Which of our ranks holds memory on which GPU, by GPU index and pid.
    holders: BTreeMap<(u32, u32), (Gpu, LaunchId)>,
}

impl GpuUsage {
    pub fn start() -> Self {
        Self { monitor: GpuMonitor::start(), holders: BTreeMap::new() }
    }

    pub fn sample(&mut self, elapsed: Duration, managed: &mut [ManagedProcess]) {
        // Faults are handled first, since a GPU that has just been lost no longer lists its users.
        for (gpu, fault) in self.monitor.take_faults() {
            let what = format!("GPU {} ({}): {fault}", gpu.index, gpu.name);
            tracing::warn!("{what}");
            for managed in managed.iter_mut().filter(|it| fault.is_fatal() && self.uses(it, &gpu)) {
                let reason = format!("lost {what}");
                managed.alarm.get_or_insert(Alarm { cause: Cause::Gpu.into(), reason });
            }
        }
        let readings = self.monitor.readings();
        self.find_holders(&readings, managed);
        for managed in managed {
            let own: Vec<_> = readings.iter().filter(|it| self.uses(managed, &it.gpu)).collect();
            let works = own.iter().any(|it| it.is_working() == Some(true));
            let idle = managed.gpu_idle.map(|idle| idle + elapsed);
            managed.gpu_idle = if works { Some(Duration::ZERO) } else { idle };
            managed.gpus_in_use = own.len() as u32;
        }
    }

    /// Says why a launch on the `reserved` GPUs must wait, if it must. The driver frees a dead
    /// process's memory in its own time, and a launch before that would fail.
    pub fn launch_blocker(
        &self,
        reserved: &[String],
        managed: &[ManagedProcess],
    ) -> Option<String> {
        let lives = |id: &LaunchId| managed.iter().any(|it| it.id == *id && !it.slot_state.is_gone);
        let is_needed = |gpu: &Gpu| reserved.is_empty() || is_among(gpu, reserved);
        let ((index, pid), _) =
            self.holders.iter().find(|(_, (gpu, id))| is_needed(gpu) && !lives(id))?;
        Some(format!("waits for the memory of pid {pid} on GPU {index} to be freed"))
    }

    fn find_holders(&mut self, readings: &[Reading], managed: &[ManagedProcess]) {
        let mut before = std::mem::take(&mut self.holders);
        for Reading { gpu, pids, .. } in readings {
            for key @ (_, pid) in pids.iter().map(|pid| (gpu.index, *pid)) {
                let holder = managed.iter().find(|it| it.has_process(pid));
                if holder.is_some() && !before.contains_key(&key) {
                    tracing::info!("pid {pid} uses GPU {}", gpu.index);
                }
                let holder = holder.map(|it| (gpu.clone(), it.id)).or(before.remove(&key));
                self.holders.extend(holder.map(|holder| (key, holder)));
            }
        }
    }

    /// Whether a rank uses a GPU. A job's ranks on one node share their reservation, so the
    /// reservation counts only if no rank is seen on the GPU.
    fn uses(&self, managed: &ManagedProcess, gpu: &Gpu) -> bool {
        let mut users = self.holders.values().filter(|(it, _)| it.index == gpu.index).peekable();
        match users.peek() {
            Some(_) => users.any(|(_, id)| *id == managed.id),
            None => managed.slot_state.is_wanted && is_among(gpu, &managed.requirements.gpus),
        }
    }
}

fn is_among(gpu: &Gpu, names: &[String]) -> bool {
    names.iter().any(|name| gpu.is_named(name))
}
