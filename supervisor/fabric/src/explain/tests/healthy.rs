//! Alarming lines that healthy jobs print.

use super::*;

#[test]
fn no_fault_is_found_in_a_job_that_went_on() {
    for alarm in [
        "ash:5:9 [0] NCCL WARN NET/IB : Unable to open device mlx5_9",
        "ash:5:9 [0] NCCL WARN NET/IB : mlx5_2:1 Got non-fatal async event: port error(10)",
        "ash:5:9 [0] NCCL INFO socketPollConnect: connect returned No route to host, retrying (1/34)",
        "INFO Waiting for creating a placement group of specs for 10 seconds.",
        "OSError: [Errno 28] No space left on device: '/logs/events'",
        "ImportError: an optional kernel is missing",
        &"INFO No available shared memory broadcast block found in 60 seconds.\n".repeat(9),
        &"step 1 loss: nan\n".repeat(9),
    ] {
        for progress in ["Epoch 1, Loss: 0.52", "{'loss': '0.52'}", "{\"train_loss\": 5.2e-1}"] {
            assert_eq!(verdict(&format!("{alarm}\n{progress}")), "", "{alarm}\n{progress}");
        }
    }
}

#[test]
fn no_fault_is_found_where_a_log_ends_with_a_harmless_line() {
    for log in [
        "NCCL WARN NET/IB : mlx5_0:1 Got async event : client reregistration",
        "NCCL WARN NET/IB : Unable to open device mlx5_9\nNCCL INFO Using network IB",
        "NCCL INFO NET/Plugin: Could not find: libnccl-net.so",
        "NCCL INFO transport/nvls.cc:330 -> 1",
        "KeyError: nanoGPT has no option for the loss",
        "WARNING The number of required GPUs exceeds the total number of available GPUs",
        "INFO Waiting for creating a placement group\nINFO Starting to load model /m",
        "INFO No available shared memory broadcast block found in 60 seconds.",
        "ERROR Error retrieving safetensors: Repo id must be in the form 'repo_name'",
        "ERROR Engine core proc EngineCore_DP0 died unexpectedly, shutting down client.",
        "[deepspeed] OVERFLOW! Rank 0 Skipping step.\nstep 7 loss: nan, aux_loss: nan, grad_norm: inf",
        &"{'loss': 2.5, 'grad_norm': nan}\n".repeat(8),
        &"{'eval_loss': nan}\n".repeat(8),
        &"lm loss: 2.5E+00 | grad norm: 0.4 | number of nan iterations: 0\n".repeat(30),
        "[shutdown] API server: shutdown triggered\n\"POST /v1\" 200 OK\nEngineDeadError: see above",
        "Error waiting on exit barrier.\ntorch.distributed.DistStoreError: Socket Timeout",
        "Received 2 death signal, shutting down workers\n[rank1]: RuntimeError: Connection reset by peer",
    ] {
        assert_eq!(verdict(log), "", "{log}");
    }
}

#[test]
fn silent_workers_are_a_fault_only_once_the_engine_has_started() {
    let silence =
        "INFO No available shared memory broadcast block found in 60 seconds.\n".repeat(3);
    assert_eq!(verdict(&silence), "warning rank-stuck []");
    assert_eq!(
        verdict(&format!("Application startup complete.\n{silence}")),
        "fault rank-stuck []"
    );
}

#[test]
fn a_stop_does_not_excuse_the_next_run_in_the_same_log() {
    let log = "Shutting down FastAPI HTTP server.\nvLLM API server version 1\nEngineCore failed to start.";
    assert_eq!(verdict(log), "fault rank-exited []");
}

#[test]
fn a_job_that_was_cancelled_is_only_a_warning() {
    for stop in [
        "Received Signals.SIGTERM death signal, shutting down workers",
        "slurmstepd: error: *** JOB 7 ON ash CANCELLED AT 2026-01-01T00:00:00 ***",
    ] {
        let log = format!("{stop}\n[rank1]: RuntimeError: DataLoader worker is killed by signal");
        assert_eq!(verdict(&log), "warning stopped-from-outside []");
        assert!(annotate(log.lines()).is_empty());
    }
}
