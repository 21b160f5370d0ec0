//! Checks that a world has come to rest: each job runs at the size that fits, or has ended for a
//! reason.
//!
//! The checks go by the processes that truly run, and not by what the core believes.

use std::collections::BTreeSet;

use ringkeeper_core::spec::Topology;
use ringkeeper_core::{Incident, Job, NodeName, Outcome, Part, Phase, Rank};

use crate::config::ranks_on_a_node;
use crate::model::{Leader, Machine, Process, Stage};
use crate::scenarios::STOP_REASON;
use crate::{Plane, World};

/// Says what keeps the world from being at rest, if anything does.
pub(crate) fn unsettled(world: &World) -> Option<String> {
    let check = || {
        if sole_leader(world)?.unsaved.is_some() {
            return Err("the leader still has something to commit".into());
        }
        if let Some(job) = world.env.jobs.iter().find(|job| !world.store.has_job(&job.spec.name)) {
            return Err(format!("{} has not been taken", job.spec.name));
        }
        let check_job = |job: &Job| {
            check_job(world, job)
                .map_err(|lack| format!("run {} is {:?}, but {lack}", job.run, job.phase))
        };
        world.store.state.jobs.values().try_for_each(check_job)
    };
    check().err()
}

pub(crate) fn sole_leader(world: &World) -> Result<&Leader, String> {
    match &world.leaders[..] {
        [leader] if leader.term == world.store.fence.term => Ok(leader),
        leaders => Err(format!("{} controllers think that they lead", leaders.len())),
    }
}

fn check_job(world: &World, job: &Job) -> Result<(), String> {
    let layout = &world.env.checker.runs[&job.run].layouts[&job.epoch];
    let processes: Vec<_> = world.living().filter(|(_, it)| it.slot.run == job.run).collect();
    let size = layout.len() / ranks_on_a_node(&job.spec);
    let believed = sole_leader(world)?.cluster.job_status(job.run).map(|status| status.epoch);
    require(believed == Some(job.epoch), "the leader has it in another epoch")?;

    if let Phase::Ended(outcome) = &job.phase {
        let config = world.env.job(&job.spec.name);
        let is_justified = match outcome {
            Outcome::Succeeded => config.program.length.is_some(),
            Outcome::Failed(_) => faults(world, job).count() > job.spec.restart_budget as usize,
            Outcome::Stopped(reason) => reason == STOP_REASON || config.is_foreground,
        };
        require(is_justified, "nothing called for that")?;
        return require(processes.is_empty(), "a process of it lives");
    }
    let is_orphan =
        job.origin.owner.as_ref().is_some_and(|it| it.start_ticks != world.machines[0].terminal);
    require(!is_orphan, "the command that owns it has ended")?;
    match job.phase {
        Phase::Running => check_running(world, job, layout, &processes)?,
        Phase::Waiting(_) => {
            require(!processes.iter().any(|(_, it)| it.is_rank()), "a rank lives")?
        }
        _ => return Err("that should pass".into()),
    }

    let is_drained = |node| world.store.state.members.get(node).is_some_and(|it| it.is_drained);
    match room_for(world, job, layout) {
        Some(room) if room > size => Err(format!("there is room for it on {room} nodes")),
        Some(_) if layout.iter().any(is_drained) => Err("it could leave its drained node".into()),
        _ => Ok(()),
    }
}

fn check_running(
    world: &World,
    job: &Job,
    layout: &[NodeName],
    processes: &[(&Machine, &Process)],
) -> Result<(), String> {
    let now = world.env.now;
    for (rank, node) in (0..).map(Rank).zip(layout) {
        let is_at_work = |(machine, process): &(&Machine, &Process)| {
            let is_in_ring =
                process.epoch == job.epoch && matches!(process.stage, Stage::InRing(_));
            (process.slot.part, &machine.name) == (Part::Rank(rank), node)
                && (is_in_ring || process.stage == Stage::Listening)
                && (process.is_running(now) && now >= process.hung_until)
        };
        if !processes.iter().any(is_at_work) {
            return Err(format!("rank {rank} is not at work on {node}"));
        }
    }
    let serves = job.spec.serve.is_some();
    let has_answered = processes.iter().any(|(_, it)| it.gateway.answered == job.epoch);
    require(has_answered == serves, "no gateway has heard its engine")?;
    require(processes.len() == layout.len() + usize::from(serves), "it has a process too many")?;
    require(faults(world, job).all(|it| it.recovered_at.is_some()), "an incident is still open")
}

/// The largest size that the job can certainly have, on nodes that are healthy and not drained.
fn room_for(world: &World, job: &Job, layout: &[NodeName]) -> Option<usize> {
    let (spec, env) = (&job.spec, &world.env);
    let is_usable = |machine: &&Machine| {
        let others = machine.processes.iter().filter(|it| it.is_alive() && it.slot.run != job.run);
        let taken = BTreeSet::from_iter(others.flat_map(|it| &it.gpus)).len();
        let member = world.store.state.members.get(&machine.name);
        machine.is_on(env.now)
            && member.is_none_or(|member| !member.is_drained && member.quarantine.is_none())
            && machine.config.gpus - taken >= (spec.gpus_per_rank * spec.ranks_per_node) as usize
    };
    let layouts = env.checker.runs[&job.run].layouts.values();
    let largest = layouts.map(|it| it.len() / ranks_on_a_node(spec)).max().unwrap_or(0);

    spec.nodes.iter().rev().map(|size| *size as usize).find(|&size| {
        let may_stand_in =
            |it: &&Machine| !it.config.is_spare || size <= largest || layout.contains(&it.name);
        let pool: Vec<_> = world.machines.iter().filter(is_usable).filter(may_stand_in).collect();
        let is_cut = |a: &Machine, b: &Machine| !env.connects(Plane::Ring, a.id, b.id);
        let cuts: Vec<_> =
            pool.iter().map(|a| pool.iter().filter(|b| is_cut(a, b)).count()).collect();
        // In the scenarios that check this on a broken network, all cuts meet at one node.
        let can_reorder =
            spec.topology == Topology::Ring && size >= 4 && cuts.iter().sum::<usize>() == 2;
        let must_drop = cuts.iter().any(|cuts| *cuts > 0) && !can_reorder;
        pool.len() - usize::from(must_drop) >= size
    })
}

fn faults<'a>(world: &'a World, job: &'a Job) -> impl Iterator<Item = &'a Incident> {
    world.faults().filter(|incident| incident.run == job.run)
}

fn require(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}
