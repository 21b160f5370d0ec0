//! Bugs that seeds have found, as scripted tests, since a seed's run changes with the model.

use ringkeeper_core::{Command, Kind, NodeName, RunId};
use ringkeeper_simulator::{
    ClusterConfig, Conditions, FOREVER, Fault, JobConfig, NodeConfig, Plane, Program, Violation,
    World, ms,
};

type Outcome = Result<(), Violation>;

const RUN: RunId = RunId(1);

/// With one unmodified job, and one controller on the first machine.
fn world(nodes: usize, job_keys: &str) -> World {
    let jobs = vec![JobConfig::new("job", job_keys, Program::default())];
    World::new(0, ClusterConfig { nodes: vec![NodeConfig::default(); nodes], candidates: 1, jobs })
        .traced()
}

#[test]
fn what_a_witness_has_said_still_counts_while_its_daemon_restarts() -> Outcome {
    let mut world = world(2, "nodes = 2");
    world.settle()?;
    world.forbid_restarts();

    world.inject(Fault::Isolate(Plane::Control, 1), FOREVER);
    world.run_for(ms(5000))?;
    world.inject(Fault::CrashDaemon(0), ms(2000));
    world.run_for(ms(5000))?;
    world.heal()
}

#[test]
fn a_start_does_not_time_out_while_its_orders_wait_for_the_store() -> Outcome {
    // The store goes down before each of a start's commits in turn.
    for commits in 1..=4 {
        let mut world = world(1, "prepare = ['fetch']\ntimeouts.startup = '5s'\nserve = {}");
        world.inject(Fault::CrashDaemon(0), ms(500));
        world.run_until_stored(commits)?;
        world.inject(Fault::StoreOutage, ms(10_000));
        world.run_for(ms(10_000))?;
        world.heal()?;
        assert_eq!(world.faults().count(), 0, "{}", world.trace().join("\n"));
    }
    Ok(())
}

#[test]
fn a_prepare_that_was_ended_by_a_stop_that_never_landed_runs_again() -> Outcome {
    let mut world = world(1, "prepare = ['fetch']");
    world.inject(Fault::CrashDaemon(0), ms(500));
    world.run_until_stored(2)?;
    world.inject(Fault::StoreOutage, ms(1000));
    world.run_for(ms(20))?;
    world.command(Command::Stop { run: RUN, reason: String::new() });
    world.run_for(ms(200))?;
    assert!(world.trace().iter().any(|line| line.contains("SIGTERM")), "{:#?}", world.trace());

    world.inject(Fault::CrashController(0), ms(1000));
    world.heal()
}

#[test]
fn a_prepare_that_never_got_its_order_does_not_fail_the_job() -> Outcome {
    let mut world = world(2, "nodes = 2\nprepare = ['fetch']\ntimeouts.startup = '5s'");
    world.run_for(ms(1000))?;
    world.inject(Fault::CutOneWay(Plane::Control, 0, 1), FOREVER);
    world.run_until_stored(1)?;
    world.run_for(ms(6000))?;
    assert_eq!(world.faults().count(), 1, "{:#?}", world.trace());
    world.heal()
}

#[test]
fn a_controller_that_is_cut_off_from_a_large_cluster_restarts_nothing() -> Outcome {
    let mut world = world(18, "nodes = 18");
    world.settle()?;
    world.forbid_restarts();
    world.inject(Fault::Isolate(Plane::Control, 0), ms(10_000));
    world.run_for(ms(10_000))?;
    world.heal()
}

#[test]
fn a_job_on_one_node_of_a_large_cluster_has_witnesses() -> Outcome {
    let mut world = world(18, "");
    world.run_for(ms(1000))?;
    world.command(Command::Drain(NodeName("n0".into())));
    world.settle()?;
    world.forbid_restarts();
    world.inject(Fault::Isolate(Plane::Control, 1), ms(10_000));
    world.run_for(ms(10_000))?;
    assert!(world.trace().iter().any(|line| line.contains("unreachable")));
    world.heal()
}

#[test]
fn a_cut_across_a_mesh_in_a_large_cluster_is_named() -> Outcome {
    let mut world = world(18, "nodes = 16");
    world.settle()?;
    world.inject(Fault::Cut(Plane::Ring, 0, 2), FOREVER);
    world.run_for(ms(3500))?;
    assert_eq!(Vec::from_iter(world.faults().map(|incident| incident.kind)), [Kind::LinkDown]);
    Ok(())
}

#[test]
fn a_node_that_is_cut_off_in_a_large_cluster_is_given_up_at_once() -> Outcome {
    let mut world = world(18, "nodes = 6\ntopology = 'ring'");
    world.settle()?;
    world.inject(Fault::Isolate(Plane::Ring, 0), FOREVER);
    world.run_for(ms(3500))?;
    world.settle()?;
    assert_eq!(world.faults().count(), 1);
    Ok(())
}

#[test]
fn a_late_report_of_a_dead_daemon_does_not_have_its_ranks_started_again() -> Outcome {
    let mut world = world(2, "nodes = 2");
    world.settle()?;
    world.set_conditions(Conditions { duplicated: 100, ..Conditions::GOOD });
    world.run_for(ms(3000))?;
    world.inject(Fault::PowerCut(1), ms(10));
    // A hold keeps the old plan in force, and each renewal has orders written anew.
    for renewal in 0..200 {
        world.command(Command::Hold(RUN, ms(10_000 + renewal)));
        world.run_for(ms(10))?;
    }
    world.heal()
}

#[test]
fn a_daemon_that_dies_while_the_controller_is_paused_is_no_cut_link() -> Outcome {
    let mut world = world(3, "nodes = 3\ntimeouts.silent = '2s'");
    world.settle()?;
    world.run_for(ms(3000))?;
    world.forbid_restarts();

    world.inject(Fault::PauseController(0), ms(3000));
    world.run_for(ms(300))?;
    world.inject(Fault::CrashDaemon(2), ms(3200));
    world.run_for(ms(6000))?;
    world.heal()
}
