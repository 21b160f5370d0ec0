//! Ranks that cannot all use NCCL.

use ringkeeper_integration::Lab;
use ringkeeper_integration::process::kill;

use super::{await_stepping_after, has_evidence, stand_in_job};

/// `setting` holds for rank 2 alone.
fn job_with_odd_rank(lab: &Lab, setting: &str) -> String {
    let script = format!("[ $RANK = 2 ] && export {setting}; exec ringkeeper-stress --device auto");
    stand_in_job(lab, &script)
}

#[test]
fn a_rank_with_no_gpu_puts_the_whole_ring_on_tcp() {
    let lab = Lab::new();
    let up = lab.up(&job_with_odd_rank(&lab, "CUDA_VISIBLE_DEVICES="));
    lab.await_job("a checkpoint", |job| job.checkpoint.is_some());
    kill(await_stepping_after(&lab, 0).pids()[0]);
    await_stepping_after(&lab, 1);

    up.await_text("epoch 2 starts");
    let logs = lab.logs();
    assert!(logs.contains("device memory, over tcp") && logs.contains("host memory, over tcp"));
    assert!(!logs.contains("over nccl") && !logs.contains("WRONG RESULT"), "{logs}");
    let status = lab.run(["status"]).stdout;
    assert!(status.contains("because rank 2 (cpu, host memory) cannot use NCCL"), "{status}");
}

#[test]
fn an_impossible_mix_names_the_odd_rank_before_any_collective() {
    for (setting, said) in
        [("CUDA_VISIBLE_DEVICES=", "tcp"), ("STAND_IN_NCCL_VERSION=22707", "2.27.7")]
    {
        let lab = Lab::new();
        let mut up = lab.up(&(job_with_odd_rank(&lab, setting) + "RINGKEEPER_TRANSPORT = 'nccl'"));
        assert_eq!(up.await_exit(), Some(1));

        let [incident] = &lab.faults()[..] else { panic!("{:?}", lab.faults()) };
        assert!(matches!(incident.blame(), ("mismatch", ranks) if matches!(ranks[..], [(2, _)])));
        assert!(has_evidence(incident, said), "{incident:?}");
        assert!(!lab.logs().contains("starts after step"));
    }
}
