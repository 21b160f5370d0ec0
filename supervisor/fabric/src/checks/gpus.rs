//! Checks the driver, the health of each GPU, and whether each rank can have its own.

use super::{Check, Needs, size};
use crate::explain::Cause;
use crate::gpu::{Error, Fault, Reading, Survey};
use crate::host::Host;

pub fn check(host: &Host, needs: &Needs, survey: &Result<Survey, Error>) -> Vec<Check> {
    let survey = match survey {
        Ok(survey) => survey,
        Err(Error::Absent)
            if needs.gpus_per_rank > 0 || host.path("proc/driver/nvidia").exists() =>
        {
            let fix = "Install NVIDIA's driver. In a container, install NVIDIA's container toolkit and pass --gpus all.";
            let detail = "libnvidia-ml.so.1 does not load, so no GPU is in sight";
            return vec![Check::warning("gpu", detail, fix).fatal_if(needs.gpus_per_rank > 0)];
        }
        Err(error @ Error::Absent) => return vec![Check::skipped("gpu", error)],
        Err(error) if error.is_unloaded() && needs.gpus_per_rank == 0 => {
            let fix = "If this machine has GPUs, run `modprobe nvidia`.";
            return vec![Check::warning("driver", error, fix)];
        }
        Err(error) => {
            let fix = "Reboot, as is needed after a driver update. If it persists, read `dmesg | supervisor explain -`.";
            return vec![Check::fault("driver", error, fix)];
        }
    };
    let cuda = survey.cuda.map(|it| format!(", up to CUDA {}.{}", it / 1000, it % 1000 / 10));
    let mut checks = vec![Check::ok("driver", survey.driver.clone() + &cuda.unwrap_or_default())];
    checks.extend(survey.readings.iter().map(health));
    checks.push(sharing(needs, &survey.readings));
    checks
}

fn health(reading: &Reading) -> Check {
    let gpu = format!("{}, {}", reading.gpu.index, reading.gpu.name);
    let memory = reading
        .memory
        .map(|it| format!("{} of {} free", size(it.total.saturating_sub(it.used)), size(it.total)));
    let detail = [Some(gpu.clone()), memory, reading.watts.map(|it| format!("{it:.0} W"))];
    let detail = detail.into_iter().flatten().collect::<Vec<_>>().join(", ");
    if reading.is_lost {
        Check::fault("gpu", format!("{gpu}: {}", Fault::Lost), Cause::GpuFault.advice())
    } else if let Some(errors @ 1..) = reading.uncorrectable_errors {
        let detail = format!("{gpu}: {errors} uncorrectable memory errors");
        Check::fault("gpu", detail, Cause::GpuFault.advice())
    } else if reading.memory.is_some_and(|it| it.used > it.total / 10) {
        let fix = "Unless that is the job itself, end what `nvidia-smi` lists.";
        Check::warning("gpu", format!("{detail}; in use by pids {:?}", reading.pids), fix)
    } else {
        Check::ok("gpu", detail)
    }
}

fn sharing(needs: &Needs, readings: &[Reading]) -> Check {
    const NAME: &str = "gpu-sharing";
    let fix = Cause::DuplicateGpu.advice();
    let list = needs.env.get("CUDA_VISIBLE_DEVICES").filter(|_| needs.gpus_per_rank == 0);
    let is_visible = |it: &&Reading| {
        list.is_none_or(|list| list.split(',').any(|name| it.gpu.is_named(name.trim())))
    };
    let (visible, wanted) =
        (readings.iter().filter(is_visible).count(), needs.ranks * needs.gpus_per_rank.max(1));
    if visible < wanted as usize {
        // A job that reserves no GPU may not use any, so for it this is only a warning.
        let detail = format!("the ranks of a node want {wanted} GPUs and see {visible}");
        Check::warning(NAME, detail, fix).fatal_if(needs.gpus_per_rank > 0)
    } else if let Some(shared) = readings.iter().find(|it| it.pids.len() > 1) {
        Check::warning(NAME, format!("pids {:?} share GPU {}", shared.pids, shared.gpu.index), fix)
    } else {
        Check::ok(NAME, format!("{visible} visible, {wanted} wanted"))
    }
}
