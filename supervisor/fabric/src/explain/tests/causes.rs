//! Each cause, in the words of several versions, and what only looks like it.

use super::*;

/// A cause, and a line that shows it alone.
const LINES: &str = "\
rdma-device-unavailable NCCL WARN NET/IB : Unable to open device mlx5_3
rdma-device-unavailable NCCL WARN Error: network IB not found.
memory-registration-failed NCCL WARN Call to ibv_reg_mr failed
memory-registration-failed NCCL WARN Call to ibv_create_cq failed with error Cannot allocate memory
shm-too-small NCCL WARN Error: failed to extend /dev/shm/nccl-Zk2 to 4096 bytes
shm-too-small NCCL WARN Error while creating shared memory segment /dev/shm/nccl-Q (size 9), error: No space left on device (28)
wrong-interface NCCL WARN Bootstrap : no socket interface found
wrong-interface NCCL WARN socketStartConnect: Connect to 172.17.0.1<4431> failed : Connection refused
gid-index-wrong NCCL WARN Call to ibv_modify_qp failed with error No such device errno 19
gid-index-wrong NCCL WARN Call to ibv_modify_qp failed with 22 Invalid argument, on dev mlx5_0:1
rdma-peer-unreachable NCCL WARN Call to ibv_modify_qp failed with error Connection timed out
rdma-peer-unreachable NCCL WARN NET/IB: Got completion from peer 10.0.0.9<1> with status=12 opcode=0
rdma-peer-unreachable NCCL WARN NET/IB: Got completion from peer 10.0.0.9<1> with status=IBV_WC_RETRY_EXC_ERR(12)
pcie-acs-enabled NCCL WARN NET/IB: Got completion from peer 10.0.0.9<1> with status=IBV_WC_LOC_PROT_ERR(4)
transport-mismatch NCCL WARN socketFinalizeAccept from 10.0.0.9<1>: wrong type 3 != 4
nccl-version-mismatch NCCL WARN Mismatched NCCL version detected : rank 0 version 22809 rank 1 version 23007
driver-mismatch NCCL WARN Cuda failure 35 'CUDA driver version is insufficient for CUDA runtime version'
duplicate-gpu NCCL WARN Multiple Ranks are using the same GPU/Partition.
gpu-out-of-memory NCCL WARN Cuda failure 2 'out of memory'
gpu-out-of-memory torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.00 GiB
host-out-of-memory Memory cgroup out of memory: Killed process 71 (python3) total-vm:9kB
host-out-of-memory slurmstepd: error: Detected 1 oom_kill event in StepId=8.0.
gpu-fault NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.
gpu-fault RuntimeError: CUDA error: uncorrectable ECC error encountered
rendezvous-failed RuntimeError: Address already in use
rendezvous-failed torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients. 1/2 clients joined.
collective-mismatch NCCL WARN NET/IB : req 0/1 tag 0 peer 10.0.0.9<1> collective mismatch error, local size 8 remote size 4
rank-stuck TimeoutError: RPC call to execute_model timed out.
rank-exited Fatal Python error: Segmentation fault";

#[test]
fn one_line_can_show_a_cause() {
    for (cause, line) in LINES.lines().map(|it| it.split_once(' ').unwrap()) {
        let findings = explain(&[("job.log", &format!("starting\n{line}"))]);
        let found: Vec<_> =
            findings.iter().map(|it| (it.cause.name(), it.severity, &it.lines[..])).collect();
        assert_eq!(found, [(cause, Severity::Fault, &[2][..])], "{line}");
    }
}

#[test]
fn trouble_that_the_job_got_over_is_no_fault() {
    let log = r#"[W socket.cpp:464] [c10d] The server socket has failed to listen on any local network address.
        [E socket.cpp:99] [c10d] The client socket has timed out after 60s while trying to connect to (head, 1).
        ash:5:5 [0] NCCL INFO Bootstrap: Using lo:127.0.0.1<0>
        ash:5:5 [0] NCCL INFO NET/IB : No device found.
        ash:5:5 [0] NCCL INFO Using network Socket
        ash:5:5 [0] NCCL INFO comm 0x1 rank 0 nRanks 2 nNodes 1 localRanks 2 localRank 0
        ash:5:9 [0] NCCL INFO Call to ibv_modify_qp failed with 110 Connection timed out, retrying 1/35
        WARNING: CUDA out of memory at batch size 64, trying 32
        (APIServer pid=1) ValueError: the prompt is too long
        "OOMKilled": false,
        step 9 loss 0.3
        ash:5:9 [0] misc/socket.cc:50 NCCL WARN socketProgress: Connection closed by remote peer ash<7>
        [rank1]:[W TCPStore.cpp:125] [c10d] recvValue failed: Connection reset by peer"#;
    assert_eq!(verdict(log), "");
    assert_eq!(verdict("NVRM: Xid (PCI:0000:3b:00): 63, Row Remapper"), "note gpu-fault []");
}

#[test]
fn every_xid_that_needs_a_reset_is_a_fault() {
    for xid in [46, 110, 136, 143, 155, 156, 158] {
        let line = format!("NVRM: Xid (PCI:0000:3b:00): {xid}, pid=7");
        assert_eq!(verdict(&line), "fault gpu-fault []");
    }
}

#[test]
fn an_engine_s_errors_count_unless_it_was_told_to_stop() {
    let death = "Worker proc VllmWorker-1 died unexpectedly\nEngineDeadError: see above";
    assert_eq!(verdict(&format!("Shutting down FastAPI HTTP server.\n{death}")), "");
    assert_eq!(verdict(death), "fault rank-exited [1]");
    let kill = "Out of memory: Killed process 7 (python)\nAvg generation throughput: 3.1 tokens/s";
    assert_eq!(verdict(kill), "");
    assert_eq!(verdict(&format!("{kill}\n{death}")), "fault host-out-of-memory [1]");
}

#[test]
fn sockets_between_nodes_warn_and_are_a_fault_where_rdma_was_asked_for() {
    let log = "ash:5:5 [0] NCCL INFO NET/IB : No device found.
        ash:5:5 [0] NCCL INFO Using network Socket
        elm:5:5 [0] NCCL INFO Using network Socket";
    assert_eq!(verdict(log), "warning socket-fallback []");
    assert_eq!(
        verdict(&format!("ash:5:5 [0] NCCL INFO NCCL_IB_HCA set to mlx5_0\n{log}")),
        "fault rdma-device-unavailable [], warning socket-fallback []"
    );
}

#[test]
fn a_bridge_is_the_wrong_interface_between_nodes() {
    let log = "0: ash:5:5 [0] NCCL INFO Bootstrap : Using eth1:10.0.0.1<0>
        1: elm:8:8 [0] NCCL INFO Bootstrap : Using docker0:172.18.0.1<0>
        0: ash:5:9 [0] misc/socket.cc:1 NCCL WARN socketStartConnect: Connect to 172.18.0.1<9> failed : Connection refused";
    assert_eq!(verdict(log), "fault wrong-interface [1]");
}

#[test]
fn acs_is_a_fault_only_if_the_job_never_got_going() {
    let log = "ash:5:5 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/direct pointer
        ACSCtl: SrcValid+ TransBlk- ReqRedir+";
    assert_eq!(verdict(log), "fault pcie-acs-enabled []");
    assert_eq!(
        verdict(&format!("{log}\n# Avg bus bandwidth : 9.1")),
        "warning pcie-acs-enabled []"
    );
}

#[test]
fn worlds_are_separate_only_within_one_launch() {
    let world = |first: u32, second: u32| {
        format!(
            "#  Rank  0 Group  0 Pid {first} on ash device 0\n\
             #  Rank  1 Group  0 Pid {second} on ash device 1\n# Avg bus bandwidth : 41.5\n"
        )
    };
    let launch = "$ mpirun -np 2 all_reduce_perf -g 2\n";
    assert_eq!(verdict(&[launch, &world(1, 1), &world(2, 2)].concat()), "fault separate-worlds []");
    assert_eq!(verdict(&[launch, &world(1, 1), launch, &world(2, 2)].concat()), "");
    assert_eq!(verdict(&[launch, &world(1, 2), &world(3, 4)].concat()), "");
    assert_eq!(verdict(&[world(1, 1), world(2, 2)].concat()), "");
}

#[test]
fn an_incident_is_annotated_only_with_what_its_node_cannot_see() {
    assert!(annotate(["Fatal Python error: Segmentation fault"]).is_empty());
    let notes = annotate(["NCCL WARN Call to ibv_open_device failed"]);
    assert!(notes[0].to_string().starts_with("rdma-device-unavailable: NCCL cannot open"));
}
