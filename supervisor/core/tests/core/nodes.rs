//! Nodes and links fail, and jobs go where they can.

use std::time::Duration;

use ringkeeper_core::signal::{Abandonment, Ending, Sdk};
use ringkeeper_core::{Command, Epoch, Incident, JobState, Kind, NodeState};

use crate::stage::{Stage, exit, name};

#[test]
fn a_lost_node_is_replaced_by_an_idle_one_when_its_time_is_up() {
    let mut stage = Stage::new(4, "nodes = 3");
    stage.power_off(1);
    stage.pass(2.9);
    assert_eq!(stage.blames(), []);
    stage.pass(0.1);
    assert_eq!(
        (stage.blames(), stage.ring()),
        (vec![(Kind::NodeLost, vec![1])], "n0 n3 n2".into())
    );
}

#[test]
fn of_two_nodes_the_evidence_cannot_tell_node_from_link() {
    let mut stage = Stage::new(2, "nodes = 2");
    stage.power_off(1);
    stage.pass(3.0);
    assert!(stage.last_incident().evidence[1].contains("cannot tell node from link"));
    assert_eq!(stage.job().reason.unwrap(), "it needs 2 nodes, but n1 is not heard");
}

#[test]
fn a_node_that_its_peers_hear_is_only_unreachable() {
    let mut stage = Stage::new(3, "nodes = 3");
    stage.unheard.insert(2);
    stage.pass(100.0);
    assert_eq!(stage.cluster.node_statuses()[2].state, NodeState::Unreachable);
    stage.heal();
    stage.pass(1.0);
    assert_eq!((stage.blames(), stage.job().epoch), (vec![(Kind::Unreachable, vec![2])], Epoch(1)));
    assert!(stage.last_incident().recovered_at.is_some());
}

#[test]
fn the_controllers_own_pause_counts_against_no_node() {
    let mut stage = Stage::new(3, "nodes = 3");
    stage.now += Duration::from_secs(600);
    stage.pass(5.0);
    assert_eq!(stage.blames(), []);
}

#[test]
fn ranks_that_their_node_ended_as_the_controller_returned_make_no_second_incident() {
    let mut stage = Stage::new(3, "nodes = 3");
    for rank in 0..3 {
        stage.rank(rank).sdk = Some(Sdk { epoch: Epoch(1), ready: true, ..Sdk::default() });
    }
    stage.pass(1.0);
    stage.reboot(0);
    assert_eq!(stage.last_incident().action, "replace rank 0 and re-form the ring, on n0 n1 n2");

    // The reports that showed the others alive were old.
    let reason = "node n0 was silent".to_owned();
    for rank in [1, 2] {
        stage.rank(rank).exit = Some(exit(Ending::Signal(9), true));
        stage.rank(rank).abandoned =
            Some(Abandonment { reason: reason.clone(), lost: Some(name(0)), frozen: None });
    }
    stage.pass(1.0);
    assert_eq!(stage.blames(), [(Kind::NodeLost, vec![0])]);
    let Incident { action, evidence, .. } = stage.last_incident();
    assert_eq!(action, "restart every rank, on n0 n1 n2");
    assert_eq!(evidence[1], format!("with no controller, node n1 ended its ranks: {reason}"));
}

#[test]
fn a_node_cut_from_all_its_peers_is_blamed_alone() {
    let mut stage = Stage::new(3, "nodes = 3");
    stage.cut.extend([(2, 0), (2, 1)]);
    stage.pass(3.0);
    assert_eq!(stage.blames(), [(Kind::LinkDown, vec![2])]);
}

#[test]
fn a_ring_minds_only_its_own_links_and_is_reordered_around_them() {
    let mut stage = Stage::new(4, "nodes = 4\ntopology = 'ring'");
    stage.cut.insert((0, 2));
    stage.pass(10.0);
    assert_eq!(stage.blames(), []);

    stage.heal();
    stage.cut.insert((1, 0));
    stage.pass(4.0);
    assert_eq!(
        (stage.blames(), stage.ring()),
        (vec![(Kind::LinkDown, vec![0, 1])], "n0 n2 n1 n3".into())
    );
}

#[test]
fn an_elastic_job_shrinks_to_an_allowed_size_and_grows_once_the_node_has_stayed() {
    let mut stage = Stage::new(3, "nodes = [1, 3]");
    stage.power_off(1);
    stage.pass(4.0);
    assert_eq!(stage.ring(), "n0");

    stage.heal();
    stage.pass(4.5);
    assert_eq!(stage.ring(), "n0");
    stage.pass(2.0);
    assert_eq!((stage.ring(), stage.job().state), ("n0 n1 n2".into(), JobState::Running));
    assert_eq!(stage.blames().len(), 1);
}

#[test]
fn a_spare_replaces_a_node_but_never_adds_one() {
    let mut stage = Stage::new(2, "nodes = '2:3'");
    let spare =
        ringkeeper_core::signal::Report { name: name(2), is_spare: true, ..stage.nodes[0].clone() };
    stage.nodes.push(spare);
    stage.pass(20.0);
    assert_eq!(stage.ring(), "n0 n1");
    stage.power_off(1);
    stage.pass(4.0);
    assert_eq!(stage.ring(), "n0 n2");
}

#[test]
fn a_node_that_keeps_failing_is_not_grown_onto_until_it_is_reinstated() {
    let mut stage = Stage::new(2, "nodes = '1:2'");
    for _ in 0..3 {
        assert_eq!(stage.ring(), "n0 n1");
        stage.power_off(1);
        stage.pass(10.0);
        stage.heal();
        stage.pass(20.0);
    }
    assert_eq!(
        (stage.ring(), stage.cluster.node_statuses()[1].state),
        ("n0".into(), NodeState::Quarantined)
    );
    stage.command(Command::Reinstate(name(1)));
    stage.pass(10.0);
    assert_eq!(stage.ring(), "n0 n1");
}

#[test]
fn a_node_with_a_process_that_cannot_be_killed_is_left() {
    let mut stage = Stage::new(2, "");
    stage.nodes[0].unkillable = Some(7);
    stage.pass(1.0);
    assert_eq!(
        (stage.ring(), stage.cluster.node_statuses()[0].state),
        ("n1".into(), NodeState::Quarantined)
    );
}

#[test]
fn a_drain_never_stops_a_job_that_has_nowhere_to_go() {
    let mut stage = Stage::new(2, "nodes = 2");
    stage.command(Command::Drain(name(1)));
    stage.pass(10.0);
    assert_eq!(
        (stage.job().epoch, stage.cluster.node_statuses()[1].state),
        (Epoch(1), NodeState::Draining)
    );
}
