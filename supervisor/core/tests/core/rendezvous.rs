//! A rank that hangs before `init_process_group` is named, and one that works there is waited for.

use std::time::Duration;

use ringkeeper_core::Kind;
use ringkeeper_core::signal::Ending;

use crate::harness::Harness;

fn arrive(harness: &mut Harness, rank: u32) {
    harness.rank(rank).notes = vec!["waits in init_process_group".into()];
}

/// Three ranks, of which rank 0 waits for the others.
fn waiting() -> Harness {
    let mut harness = Harness::new(1, "ranks_per_node = 3");
    arrive(&mut harness, 0);
    harness
}

#[test]
fn a_rank_that_does_nothing_while_its_peers_wait_is_named_with_its_stack() {
    let mut harness = waiting();
    arrive(&mut harness, 2);
    harness.rank(1).notes = vec!["in load_data".into()];
    harness.rest(&[0, 1, 2], 59.9);
    assert_eq!(harness.blames(), []);
    harness.rest(&[0, 1, 2], 0.2);
    assert_eq!(harness.blames(), [(Kind::RankStuck, vec![1])]);
    let evidence = &harness.last_incident().evidence;
    assert!(evidence[0].ends_with("kept ranks 0 and 2 waiting for 60.0 s in init_process_group"));
    assert_eq!(evidence[1..3], ["from rank 1:", "| in load_data"]);
}

#[test]
fn a_rank_that_exits_with_code_0_before_it_is_named_too() {
    let mut harness = waiting();
    arrive(&mut harness, 1);
    harness.exit(2, Ending::SUCCESS);
    harness.advance(61.0);
    assert_eq!(harness.blames(), [(Kind::RankStuck, vec![2])]);
}

#[test]
fn a_rank_may_work_for_any_time_and_another_may_wait_for_that_work() {
    let mut harness = waiting();
    harness.rest(&[0, 2], 1000.0);
    arrive(&mut harness, 1);
    harness.rest(&[0, 1, 2], 59.0);
    assert_eq!(harness.blames(), []);
}

#[test]
fn a_rank_that_waits_for_a_disk_gets_the_busy_timeout() {
    let mut harness = waiting();
    let named_after = (1..=30).find(|_| {
        harness.rank(1).idle = Duration::ZERO;
        harness.rest(&[0, 1, 2], 30.1);
        !harness.blames().is_empty()
    });
    assert_eq!(named_after, Some(20));
}

#[test]
fn with_the_idle_timeout_off_only_a_rank_that_has_exited_is_named() {
    let mut harness = Harness::new(1, "ranks_per_node = 2\ntimeouts.idle = 'off'");
    arrive(&mut harness, 0);
    harness.rest(&[0, 1], 1000.0);
    assert_eq!(harness.blames(), []);
    harness.exit(1, Ending::SUCCESS);
    harness.advance(61.0);
    assert_eq!(harness.blames(), [(Kind::RankStuck, vec![1])]);
}

#[test]
fn nobody_is_late_while_all_ranks_wait_or_none_does() {
    for ranks in [0, 3] {
        let mut harness = Harness::new(1, "ranks_per_node = 3");
        (0..ranks).for_each(|rank| arrive(&mut harness, rank));
        harness.rest(&[0, 1, 2], 1000.0);
        assert_eq!(harness.blames(), []);
    }
}
