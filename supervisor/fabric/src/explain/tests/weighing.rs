//! Causes beyond NCCL's start, and which of two is the root.

use super::*;

/// A cause, and a line that shows it.
const LINES: &str = "\
rdma-link-down NCCL WARN NET/IB : mlx5_1:1 async fatal event: local catastrophic error
rdma-link-down NCCL WARN NET/IB : mlx5_1:1 Got non-fatal async event: port error(10)
shm-unusable NCCL WARN Error while attaching to shared memory segment /dev/shm/nccl-Q (size 9)
shm-unusable NCCL WARN Error: failed to create shared memory file /dev/shm/nccl-Q, error Permission denied (13)
peer-unreachable NCCL WARN socketPollConnect: Connect to 10.0.0.2<9> returned 113(No route to host)
peer-unreachable NCCL WARN socketPollConnect: connect returned Connection timed out, exceeded error retry count (35)
wrong-interface NCCL WARN socketStartConnect: Connect to fe80::1%eth1<9> failed : No route to host
fabric-manager RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized
fabric-manager transport/nvls.cc:9 NCCL WARN Cuda failure 999 'unknown error'
gpu-out-of-memory transport/nvls.cc:9 NCCL WARN Cuda failure 2 'out of memory'
p2p-unsupported Failed: Cuda error custom_all_reduce.cuh:9 'peer access is not supported between these two devices'
write-failed RuntimeError: [enforce fail at inline_container.cc:9] . unexpected pos 64 vs 0
write-failed OSError: [Errno 122] Disk quota exceeded
stopped-from-outside Received Signals.SIGHUP death signal, shutting down workers
stopped-from-outside slurmstepd: error: *** STEP 7.0 ON ash CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION ***
too-few-gpus torch.AcceleratorError: CUDA error: invalid device ordinal
too-few-gpus INFO Waiting for creating a placement group of specs for 70 seconds.
node-lost The node with node id: 1f has been marked dead because the detector has missed too many heartbeats
node-lost slurmstepd: error: *** JOB 7 ON ash CANCELLED AT 2026-01-01T00:00:00 DUE TO NODE FAILURE ***
non-finite-loss Exception: Current loss scale already at minimum - cannot decrease scale anymore.
non-finite-loss Unexpected result inf (message='found Inf in local grad norm for bucket #6')
non-finite-loss Loss is nan, stopping training
non-finite-loss FloatingPointError: Loss became infinite or NaN at iteration=9!
non-finite-loss RuntimeError: The total norm of order 2.0 for gradients from `parameters` is non-finite, so it cannot be clipped.
non-finite-loss AssertionError: found NaNs in the loss
rank-exited RuntimeError: NCCL Error 2: unhandled system error
gpu-out-of-memory llama_model_load: error loading model: unable to allocate RPC0[10.0.0.2:9] buffer
host-out-of-memory llama_model_load: error loading model: unable to allocate CPU buffer
net-plugin-missing NCCL WARN Error: network gIB not found.
driver-mismatch NCCL WARN Cuda failure 36 'API call is not supported in the installed CUDA driver'
model-not-found HFValidationError: Repo id must be in the form 'repo_name' or 'namespace/repo_name': '/m/x'.
model-not-found   Value error, Invalid repository ID or local directory specified: '/m'.
model-not-found gguf_init_from_file: failed to open GGUF file 'a.gguf'
model-unsupported ValueError: Model architectures ['NewForCausalLM'] are not supported for now.
invalid-arguments vllm: error: unrecognized arguments: --fast
invalid-arguments ValueError: Warning: User-specified context_length (9) is greater than the derived context_length (8).
port-in-use OSError: [Errno 98] Address already in use
rank-stuck ray.exceptions.RayChannelTimeoutError: System error: Timed out acquiring the read lock.
rank-stuck [Rank 2] Observed flight recorder dump signal from another rank via TCPStore.
rank-exited ggml-rpc.cpp:9: Remote RPC server crashed or returned malformed response
rank-exited [launch.py:9:sigkill_handler] ['python', '--local_rank=7'] exits with return code = -9";

#[test]
fn one_line_shows_its_cause_and_no_other() {
    for (cause, line) in LINES.lines().map(|it| it.split_once(' ').unwrap()) {
        assert_eq!(verdict(line), format!("fault {cause} []"), "{line}");
    }
}

#[test]
fn the_deeper_of_two_causes_is_the_only_one_reported() {
    let limit = "*** JOB 7 ON ash CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***";
    let retries = "[rank0]: NET/IB : Got completion from peer 10.0.0.2<1> with error 12, opcode 0";
    let no_device = "[rank1]: RuntimeError: CUDA error: invalid device ordinal";
    let no_segment = "NCCL WARN Error while creating shared memory segment nccl-Q (size 9)";
    for (first, second, expected) in [
        ("[rank1]: NCCL WARN NET/IB : Got async event : port error", retries, "rdma-link-down [1]"),
        ("[rank1]: CUDA driver version is insufficient", no_device, "driver-mismatch [1]"),
        (no_device, "[rank0]: RuntimeError: Connection reset by peer", "too-few-gpus [1]"),
        ("NCCL WARN Call to shm_open failed : Permission denied", no_segment, "shm-unusable []"),
        ("starting", no_segment, "shm-too-small []"),
        (retries, limit, "rdma-peer-unreachable [0]"),
        ("[rank1]: KeyError: 'label'", limit, "rank-exited [1]"),
        (limit, "[rank1]: KeyError: 'label'", "stopped-from-outside []"),
        (
            "NCCL INFO NCCL_NET set by environment to OFI",
            "NCCL WARN Failed to initialize any NET plugin",
            "net-plugin-missing []",
        ),
    ] {
        assert_eq!(verdict(&format!("{first}\n{second}")), format!("fault {expected}"), "{first}");
    }
}

#[test]
fn an_error_that_training_long_outlived_does_not_explain_a_later_failure() {
    let log = |steps| {
        let steps = "step 1 loss 0.5\n".repeat(steps);
        format!(
            "[rank0]: NCCL WARN NET/IB : Got async event : port error\n{steps}[rank1]: KeyError: 9"
        )
    };
    assert_eq!(verdict(&log(2)), "fault rdma-link-down [0]");
    assert_eq!(verdict(&log(50)), "fault rank-exited [1]");
}

#[test]
fn an_error_that_an_engine_outlived_does_not_explain_a_later_hang() {
    let serving = "Avg generation throughput: 9.1 tokens/s\n".repeat(20);
    for recovery in ["Application startup complete.", &serving] {
        let log = format!(
            "OSError: extra is not a local folder\n{recovery}
            EngineCore encountered a fatal error.\nTimeoutError: RPC call to execute_model timed out."
        );
        assert_eq!(verdict(&log), "fault rank-stuck []", "{recovery}");
    }
}

#[test]
fn a_traceback_that_ends_a_log_before_any_progress_is_a_failed_start() {
    let traceback = "Traceback (most recent call last):\n(APIServer pid=1) KeyError: 'rope'";
    assert_eq!(verdict(traceback), "fault rank-exited []");
    for log in [
        format!("{traceback}{}", "\nloading".repeat(9)),
        format!("Application startup complete.\n{traceback}"),
        format!("Exception ignored in: <function Pool.__del__>\n{traceback}"),
        traceback.replace(") KeyError", ") ERROR [plugins.py:9] KeyError"),
    ] {
        assert_eq!(verdict(&log), "", "{log}");
    }
}

#[test]
fn a_time_limit_gives_way_only_to_a_cause_in_another_file() {
    let limit = "*** JOB 7 ON ash CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***";
    let with = |log| brief(&explain(&[("slurm.err", limit), ("job.log", log)]));
    assert_eq!(with("[rank1]: KeyError: 'label'"), "fault rank-exited [1]");
    assert_eq!(
        with("[rank1]: RuntimeError: Connection reset by peer"),
        "fault stopped-from-outside []"
    );
}

#[test]
fn a_loss_that_stays_nan_is_a_fault_however_it_is_printed() {
    for report in [
        "step 9 | loss nan | aux_loss 0.1\n",
        "{'loss': 0.0, 'grad_norm': nan}\n",
        "loss scale: 1.0 | grad norm: nan |\n",
        "9/99 [00:09<01:30, step_loss=nan]\r",
    ] {
        let end = "\n{'train_runtime': 9.0, 'train_loss': 0.3}";
        let log = format!("step 8 loss 0.5\n{}{end}", report.repeat(3));
        assert_eq!(verdict(&log), "fault non-finite-loss []", "{report}");
    }
}

#[test]
fn the_rank_that_gives_no_unique_id_is_stuck_or_gone() {
    let log = |rank, error| {
        format!(
            "[rank{rank}]: DistBackendError: [1] is setting up NCCL communicator and retrieving \
             ncclUniqueId from [0] via c10d key-value store, but got error: {error}"
        )
    };
    assert_eq!(verdict(&log(1, "Socket Timeout")), "fault rank-stuck [0]");
    assert_eq!(verdict(&log(1, "Connection reset by peer")), "fault rank-exited [0]");
    assert_eq!(verdict(&log(5, "wait timeout after 9ms")), "fault rank-stuck []");
}

#[test]
fn a_cuda_error_is_the_rank_s_own_even_when_nccl_s_watchdog_reports_it() {
    let log = "[rank0]: RuntimeError: NCCL error: remote process exited
        [rank2]:[E1 ProcessGroupNCCL.cpp:9] NCCL watchdog thread terminated with exception: CUDA error: unknown error";
    assert_eq!(verdict(log), "fault rank-exited [2]");
}
