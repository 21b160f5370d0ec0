//! Bugs that seeds have found, retold as stories, since a seed's run changes with the model.

use ringkeeper_core::{Command, RunId};
use ringkeeper_simulator::{
    FOR_GOOD, Fault, JobShape, NodeShape, Plane, Program, Shape, Violation, World, ms,
};

type Outcome = Result<(), Violation>;

const RUN: RunId = RunId(1);

/// With one unmodified job, and one controller on the first machine.
fn world(nodes: usize, job_keys: &str) -> World {
    let jobs = vec![JobShape::new("job", job_keys, Program::default())];
    World::new(0, Shape { nodes: vec![NodeShape::default(); nodes], candidates: 1, jobs }).traced()
}

#[test]
fn what_a_witness_has_said_still_counts_while_its_daemon_restarts() -> Outcome {
    let mut world = world(2, "nodes = 2");
    world.settle()?;
    world.forbid_restarts();

    world.inflict(Fault::Isolate(Plane::Control, 1), FOR_GOOD);
    world.run_for(ms(5000))?;
    world.inflict(Fault::CrashDaemon(0), ms(2000));
    world.run_for(ms(5000))?;
    world.heal()
}

#[test]
fn a_start_does_not_time_out_while_its_orders_wait_for_the_store() -> Outcome {
    // The store goes down before each of a start's commits in turn.
    for commits in 1..=4 {
        let mut world = world(1, "prepare = ['fetch']\ntimeouts.startup = '5s'\nserve = {}");
        world.inflict(Fault::CrashDaemon(0), ms(500));
        world.run_until_stored(commits)?;
        world.inflict(Fault::StoreOutage, ms(10_000));
        world.run_for(ms(10_000))?;
        world.heal()?;
        assert_eq!(world.faults().count(), 0, "{}", world.trace().join("\n"));
    }
    Ok(())
}
