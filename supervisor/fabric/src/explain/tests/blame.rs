//! Which rank is named, and what is only a consequence.

use serde_json::json;

use super::*;
use crate::ras::tests::{document, rank};

fn timeout(rank: u32, place: u32, elements: u32) -> String {
    format!(
        "[rank{rank}]:[E1 ProcessGroupNCCL.cpp:1] [Rank {rank}] Watchdog caught collective operation \
         timeout: WorkNCCL(SeqNum={place}, OpType=ALLREDUCE, NumelIn={elements}, NumelOut=1)\n"
    )
}

#[test]
fn every_launcher_s_prefix_names_the_rank() {
    for prefix in [
        "[rank3]: ",
        "[1,3]<stderr>:",
        " 3: ",
        "rank3  | ",
        "[default3]:",
        "2026-01-01T00:00:00.000Z [rank 3] ",
        "\x1b[1;36m(VllmWorker rank=3 pid=8)\x1b[0;0m ERROR 01-01 [core.py:1] ",
        "(EngineCore pid=2) (Worker_TP3_EP3 pid=8) ",
        "[2026-01-01 00:00:00 TP3] ",
        "50%|#####     | 5/10 [00:01<00:01]\r[rank3]: ",
    ] {
        assert_eq!(
            verdict(&format!("{prefix}CUDA out of memory.")),
            "fault gpu-out-of-memory [3]",
            "{prefix}"
        );
    }
    let files = [("logs/rank-2.log", "fine"), ("logs/rank-3.log", "CUDA out of memory.")];
    assert_eq!(brief(&explain(&files)), "fault gpu-out-of-memory [3]");
}

#[test]
fn the_kernel_s_lines_are_traced_to_a_rank_by_gpu_or_pid() {
    let job =
        "ash:70:70 [0] NCCL INFO comm 0x1 rank 0 nranks 2 cudaDev 0 busId 3b000 - Init COMPLETE
        elm:70:70 [0] NCCL INFO comm 0x1 rank 1 nranks 2 cudaDev 0 busId 3b000 - Init COMPLETE
        elm:70:70 [0] NCCL INFO comm 0x2 rank 0 nranks 1 cudaDev 0 busId 3b000 - Init COMPLETE";
    let with = |kernel| brief(&explain(&[("job", job), ("dmesg", kernel)]));
    let xid = "Jan  1 00:00:00 elm kernel: NVRM: Xid (PCI:0000:3b:00): 79, pid='<unknown>'";
    assert_eq!(with(xid), "fault gpu-fault [1]");
    assert_eq!(
        with("me@ash:~$ dmesg\n[9.1] Out of memory: Killed process 70 (python)"),
        "fault host-out-of-memory [0]"
    );
    assert_eq!(
        with("[9.1] Out of memory: Killed process 70 (python)"),
        "fault host-out-of-memory []"
    );
}

#[test]
fn the_launcher_s_first_failure_is_not_blamed_if_it_was_a_victim() {
    let head = "[rank0]: RuntimeError: [gloo/transport/tcp/pair.cc:1] Connection closed by peer [10.0.0.2]:7
        E0101 api.py:1] failed (exitcode: 1) local_rank: 0 (pid: 11) of binary: python";
    let worker = "E0101 api.py:1] failed (exitcode: -9) local_rank: 1 (pid: 31) of binary: python
        x  rank      : 5 (local_rank: 1)
        x  exitcode  : -9 (pid: 31)";
    let findings = explain(&[("head", head), ("worker", worker)]);
    assert_eq!(brief(&findings), "fault rank-exited [5]");
    assert_eq!(
        (&*findings[0].evidence[0].file, &*findings[0].consequences[0].file),
        ("worker", "head")
    );
}

#[test]
fn a_dead_peer_explains_retries_that_ran_out_and_a_deeper_cause_explains_the_death() {
    let retries =
        "[rank0]: NET/IB : Got completion from peer 10.0.0.2<1> with error 12, opcode 0\n";
    assert_eq!(
        verdict(&format!("{retries}[rank0]: Fatal Python error: Segmentation fault")),
        "fault rdma-peer-unreachable [0]"
    );
    assert_eq!(verdict(&format!("{retries}[rank1]: KeyError: 'label'")), "fault rank-exited [1]");
    assert_eq!(
        verdict(&format!("{retries}[rank1]: RuntimeError: CUDA out of memory.")),
        "fault gpu-out-of-memory [1]"
    );
}

#[test]
fn timeouts_blame_the_rank_that_is_silent_behind_or_different() {
    let others = [0, 1, 3].map(|rank| timeout(rank, 40, 8)).concat();
    let with = |more: &str| verdict(&format!("{others}{more}"));
    assert_eq!(with(""), "fault rank-stuck [2]");
    assert_eq!(with(&timeout(2, 39, 8)), "fault rank-stuck [2]");
    assert_eq!(with(&timeout(2, 40, 8)), "fault rank-stuck []");
    assert_eq!(with(&timeout(2, 40, 6)), "fault collective-mismatch [2]");
    assert_eq!(
        with("[rank6]: Last enqueued NCCL work: 39, last completed NCCL work: 39."),
        "fault rank-stuck [6]"
    );
    assert_eq!(
        with("[Rank 0]: Ranks 4, 5 failed to pass monitoredBarrier in 9 ms"),
        "fault rank-stuck [4, 5]"
    );
    let exit = "failed (exitcode: 3) local_rank: 2 (pid: 9)\n";
    assert_eq!(with(exit), "fault rank-stuck [2]");
    assert_eq!(verdict(&format!("{exit}{others}")), "fault rank-exited [2]");
    assert_eq!(with("world_size=16"), "fault rank-stuck []");
}

#[test]
fn the_minority_is_blamed_for_a_disagreement_and_nobody_in_a_tie() {
    let says =
        |rank: u32, words: &str| format!("[1,{rank}]<stdout>:n{rank}:9:9 [0] NCCL INFO {words}\n");
    let versions =
        [says(0, "NCCL version 2.27.3+cuda12.9"), says(1, "NCCL version 2.28.9+cuda12.9")].concat();
    assert_eq!(verdict(&versions), "fault nccl-version-mismatch []");
    let third = says(2, "NCCL version 2.28.9+cuda13.0");
    assert_eq!(verdict(&format!("{versions}{third}")), "fault nccl-version-mismatch [0]");

    let networks = [
        says(0, "Using network Socket"),
        says(1, "Using network IB"),
        says(2, "Using network Socket"),
    ];
    assert_eq!(verdict(&networks.concat()), "fault transport-mismatch [0, 2]");

    let call =
        |rank, op| format!("Rank {rank} is running collective: CollectiveFingerPrint(OpType={op})");
    let calls = [(0, "BARRIER"), (1, "REDUCE"), (2, "REDUCE")].map(|(rank, op)| call(rank, op));
    assert_eq!(verdict(&calls.join(", but ")), "fault collective-mismatch [0]");
}

#[test]
fn ras_counts_are_a_fault_only_if_they_stand_still() {
    let report = |ahead, behind| {
        document(json!([{"ranks": [rank(0, 0, ahead, json!({})), rank(1, 1, behind, json!({}))]}]))
    };
    assert_eq!(verdict(&report(9, 9)), "");
    assert_eq!(verdict(&report(9, 8)), "warning rank-stuck [1]");
    assert_eq!(verdict(&[report(9, 8), report(9, 8)].join("\n")), "fault rank-stuck [1]");
    assert_eq!(verdict(&[report(9, 8), report(71, 70)].join("\n")), "");

    let text = "ash | #0-0 (1f) MISMATCH
        ash |   Communicator ranks have different collective operation counts
        ash |   3 ranks have launched up to operation 9
        ash |   Rank 1 has launched up to operation 8 -- GPU 0 managed by process 5 on node 10.0.0.2\n";
    assert_eq!(verdict(text), "warning rank-stuck [1]");
    assert_eq!(verdict(&text.repeat(2)), "fault rank-stuck [1]");
}
