//! What RAS and the ranks themselves add to an incident.

use std::time::Duration;

use ringkeeper_core::signal::{Counters, Gateway, Ras, Stall, Stopped, Suspect};
use ringkeeper_core::{Epoch, Kind};

use crate::harness::Harness;

fn suspect(rank: u32) -> Suspect {
    Suspect { rank, host: format!("10.0.0.{rank}"), pid: 100 + rank }
}

fn behind(ranks: &[u32]) -> Ras {
    Ras { suspects: ranks.iter().copied().map(suspect).collect(), ..Ras::default() }
}

fn unheard(ranks: &[u32]) -> Ras {
    Ras { unheard: ranks.iter().copied().map(suspect).collect(), ..Ras::default() }
}

/// A server with no counters whose engine has stalled.
fn stalled(ras: Ras) -> Harness {
    let mut harness =
        Harness::new(3, "nodes = 3\ntimeouts.collective = '2s'\nserve.engine = 'vllm'");
    (0..3).for_each(|rank| harness.rank(rank).own_pids = vec![100 + rank]);
    harness.rank(0).ras = Some(ras);
    let answered = Gateway { answered: Epoch(1), ..Gateway::default() };
    harness.report_gateway(answered.clone());
    harness.advance(3.0);
    let stall = Stall { epoch: Epoch(1), age: Duration::from_secs(2), ..Stall::default() };
    harness.report_gateway(Gateway { stall: Some(stall), ..answered });
    harness
}

/// Ranks that have each entered this many collectives, and finished one.
fn hung(entered: [u64; 3], ras: Ras) -> Harness {
    let mut harness = Harness::new(3, "nodes = 3\ntimeouts.collective = '2s'");
    for (rank, entered) in (0..).zip(entered) {
        let process = harness.rank(rank);
        process.counters = vec![Counters { entered, finished: 1, ..Counters::default() }];
        process.own_pids = vec![7, 100 + rank];
        process.notes = vec![format!("in collective {entered}")];
    }
    harness.rank(0).ras = Some(ras);
    harness.advance(2.1);
    harness
}

#[test]
fn what_ras_says_is_checked_against_our_own_blame() {
    for ((rank, host, pid), comparison) in [
        ((1, "10.0.0.1", 101), "RAS agrees"),
        ((1, "10.0.0.1", 7), "RAS agrees"),
        ((5, "10.0.0.1", 101), "RAS agrees on the process, which to us is part of rank 1"),
        (
            (1, "10.9.9.9", 7),
            "RAS agrees on rank and pid, but the ring knows that host as 10.0.0.1",
        ),
        ((1, "10.0.0.1", 999), "RAS disagrees: no rank of this job has that pid"),
    ] {
        let suspects = vec![Suspect { rank, host: host.into(), pid }];
        let harness = hung([2, 1, 2], Ras { suspects, ..Ras::default() });
        assert_eq!(harness.blames(), [(Kind::RankStuck, vec![1])]);
        assert_eq!(harness.last_incident().evidence[2], comparison);
    }
}

#[test]
fn ras_names_the_culprit_where_counters_cannot_unless_it_spoke_before_the_fault() {
    assert_eq!(stalled(behind(&[2])).blames(), [(Kind::RankStuck, vec![2])]);
    let old = Ras { age: Duration::from_secs(9), ..behind(&[2]) };
    assert_eq!(stalled(old).blames(), [(Kind::JobStalled, vec![])]);
}

#[test]
fn of_several_ranks_that_ras_finds_behind_none_is_blamed() {
    let harness = stalled(behind(&[1, 2]));
    assert_eq!(harness.blames(), [(Kind::JobStalled, vec![])]);
    let disagrees =
        "RAS disagrees: that is rank 2 (host , pid 103), which our evidence does not blame";
    assert_eq!(harness.last_incident().evidence.last().unwrap(), disagrees);
}

#[test]
fn a_rank_that_is_seen_waiting_is_not_blamed_for_launching_less() {
    let harness = hung([2; 3], behind(&[2]));
    assert_eq!(harness.blames(), [(Kind::JobStalled, vec![])]);
    assert_eq!(harness.last_incident().ras_suspects, []);
}

#[test]
fn a_running_rank_is_not_blamed_because_its_answer_to_ras_was_lost() {
    assert_eq!(stalled(unheard(&[1])).blames(), [(Kind::JobStalled, vec![])]);

    let mut harness = Harness::new(3, "nodes = 3");
    (0..3).for_each(|rank| harness.rank(rank).own_pids = vec![100 + rank]);
    harness.rank(2).stopped = Some(Stopped { pid: 102, age: Duration::ZERO });
    harness.rank(0).ras = Some(unheard(&[1, 2]));
    harness.advance(3.1);
    assert_eq!(harness.blames(), [(Kind::RankFrozen, vec![2])]);
    assert_eq!(harness.last_incident().ras_suspects, [suspect(2)]);
}

#[test]
fn the_culprits_notes_come_first_and_equal_ones_once() {
    let harness = hung([2, 1, 2], Ras::default());
    let expected =
        ["from rank 1:", "| in collective 1", "from ranks 0 and 2:", "| in collective 2"];
    assert_eq!(harness.last_incident().evidence[1..], expected);
}
