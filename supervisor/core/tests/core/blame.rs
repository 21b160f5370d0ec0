//! The first cause is blamed, not the loudest.

use std::time::Duration;

use ringkeeper_core::signal::{Counters, Ending, Offer, Sdk, Stopped};
use ringkeeper_core::{Command, Epoch, JobState, Kind};

use crate::harness::{Harness, RUN};

fn three_ranks() -> Harness {
    Harness::new(1, "ranks_per_node = 3")
}

fn freeze(harness: &mut Harness, rank: u32) {
    harness.rank(rank).stopped = Some(Stopped { pid: 1, age: Duration::ZERO });
}

fn count(harness: &mut Harness, positions: [(u64, u64, &str); 3]) {
    for (rank, (entered, finished, latest)) in (0..).zip(positions) {
        let latest = Some(latest.into());
        harness.rank(rank).counters =
            vec![Counters { entered, finished, latest, ..Counters::default() }];
    }
}

#[test]
fn a_victim_that_is_reported_first_is_cleared_when_the_killed_rank_is() {
    let mut harness = Harness::new(2, "nodes = 2");
    harness.unheard.insert(1);
    harness.exit(1, Ending::Signal(9));
    harness.exit(0, Ending::Code(1));
    harness.advance(0.1);
    assert_eq!(harness.blames(), [(Kind::RankExited, vec![0])]);

    harness.heal();
    harness.advance(1.0);
    assert_eq!(harness.blames(), [(Kind::RankExited, vec![1])]);
    assert_eq!((harness.job().state, harness.job().epoch), (JobState::Running, Epoch(2)));
}

#[test]
fn a_death_that_is_reported_during_a_commit_keeps_its_date() {
    let mut harness = Harness::new(2, "nodes = 2");
    harness.unheard.insert(1);
    harness.exit(1, Ending::Code(1));
    harness.advance(0.1);
    harness.exit(0, Ending::Code(1));
    harness.is_store_down = true;
    harness.advance(0.1);

    // One report of the first death gets through, and is old by the time that it is weighed.
    harness.heal();
    harness.advance(0.1);
    harness.unheard.insert(1);
    harness.advance(0.1);
    harness.is_store_down = false;
    harness.advance(0.2);
    assert_eq!(harness.blames(), [(Kind::RankExited, vec![1])]);
}

#[test]
fn a_rank_whose_peer_hung_up_waits_for_that_peer_to_finish_dying() {
    for (peer_dies, culprit) in [(true, 2), (false, 0)] {
        let mut harness = three_ranks();
        harness.exit(0, Ending::Code(1));
        harness.rank(0).exit.as_mut().unwrap().last_lines = vec!["Connection reset by peer".into()];
        harness.advance(1.5);
        if peer_dies {
            harness.exit(2, Ending::Code(1));
        }
        harness.advance(1.5);
        assert_eq!(harness.blames(), [(Kind::RankExited, vec![culprit])]);
    }
}

#[test]
fn peers_that_give_up_on_a_frozen_rank_are_its_victims() {
    let mut harness = three_ranks();
    freeze(&mut harness, 2);
    harness.advance(2.0);
    harness.exit(0, Ending::Signal(6));
    harness.advance(1.0);
    assert_eq!(harness.blames(), [(Kind::RankFrozen, vec![2])]);
}

#[test]
fn a_freeze_is_jitter_up_to_its_timeout_and_a_fault_from_then() {
    let mut harness = three_ranks();
    freeze(&mut harness, 1);
    harness.advance(2.9);
    harness.rank(1).stopped = None;
    harness.advance(10.0);
    assert_eq!((harness.blames(), harness.job().epoch), (vec![(Kind::Jitter, vec![1])], Epoch(1)));

    freeze(&mut harness, 1);
    harness.advance(3.0);
    assert_eq!(harness.blames()[1..], [(Kind::RankFrozen, vec![1])]);
}

#[test]
fn the_rank_that_has_not_entered_is_stuck_and_with_none_the_job_is_stalled() {
    for (middle, blame) in
        [((7, 7, "a"), (Kind::RankStuck, vec![1])), ((8, 7, "b"), (Kind::JobStalled, vec![]))]
    {
        let mut harness = three_ranks();
        count(&mut harness, [(8, 7, "b"), middle, (8, 7, "b")]);
        harness.advance(59.9);
        assert_eq!(harness.blames(), []);
        harness.advance(0.1);
        assert_eq!(harness.blames(), [blame]);
    }
}

#[test]
fn an_idle_ring_is_not_stalled() {
    let mut harness = three_ranks();
    count(&mut harness, [(8, 8, "a"); 3]);
    harness.advance(1000.0);
    assert_eq!(harness.blames(), []);
}

#[test]
fn the_odd_one_out_is_the_mismatch() {
    let mut harness = three_ranks();
    count(&mut harness, [(8, 7, "barrier"), (8, 7, "all-reduce"), (8, 7, "all-reduce")]);
    harness.advance(0.1);
    assert_eq!(harness.blames(), [(Kind::Mismatch, vec![0])]);
}

#[test]
fn a_tie_between_two_collectives_waits_for_the_rank_that_can_break_it() {
    let mut harness = three_ranks();
    count(&mut harness, [(8, 7, "barrier"), (8, 7, "all-reduce"), (7, 7, "all-reduce")]);
    harness.advance(2.0);
    assert_eq!(harness.blames(), []);
    count(&mut harness, [(8, 7, "barrier"), (8, 7, "all-reduce"), (8, 7, "all-reduce")]);
    harness.advance(0.1);
    assert_eq!(harness.blames(), [(Kind::Mismatch, vec![0])]);
}

#[test]
fn ranks_that_die_together_are_one_incident_however_slow_the_store() {
    let mut harness = three_ranks();
    for rank in 0..3 {
        harness.rank(rank).sdk = Some(Sdk { epoch: Epoch(1), ready: true, ..Sdk::default() });
    }
    harness.advance(1.0);
    harness.is_store_down = true;
    for rank in 0..2 {
        harness.exit(rank, Ending::Signal(9));
        harness.advance(0.1);
    }
    harness.advance(1.0);
    harness.is_store_down = false;
    harness.advance(1.0);
    assert_eq!(harness.blames(), [(Kind::RankExited, vec![0, 1])]);
}

#[test]
fn ranks_of_different_versions_are_not_retried() {
    let mut harness = three_ranks();
    for (rank, protocol) in [(0, 1), (1, 1), (2, 2)] {
        let offer = Offer { protocol, transports: vec!["tcp".into()], ..Offer::default() };
        harness.rank(rank).sdk =
            Some(Sdk { epoch: Epoch(1), offer: Some(offer), ..Sdk::default() });
    }
    harness.advance(1.0);
    assert_eq!(
        (harness.blames(), harness.job().state),
        (vec![(Kind::Mismatch, vec![2])], JobState::Failed)
    );
}

#[test]
fn an_endless_crash_loop_keeps_few_incidents_open() {
    let mut harness = Harness::new(1, "restart.budget = 1000");
    while harness.blames().len() < 70 {
        harness.exit(0, Ending::Code(1));
        harness.advance(0.1);
    }
    harness.advance(41.0);
    assert_eq!(harness.recovered(), 32);
}

#[test]
fn a_hold_lasts_as_long_as_it_was_asked_for() {
    let mut harness = three_ranks();
    harness.command(Command::Hold(RUN, Duration::from_secs(60)));
    freeze(&mut harness, 0);
    harness.advance(59.9);
    assert_eq!(harness.blames(), []);
    harness.advance(0.1);
    assert_eq!(harness.blames(), [(Kind::RankFrozen, vec![0])]);
}

#[test]
fn a_stopped_rank_is_frozen_and_not_stuck_whichever_timeout_is_shorter() {
    let mut harness = Harness::new(1, "ranks_per_node = 3\ntimeouts.collective = '1s'");
    count(&mut harness, [(8, 7, "barrier"), (7, 7, "barrier"), (8, 7, "barrier")]);
    freeze(&mut harness, 1);
    harness.advance(3.1);
    assert_eq!(harness.blames(), [(Kind::RankFrozen, vec![1])]);
}
