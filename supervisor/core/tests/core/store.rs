//! Commit, then act. Only ending ranks needs no commit.

use ringkeeper_core::signal::Ending;
use ringkeeper_core::{Command, Epoch, JobState, Kind};

use crate::stage::{RUN, Stage};

#[test]
fn with_the_store_down_a_broken_ring_is_ended_and_nothing_is_started() {
    let mut stage = Stage::new(1, "ranks_per_node = 2");
    stage.is_store_down = true;
    stage.pass(100.0);
    assert!(stage.rank(0).is_alive());

    stage.exit(1, Ending::Code(1));
    stage.pass(4000.0);
    assert!(!stage.rank(0).is_alive());
    assert_eq!((stage.nodes[0].processes.len(), stage.job().state), (2, JobState::Recovering));

    stage.is_store_down = false;
    stage.pass(1.0);
    assert_eq!((stage.job().state, stage.job().epoch), (JobState::Running, Epoch(2)));
    assert_eq!(stage.blames(), [(Kind::RankExited, vec![1])]);
}

#[test]
fn with_the_store_down_a_job_can_still_be_stopped() {
    let mut stage = Stage::new(1, "");
    stage.is_store_down = true;
    stage.command(Command::Stop { run: RUN, reason: String::new() });
    stage.pass(0.2);
    assert!(!stage.rank(0).is_alive() && stage.job().is_ending);

    stage.is_store_down = false;
    stage.pass(0.1);
    assert_eq!(stage.job().state, JobState::Stopped);
}
