//! The checks of the machines themselves, which start no job.

use std::time::Duration;

use ringkeeper_fabric::checks::{Check, Status};
use ringkeeper_preflight::doctor;
use serde_json::json;

use crate::node::Inventory;
use crate::report::{NotPassed, Outcome, require};
use crate::testbed::{Size, Testbed};
use crate::trial::Trial;

const DOCTOR_TIMEOUT: Duration = Duration::from_secs(25);

/// Judges what the nodes have. A missing GPU is no failure, but a driver that fails or a GPU without
/// NCCL is.
pub fn machine(testbed: &Testbed) -> Outcome {
    let mut lines = Vec::new();
    for (node, Inventory { gpus, nccl, nvml, .. }) in &testbed.nodes {
        let failed = |error: &String| NotPassed::Failed(format!("{}: {error}", node.name));
        if let gpus @ 1.. = *gpus.as_ref().map_err(failed)? {
            let (nccl, model) = (nccl.as_ref().map_err(failed)?, nvml.as_deref().unwrap_or("GPU"));
            lines.push(format!("{}: {gpus} x {model}, NCCL {nccl}", node.name));
        }
    }
    if lines.is_empty() {
        return Err(NotPassed::Skipped("no GPU".into()));
    } else if testbed.shares_gpus(testbed.layout(Size::Whole)) {
        lines.push("ranks share a GPU, each under an NCCL_HOSTID of its own".into());
    }
    Ok(lines.join("\n"))
}

pub async fn doctor(trial: &Trial<'_>) -> Outcome {
    let (home, limit) = (trial.testbed.client.home(), trial.testbed.options.scale(DOCTOR_TIMEOUT));
    let (checks, matrix) = doctor::check(home, None, false, limit).await?;
    trial.attach_json("doctor.json", &json!({"checks": checks, "links": matrix.links()}));
    let with = |status| checks.iter().filter(move |check| check.status == status);
    let describe = |it: &Check| {
        format!("{}, {}: {}", it.node.as_deref().unwrap_or("cluster"), it.name, it.detail)
    };
    // On one machine the jobs talk over sockets, and a container is often given no adapter.
    let uses_rdma = trial.testbed.layout(Size::Whole).nodes > 1;
    let faults = with(Status::Fault).filter(|it| uses_rdma || !it.name.starts_with("rdma"));
    let faults: Vec<_> = faults.map(describe).collect();
    require!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(format!("no fault; warnings: {}", with(Status::Warning).count()))
}
