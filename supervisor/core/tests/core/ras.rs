//! When NCCL's RAS is asked, and through which rank.

use std::time::Duration;

use ringkeeper_core::signal::{Counters, Gateway, Nccl, Stall, Stopped};
use ringkeeper_core::{Ability, Command, Epoch, NodeSoftware, Part, Rank};

use crate::harness::{Harness, RUN, name};

const NOBODY: [u32; 0] = [];

/// Runs a job on nodes that honour `nccl.ras`.
pub fn on_new_nodes(nodes: usize, job: &str) -> Harness {
    let mut harness = Harness::new(nodes, job);
    for node in 0..nodes {
        let software = NodeSoftware { version: None, abilities: [Ability::RasOnRequest].into() };
        harness.cluster.set_software(name(node), software);
    }
    harness.advance(1.0);
    harness
}

/// Three ranks on NCCL, which have each entered this many collectives and finished `finished`.
fn on_nccl(job: &str, entered: [u64; 3], finished: u64) -> Harness {
    let mut harness = on_new_nodes(3, &format!("nodes = 3\n{job}"));
    for (rank, entered) in (0..).zip(entered) {
        harness.rank(rank).nccl = Some(Nccl { has_counted: true, ..Nccl::default() });
        harness.rank(rank).counters = vec![Counters { entered, finished, ..Counters::default() }];
    }
    harness
}

fn freeze(harness: &mut Harness, rank: u32) {
    harness.rank(rank).stopped = Some(Stopped { pid: 1, age: Duration::ZERO });
}

/// The ranks that are asked once `seconds` more have passed.
fn asked_after(harness: &mut Harness, seconds: f64) -> Vec<u32> {
    harness.advance(seconds);
    let ranks = harness.cluster.ras_queries().map(|query| match query.slot.part {
        Part::Rank(Rank(rank)) => rank,
        other => panic!("{other:?} is asked"),
    });
    ranks.collect()
}

fn query_id(harness: &Harness) -> u64 {
    harness.cluster.ras_queries().next().unwrap().id
}

#[test]
fn a_healthy_job_is_never_asked() {
    let mut harness = on_nccl("", [1; 3], 1);
    assert!((0..120).all(|_| asked_after(&mut harness, 1.0).is_empty()));
}

#[test]
fn one_rank_that_is_no_culprit_is_asked_shortly_before_the_verdict() {
    let mut harness = on_nccl("", [1, 2, 2], 1);
    assert_eq!(asked_after(&mut harness, 49.0), NOBODY);
    assert_eq!(asked_after(&mut harness, 2.0), [1]);
    let id = query_id(&harness);
    assert_eq!(asked_after(&mut harness, 8.0), [1]);
    assert_eq!((query_id(&harness), harness.blames()), (id, vec![]));
}

#[test]
fn a_rank_at_work_has_its_longer_timeout_and_one_fault_keeps_its_id() {
    let mut harness = on_nccl("timeouts.busy = '80s'", [1, 2, 2], 1);
    assert_eq!(asked_after(&mut harness, 51.0), [1]);
    let id = query_id(&harness);
    harness.rank(0).idle = Duration::ZERO;
    assert_eq!(asked_after(&mut harness, 18.0), NOBODY);
    assert_eq!(asked_after(&mut harness, 2.0), [1]);
    assert_eq!(query_id(&harness), id);
}

#[test]
fn a_wait_that_clears_ends_the_query_and_the_next_gets_a_new_one() {
    let mut harness = on_nccl("", [1, 2, 2], 1);
    assert_eq!(asked_after(&mut harness, 51.0), [1]);
    let first = query_id(&harness);
    for (rank, entered) in (0..).zip([3, 3, 2]) {
        harness.rank(rank).counters =
            vec![Counters { entered, finished: 2, ..Counters::default() }];
    }
    assert_eq!(asked_after(&mut harness, 0.1), NOBODY);
    assert_eq!(asked_after(&mut harness, 51.0), [0]);
    assert_ne!(query_id(&harness), first);
}

#[test]
fn a_job_that_is_starting_held_or_has_ras_off_is_not_asked() {
    let mut held = on_nccl("", [1, 2, 2], 1);
    held.command(Command::Hold(RUN, Duration::from_secs(600)));
    let starting = on_nccl("", [0, 1, 1], 0);
    let off = on_nccl("nccl.ras = false", [1, 2, 2], 1);
    for mut harness in [held, starting, off] {
        assert_eq!(asked_after(&mut harness, 55.0), NOBODY);
    }
}

#[test]
fn a_stalled_engine_is_asked_about_without_counters() {
    let mut harness = on_nccl("serve.engine = 'vllm'", [0; 3], 0);
    (0..3).for_each(|rank| harness.rank(rank).counters.clear());
    let answered = Gateway { answered: Epoch(1), ..Gateway::default() };
    harness.report_gateway(answered.clone());
    assert_eq!(asked_after(&mut harness, 60.0), NOBODY);
    let stall = Stall { epoch: Epoch(1), age: Duration::from_secs(51), ..Stall::default() };
    harness.report_gateway(Gateway { stall: Some(stall), ..answered });
    assert_eq!(asked_after(&mut harness, 0.1), [0]);
}

#[test]
fn a_freeze_is_asked_about_through_another_rank_and_only_where_that_is_safe() {
    let mut harness = on_nccl("timeouts.silent = '8s'", [1; 3], 1);
    freeze(&mut harness, 0);
    assert_eq!(asked_after(&mut harness, 3.5), NOBODY);
    assert_eq!(asked_after(&mut harness, 1.0), [1]);
    let needs_2_29 = |harness: &Harness| harness.cluster.ras_queries().all(|it| it.needs_2_29);
    assert!(!needs_2_29(&harness));

    harness.rank(1).counters.push(Counters { communicator: 2, ..Counters::default() });
    assert_eq!(asked_after(&mut harness, 0.1), [1]);
    assert!(needs_2_29(&harness));
}
