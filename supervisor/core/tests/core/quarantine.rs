//! Only a fault of the node quarantines it, and a quarantine restarts no healthy job.

use ringkeeper_core::signal::{Alarm, Cause, Ending};
use ringkeeper_core::{Epoch, JobState, NodeState, RunId};

use crate::harness::Harness;

/// Two jobs on the first of two nodes.
fn neighbours() -> Harness {
    let mut harness = Harness::new(2, "on = ['n0', 'n1']");
    harness.submit("name = 'neighbour'\non = ['n0', 'n1']");
    harness
}

fn first_node(harness: &Harness) -> NodeState {
    harness.cluster.node_statuses()[0].state
}

fn neighbours_epoch(harness: &Harness) -> Epoch {
    harness.cluster.job_status(RunId(2)).unwrap().epoch
}

#[test]
fn a_program_that_keeps_failing_quarantines_no_node() {
    let faults: [fn(&mut Harness); 3] =
        [|it| it.exit(0, Ending::Code(1)), |it| it.exit(0, Ending::Signal(11)), |it| it.freeze(0)];
    for fail in faults {
        let mut harness = neighbours();
        for _ in 0..6 {
            fail(&mut harness);
            harness.advance(8.0);
        }
        assert_eq!(harness.job().state, JobState::Failed);
        assert_eq!(
            (first_node(&harness), neighbours_epoch(&harness)),
            (NodeState::Ready, Epoch(1))
        );
    }
}

#[test]
fn a_healthy_job_stays_on_a_quarantined_node() {
    let mut harness = neighbours();
    harness.rank(0).alarm = Some(Alarm { cause: Cause::Gpu, reason: "lost GPU 0".into() });
    harness.advance(60.0);
    assert_eq!((first_node(&harness), harness.ring()), (NodeState::Quarantined, "n1".into()));
    assert_eq!(neighbours_epoch(&harness), Epoch(1));
}

#[test]
fn one_loss_counts_once_however_many_jobs_the_node_had() {
    let mut harness = neighbours();
    harness.submit("name = 'third'\non = ['n0', 'n1']\ntimeouts.silent = '5s'");
    harness.power_off(0);
    harness.advance(10.0);
    harness.heal();
    harness.advance(1.0);
    assert_eq!((harness.blames().len(), first_node(&harness)), (3, NodeState::Ready));
}

#[test]
fn a_process_that_cannot_be_killed_moves_only_a_job_that_waits_for_a_launch_there() {
    let mut harness = neighbours();
    harness.unheard.insert(0);
    harness.exit(0, Ending::Signal(9));
    harness.report(0);
    assert_eq!((harness.job().epoch, harness.ring()), (Epoch(2), "n0".into()));

    // The node launches nothing while the old rank is there.
    harness.nodes[0].unkillable = Some(7);
    harness.report(0);
    harness.advance(0.2);
    harness.heal();
    harness.advance(10.0);
    assert_eq!((first_node(&harness), harness.ring()), (NodeState::Quarantined, "n1".into()));
    assert_eq!(neighbours_epoch(&harness), Epoch(1));
}
