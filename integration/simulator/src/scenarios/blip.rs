//! A freeze, a cut or a silence that outlasts `timeouts.silent` but not the patience restarts
//! nothing, even if the controller dies meanwhile.

use crate::config::restart_due;
use crate::model::Process;
use crate::{Fault, Invariant, Plane, Violation, World, ms};

pub(super) fn run(world: &mut World) -> Result<(), Violation> {
    world.settle()?;
    world.forbid_restarts();
    world.env.checker.allows_waits = true;

    let specs = || world.env.jobs.iter().map(|job| &job.spec);
    let shortest = specs().map(|it| it.timeouts.silent).max().unwrap_or_default() + ms(500);
    let longest = specs().map(restart_due).min().unwrap_or_default() - ms(1000);
    let lasting = shortest + world.env.rng.up_to(longest - shortest);
    for fault in random(world) {
        world.inject(fault, lasting);
    }
    let pause = world.env.rng.up_to(lasting);
    world.run_for(pause)?;
    if world.env.rng.percent(40) {
        let absence = world.env.rng.up_to(ms(3000));
        world.inject(Fault::CrashController(world.leading_machine()), absence);
    }
    world.run_for(lasting - pause)?;
    world.settle()?;

    for run in world.live_runs() {
        let faults: Vec<_> = world.faults().filter(|it| it.run == run).collect();
        if faults.len() > 1 {
            let detail = format!("one fault of run {run} is recorded as {faults:?}");
            return Err(Violation::of(Invariant::RightBlameInTime, detail));
        }
    }
    Ok(())
}

fn random(world: &mut World) -> Vec<Fault> {
    let (one, other) = (world.any_machine(), world.any_machine());
    match (world.env.rng.below(5), world.any_pid(Process::is_rank)) {
        (0 | 1, Some(pid)) => vec![Fault::Freeze(pid)],
        (2, _) => vec![Fault::CutOneWay(Plane::Ring, one, other)],
        (3, _) => vec![Fault::PauseDaemon(one)],
        _ => vec![Fault::Isolate(Plane::Ring, one), Fault::Isolate(Plane::Control, one)],
    }
}
