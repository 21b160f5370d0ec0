//! Injects every kind of fault at once, from the first moment. Only the safety invariants must hold
//! until it is over.

use ringkeeper_core::signal::Ending;
use ringkeeper_core::{Command, Part};

use super::STOP_REASON;
use crate::{Conditions, Fault, Plane, Violation, World, ms};

type Injector = fn(&mut World) -> Option<()>;

const INJECTORS: [Injector; 9] = [
    fail_a_process,
    fail_a_machine,
    fail_a_controller,
    cut_a_network,
    cut_all_power,
    interrupt_the_store,
    drain_or_forget_a_node,
    command_a_job,
    close_the_terminal,
];

pub(super) fn run(world: &mut World) -> Result<(), Violation> {
    let rng = &mut world.env.rng;
    let conditions = Conditions {
        latency: ms(rng.one_of([5, 50, 400])),
        lost: rng.one_of([0, 5, 30]),
        duplicated: rng.one_of([0, 0, 2, 10]),
        probes_lost: rng.one_of([0, 5, 40]),
        commit_latency: ms(rng.one_of([5, 20, 300])),
        commit_trouble: rng.one_of([0, 10, 50]),
    };
    // A storm that lacks some kinds of fault explores the others more deeply.
    let mut injectors = vec![INJECTORS[rng.below(4)]];
    for (index, injector) in INJECTORS.into_iter().enumerate() {
        injectors.extend(std::iter::repeat_n(injector, rng.below(if index < 4 { 4 } else { 2 })));
    }
    let max_pause = ms(rng.one_of([300, 1500, 4000]));
    let length = ms(if rng.percent(2) { 50_000 } else { rng.in_range(2000..=15_000) });

    world.set_conditions(conditions);
    while world.env.now < length {
        world.submit_missing_jobs();
        let pause = world.env.rng.up_to(max_pause);
        world.run_for(pause)?;
        injectors[world.env.rng.below(injectors.len())](world);
    }
    if world.env.rng.percent(10) { lose_a_machine_repeatedly(world) } else { Ok(()) }
}

/// Cuts one machine's power often enough to put it in quarantine.
fn lose_a_machine_repeatedly(world: &mut World) -> Result<(), Violation> {
    let machine = world.any_machine();
    (0..3).try_for_each(|_| {
        world.inject(Fault::PowerCut(machine), ms(2000));
        world.run_for(ms(6000))
    })
}

fn inject(world: &mut World, fault: Fault) -> Option<()> {
    let max = ms(world.env.rng.one_of([300, 2000, 2000, 6000, 6000, 45_000]));
    let lasting = world.env.rng.up_to(max);
    world.inject(fault, lasting);
    Some(())
}

fn fail_a_process(world: &mut World) -> Option<()> {
    // A `prepare` that fails ends its job, and leaves nothing more to test.
    let pid = world.any_pid(|process| process.slot.part != Part::Prepare)?;
    let faults = [
        Fault::End(pid, Ending::Signal(9)),
        Fault::End(pid, Ending::Signal(6)),
        Fault::Freeze(pid),
        Fault::Hang(pid),
    ];
    let fault = world.env.rng.pick(faults)?;
    inject(world, fault)
}

fn fail_a_machine(world: &mut World) -> Option<()> {
    let faults = [
        Fault::PowerCut,
        Fault::PowerCut,
        Fault::CrashDaemon,
        Fault::PauseDaemon,
        Fault::MakeUnkillable,
    ];
    let fault = world.env.rng.one_of(faults)(world.any_machine());
    inject(world, fault)
}

fn fail_a_controller(world: &mut World) -> Option<()> {
    let faults =
        [Fault::CrashController, Fault::CrashController, Fault::PauseController, Fault::JumpClock];
    let fault = world.env.rng.one_of(faults)(world.leading_machine());
    inject(world, fault)
}

fn cut_a_network(world: &mut World) -> Option<()> {
    let (one, other, kind) = (world.any_machine(), world.any_machine(), world.env.rng.below(3));
    let planes = world.env.rng.one_of([
        &[Plane::Ring][..],
        &[Plane::Control],
        &[Plane::Ring, Plane::Control],
    ]);
    planes.iter().try_for_each(|&plane| {
        let faults = [
            Fault::CutOneWay(plane, one, other),
            Fault::Cut(plane, one, other),
            Fault::Isolate(plane, one),
        ];
        inject(world, faults[kind].clone())
    })
}

fn cut_all_power(world: &mut World) -> Option<()> {
    for machine in 0..world.machines.len() {
        let lasting = world.env.rng.up_to(ms(3000));
        world.inject(Fault::PowerCut(machine), lasting);
    }
    Some(())
}

fn interrupt_the_store(world: &mut World) -> Option<()> {
    inject(world, Fault::StoreOutage)
}

fn drain_or_forget_a_node(world: &mut World) -> Option<()> {
    let machine = world.any_machine();
    let command =
        world.env.rng.one_of([Command::Drain, Command::Drain, Command::Reinstate, Command::Forget]);
    world.command(command(world.machines[machine].name.clone()));
    Some(())
}

fn command_a_job(world: &mut World) -> Option<()> {
    let runs: Vec<_> = world.live_runs().collect();
    let (run, hold) = (world.env.rng.pick(runs), world.env.rng.up_to(ms(5000)));
    match world.env.rng.below(3) {
        0 => world.command(Command::Stop { run: run?, reason: STOP_REASON.into() }),
        1 => world.command(Command::Hold(run?, hold)),
        _ => {
            let again = world.env.rng.below(world.env.jobs.len());
            world.submit(again);
        }
    }
    Some(())
}

fn close_the_terminal(world: &mut World) -> Option<()> {
    inject(world, Fault::CloseTerminal)
}
