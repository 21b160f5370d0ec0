//! Nodes and links fail, and jobs go where they can.

use std::time::Duration;

use ringkeeper_core::signal::{Abandonment, Ending, Sdk};
use ringkeeper_core::{Command, Epoch, Incident, JobState, Kind, NodeState};

use crate::harness::{Harness, exit, name};

#[test]
fn a_lost_node_is_replaced_by_an_idle_one_when_its_time_is_up() {
    let mut harness = Harness::new(4, "nodes = 3");
    harness.power_off(1);
    harness.advance(2.9);
    assert_eq!(harness.blames(), []);
    harness.advance(0.1);
    assert_eq!(
        (harness.blames(), harness.ring()),
        (vec![(Kind::NodeLost, vec![1])], "n0 n3 n2".into())
    );
}

#[test]
fn of_two_nodes_the_evidence_cannot_tell_node_from_link() {
    let mut harness = Harness::new(2, "nodes = 2");
    harness.power_off(1);
    harness.advance(3.0);
    assert!(harness.last_incident().evidence[1].contains("cannot tell node from link"));
    assert_eq!(harness.job().reason.unwrap(), "it needs 2 nodes, but n1 is not heard");
}

#[test]
fn a_node_that_its_peers_hear_is_only_unreachable() {
    let mut harness = Harness::new(3, "nodes = 3");
    harness.unheard.insert(2);
    harness.advance(100.0);
    assert_eq!(harness.cluster.node_statuses()[2].state, NodeState::Unreachable);
    harness.heal();
    harness.advance(1.0);
    assert_eq!(
        (harness.blames(), harness.job().epoch),
        (vec![(Kind::Unreachable, vec![2])], Epoch(1))
    );
    assert!(harness.last_incident().recovered_at.is_some());
}

#[test]
fn the_controllers_own_pause_counts_against_no_node() {
    let mut harness = Harness::new(3, "nodes = 3");
    harness.now += Duration::from_secs(600);
    harness.advance(5.0);
    assert_eq!(harness.blames(), []);
}

#[test]
fn a_daemon_that_dies_while_the_controller_is_paused_is_no_cut_link_but_a_cut_still_is() {
    for (has_died, expected) in [(true, vec![]), (false, vec![(Kind::LinkDown, vec![2])])] {
        let mut harness = Harness::new(3, "nodes = 3");
        harness.advance(10.0);
        harness.cut.extend([(2, 0), (2, 1)]);
        harness.unheard.extend(has_died.then_some(2));
        harness.pause_controller(5.0);
        harness.advance(1.5);
        harness.nodes[2].incarnation += u64::from(has_died);
        harness.heal();
        harness.advance(5.0);
        assert_eq!(harness.blames(), expected);
    }
}

#[test]
fn a_daemon_that_is_replaced_before_it_has_launched_is_no_lost_node_unless_that_recurs() {
    for (replacements, lost) in [(1, 0), (2, 1)] {
        let mut harness = Harness::new(2, "nodes = 2");
        harness.unheard.insert(1);
        harness.exit(0, Ending::Signal(9));
        for _ in 0..replacements {
            harness.advance(0.2);
            harness.nodes[1].incarnation += 1;
            harness.report(1);
        }
        harness.heal();
        harness.advance(2.0);
        let kinds: Vec<_> = harness.blames().into_iter().map(|(kind, _)| kind).collect();
        assert_eq!(kinds, [vec![Kind::RankExited], vec![Kind::NodeLost; lost]].concat());
        assert_eq!(harness.job().state, JobState::Running);
    }
}

#[test]
fn ranks_that_their_node_ended_as_the_controller_returned_make_no_second_incident() {
    let mut harness = Harness::new(3, "nodes = 3");
    for rank in 0..3 {
        harness.rank(rank).sdk = Some(Sdk { epoch: Epoch(1), ready: true, ..Sdk::default() });
    }
    harness.advance(1.0);
    harness.reboot(0);
    assert_eq!(harness.last_incident().action, "replace rank 0 and re-form the ring, on n0 n1 n2");

    // The reports that showed the others alive were old.
    let reason = "node n0 was silent".to_owned();
    for rank in [1, 2] {
        harness.rank(rank).exit = Some(exit(Ending::Signal(9), true));
        harness.rank(rank).abandoned =
            Some(Abandonment { reason: reason.clone(), lost: Some(name(0)), frozen: None });
    }
    harness.advance(1.0);
    assert_eq!(harness.blames(), [(Kind::NodeLost, vec![0])]);
    let Incident { action, evidence, .. } = harness.last_incident();
    assert_eq!(action, "restart every rank, on n0 n1 n2");
    assert_eq!(evidence[1], format!("with no controller, node n1 ended its ranks: {reason}"));
}

#[test]
fn a_node_cut_from_all_its_peers_is_blamed_alone() {
    let mut harness = Harness::new(3, "nodes = 3");
    harness.cut.extend([(2, 0), (2, 1)]);
    harness.advance(3.0);
    assert_eq!(harness.blames(), [(Kind::LinkDown, vec![2])]);
}

#[test]
fn a_ring_minds_only_its_own_links_and_is_reordered_around_them() {
    let mut harness = Harness::new(4, "nodes = 4\ntopology = 'ring'");
    harness.cut.insert((0, 2));
    harness.advance(10.0);
    assert_eq!(harness.blames(), []);

    harness.heal();
    harness.cut.insert((1, 0));
    harness.advance(4.0);
    assert_eq!(
        (harness.blames(), harness.ring()),
        (vec![(Kind::LinkDown, vec![0, 1])], "n0 n2 n1 n3".into())
    );
}

#[test]
fn an_elastic_job_shrinks_to_an_allowed_size_and_grows_once_the_node_has_stayed() {
    let mut harness = Harness::new(3, "nodes = [1, 3]");
    harness.power_off(1);
    harness.advance(4.0);
    assert_eq!(harness.ring(), "n0");

    harness.heal();
    harness.advance(4.5);
    assert_eq!(harness.ring(), "n0");
    harness.advance(2.0);
    assert_eq!((harness.ring(), harness.job().state), ("n0 n1 n2".into(), JobState::Running));
    assert_eq!(harness.blames().len(), 1);
}

#[test]
fn a_spare_replaces_a_node_but_never_adds_one() {
    let mut harness = Harness::new(2, "nodes = '2:3'");
    let spare = ringkeeper_core::signal::Report {
        name: name(2),
        is_spare: true,
        ..harness.nodes[0].clone()
    };
    harness.nodes.push(spare);
    harness.advance(20.0);
    assert_eq!(harness.ring(), "n0 n1");
    harness.power_off(1);
    harness.advance(4.0);
    assert_eq!(harness.ring(), "n0 n2");
}

#[test]
fn a_node_that_keeps_failing_is_not_grown_onto_until_it_is_reinstated() {
    let mut harness = Harness::new(2, "nodes = '1:2'");
    for _ in 0..3 {
        assert_eq!(harness.ring(), "n0 n1");
        harness.power_off(1);
        harness.advance(10.0);
        harness.heal();
        harness.advance(20.0);
    }
    assert_eq!(
        (harness.ring(), harness.cluster.node_statuses()[1].state),
        ("n0".into(), NodeState::Quarantined)
    );
    harness.command(Command::Reinstate(name(1)));
    harness.advance(10.0);
    assert_eq!(harness.ring(), "n0 n1");
}

#[test]
fn a_drain_never_stops_a_job_that_has_nowhere_to_go() {
    let mut harness = Harness::new(2, "nodes = 2");
    harness.command(Command::Drain(name(1)));
    harness.advance(10.0);
    assert_eq!(
        (harness.job().epoch, harness.cluster.node_statuses()[1].state),
        (Epoch(1), NodeState::Draining)
    );
}
