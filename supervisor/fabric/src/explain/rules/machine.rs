//! Rules for GPUs, drivers, memory and the PCIe bus.

use super::{Rule, fact, raises, read, shows};
use crate::explain::Cause::*;
use crate::explain::evidence::Weight::*;
use crate::explain::evidence::{Clue, Evidence, Fact};
use crate::explain::line::{Line, leading, word};
use crate::explain::rank_map::Identity;
use crate::gpu::Xid;

pub const RULES: &[Rule] = &[
    read(xid, &["NVRM: Xid ("]),
    read(fallen_off, &["has fallen off the bus"]),
    shows(
        GpuFault,
        Sure,
        &[
            "uncorrectable ECC error encountered",
            "uncorrectable NVLink error",
            "cudaErrorECCUncorrectable",
            "CUDA_ERROR_ECC_UNCORRECTABLE",
            "GPU is lost",
            "Unable to determine the device handle for GPU",
        ],
    ),
    read(
        killed_for_memory,
        &[
            "ut of memory: Kill",
            "oom-kill:constraint",
            "due to the node running low on memory",
            "killed due to memory pressure",
            "oom-kill event",
            "oom_kill event",
            ": Out Of Memory",
            "killed by the OOM killer",
            "result 'oom-kill'",
            "OOMKilled",
            "sending SIGTERM to process",
            "sending SIGKILL to process",
        ],
    ),
    shows(
        HostOutOfMemory,
        Survivable,
        &[
            "DefaultCPUAllocator: can",
            "DefaultCPUAllocator: not enough",
            "unable to allocate CPU buffer",
        ],
    ),
    raises(HostOutOfMemory, &["[Errno 12] Cannot allocate memory"]),
    shows(HostOutOfMemory, Supporting, &["NV_ERR_NO_MEMORY", "invoked oom-killer"]),
    shows(
        GpuOutOfMemory,
        Survivable,
        &[
            "CUDA out of memory",
            "CUDA error: out of memory",
            "'out of memory'",
            "cudaMalloc failed",
            "cudaErrorMemoryAllocation",
            "CUDA_ERROR_OUT_OF_MEMORY",
            "CUBLAS_STATUS_ALLOC_FAILED",
            "CUDA Error: out of memory",
            "[CUDA]: out of memory",
            "CUDA failed with error out of memory",
            "HIP out of memory",
            "torch.OutOfMemoryError: ",
            "cuda.OutOfMemoryError: ",
            "unable to allocate CUDA",
            "unable to allocate RPC",
        ],
    ),
    shows(GpuOutOfMemory, Ambiguous, &["Failed to CUDA calloc", "Failed to CUDA malloc"]),
    shows(
        DriverMismatch,
        Survivable,
        &[
            "unsupported display driver",
            "driver version is insufficient",
            "driver on your system is too old",
            "Driver/library version mismatch",
            "forward compatibility was attempted",
            "compiled with an unsupported toolchain",
            "cudaErrorInsufficientDriver",
            "SYSTEM_DRIVER_MISMATCH",
            "unsatisfied condition: cuda>=",
            "NVRM: API mismatch",
            "not supported in the installed CUDA driver",
            "cudaErrorCallRequiresNewerDriver",
            "cudaErrorUnsupportedPtxVersion",
            "driver is a stub library",
        ],
    ),
    shows(
        FabricManager,
        Survivable,
        &[
            "system not yet initialized",
            "cudaErrorSystemNotReady",
            "CUDA_ERROR_SYSTEM_NOT_READY",
            "Failed to bind NVLink SHARP",
        ],
    ),
    read(multicast, &["nvls.cc:"]),
    shows(
        P2pUnsupported,
        Survivable,
        &[
            "peer access is not supported between",
            "cudaErrorPeerAccessUnsupported",
            "PEER_ACCESS_UNSUPPORTED",
        ],
    ),
    shows(
        TooFewGpus,
        Secondary,
        &[
            "invalid device ordinal",
            "AssertionError: Invalid device id",
            "device >= 0 && device < num_gpus",
            "Invalid number of GPUs: ",
            "But your machine only has",
            "Error: No CUDA GPUs are available",
            "Error: ProcessGroupNCCL is only supported with GPUs",
            "Error: Failed to infer device type",
        ],
    ),
    read(
        shared_memory,
        &[
            "while creating shared memory segment",
            "failed to extend /dev/shm",
            "posix_fallocate failed",
            "attaching to shared memory segment",
            "failed to create shared memory file",
            "unable to open shared memory object",
            "shm_open failed",
        ],
    ),
    shows(
        ShmTooSmall,
        Sure,
        &["insufficient shared memory", "out of shared memory", "unable to write to file </torch_"],
    ),
    read(duplicate_gpu, &["Duplicate GPU detected", "Multiple Ranks are using the same GPU"]),
    read(cma, &["CmaTotal:", "CmaFree:"]),
    read(acs, &["ACSCtl:"]),
    fact(Fact::RedirectsPeerToPeer, &["IO_PAGE_FAULT", "DMAR: [DMA "]),
    fact(
        Fact::AvoidsPeerToPeer,
        &["NCCL_P2P_DISABLE=1", "NCCL_P2P_DISABLE set by environment to 1"],
    ),
    read(peer_to_peer, &["via P2P/", "/GDRDMA"]),
];

/// NVRM: Xid (PCI:0000:b1:00): 48, pid=5202, …
fn xid(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let (address, rest) = line.after.split_once("):")?;
    let fact = if Xid(leading(rest)?).is_fatal() { Fact::FatalXid } else { Fact::OtherXid };
    let who = reported(evidence, line, line.number_after("pid="));
    evidence.record_for(Clue::Fact(fact), who, line, address.trim_start_matches("PCI:"));
    Some(())
}

/// NVRM: GPU 0000:b1:00.0: GPU has fallen off the bus.
fn fallen_off(evidence: &mut Evidence, line: &Line) -> Option<()> {
    (!line.has("Xid")).then_some(())?;
    let address = line.text.split(' ').find(|it| it.starts_with("000") && it.contains(':'));
    let who = reported(evidence, line, None);
    let device = address.unwrap_or("").split('.').next()?;
    evidence.record_for(Clue::Fact(Fact::FatalXid), who, line, device);
    Some(())
}

fn killed_for_memory(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let is_real = match line.phrase {
        "OOMKilled" => !line.after.contains("false"),
        phrase if phrase.starts_with("sending") => line.has_any(&["earlyoom", "badness"]),
        _ => true,
    };
    is_real.then_some(())?;
    let victim = line.after.split_once("process ").or(line.after.split_once("pid="));
    let mut who = reported(evidence, line, leading(victim.map_or(line.after, |it| it.1)));
    if let Some((_, address)) = line.after.split_once("IP: ") {
        who.host = evidence.rank_map.host(word(address));
    }
    who.likely_rank = line.number_after(": task ");
    evidence.record_for(Clue::Of(HostOutOfMemory, Survivable), who, line, "");
    Some(())
}

/// The process that the kernel or a monitor speaks of.
fn reported(evidence: &mut Evidence, line: &Line, pid: Option<u32>) -> Identity {
    let writer = evidence.writer(line);
    Identity { host: writer.host.or(evidence.part().prompt_host), ..writer.process(pid) }
}

/// transport/nvls.cc:158 NCCL WARN Cuda failure 1 'invalid argument'
fn multicast(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let has_own_reason = line.has_any(&["out of memory", "illegal", "launch failure", "assert"]);
    (line.has("WARN Cuda failure") && !has_own_reason)
        .then(|| evidence.record(Clue::Of(FabricManager, Survivable), line))
}

/// Reads a failure to create or open shared memory.
fn shared_memory(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let clue = if line.has_any(&["No space left", "Cannot allocate memory"]) {
        Clue::Of(ShmTooSmall, Sure)
    } else if line.has_any(&["Permission denied", "Read-only", "not permitted"]) {
        Clue::Of(ShmUnusable, Sure)
    } else if line.has("Too many open files") {
        return None;
    } else if line.has_any(&["attaching", "open", ", error"]) {
        // A segment also vanishes when its owner has failed.
        Clue::Of(ShmUnusable, Secondary)
    } else {
        // NCCL has given the reason since 2.23. Before that, it is usually a lack of space.
        Clue::Of(ShmTooSmall, Secondary)
    };
    evidence.record(clue, line);
    Some(())
}

/// Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 41000
fn duplicate_gpu(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let ranks: Vec<_> = line.after.split("rank ").skip(1).filter_map(leading).collect();
    if ranks.is_empty() {
        evidence.record(Clue::Of(DuplicateGpu, Sure), line);
    }
    for rank in ranks {
        evidence.record_for(Clue::Of(DuplicateGpu, Sure), Identity::rank(rank), line, "");
    }
    Some(())
}

fn cma(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let fact = if line.phrase == "CmaFree:" { Fact::CmaFree } else { Fact::CmaTotal };
    evidence.record_value(Clue::Fact(fact), line, word(line.after));
    Some(())
}

fn acs(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let redirects = line.has_any(&["SrcValid+", "ReqRedir+"]);
    redirects.then(|| evidence.record(Clue::Fact(Fact::RedirectsPeerToPeer), line))
}

/// Records the use of peer-to-peer traffic once. A large job prints it for each channel of each
/// rank.
fn peer_to_peer(evidence: &mut Evidence, line: &Line) -> Option<()> {
    (!evidence.has(Fact::UsesPeerToPeer))
        .then(|| evidence.record(Clue::Fact(Fact::UsesPeerToPeer), line))
}
