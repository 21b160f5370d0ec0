//! One fault in a healthy cluster is blamed rightly and in time, and jobs go on while it lasts.

use std::time::Duration;

use ringkeeper_core::signal::Ending;
use ringkeeper_core::spec::Topology;
use ringkeeper_core::{Command, Epoch, Incident, Job, Kind, NodeName, Part, Rank, RunId, Slot};

use crate::config::{ranks_on_a_node, restart_due};
use crate::model::Process;
use crate::{Conditions, FOREVER, Fault, Invariant, Plane, Violation, World, ms};

/// How long a verdict may take beyond its timeout.
const SLACK: Duration = ms(500);

/// The one incident that a job is to have.
#[derive(Debug)]
struct Expected {
    kind: Kind,
    timeout: Duration,
    /// The ranks that must be blamed. No other may be, except those in `suspect`.
    guilty: Vec<Rank>,
    suspect: Vec<Rank>,
}

pub(super) fn run(world: &mut World) -> Result<(), Violation> {
    world.settle()?;
    let latency = ms(world.env.rng.one_of([5, 30]));
    world.set_conditions(Conditions { latency, ..Conditions::GOOD });
    let pause = world.env.rng.up_to(ms(200));
    world.run_for(pause)?;
    let Some(fault) = random(world) else { return drain(world) };

    let jobs: Vec<_> = world.store.state.jobs.values().cloned().collect();
    let expected: Vec<_> = jobs.iter().map(|job| expect(world, job, &fault)).collect();
    let (injected_at, daemons) = (world.env.now, persistent_ranks(world));
    let leaves_no_controller = matches!(fault, Fault::PowerCut(0)) && world.store.candidates == 1;
    world.inject(fault, FOREVER);
    if leaves_no_controller {
        return check_offline_watchdogs(world, &jobs, &expected);
    }

    world.settle()?;
    for (job, expected) in jobs.iter().zip(expected) {
        let faults: Vec<_> = world.faults().filter(|it| it.run == job.run).collect();
        let is_right = match (&expected, &faults[..]) {
            (Some(expected), [incident]) => {
                expected.is_met_by(incident)
                    && delay(world, injected_at, incident) <= expected.timeout + SLACK
            }
            (Some(_), _) => false,
            (None, faults) => faults.iter().all(|incident| incident.epoch > job.epoch),
        };
        if !is_right {
            let told =
                faults.iter().map(|it| (it.kind, delay(world, injected_at, it), &it.evidence));
            let detail = format!(
                "run {} should have {expected:?}, and has {:?}",
                job.run,
                Vec::from_iter(told)
            );
            return Err(Violation::of(Invariant::RightBlameInTime, detail));
        }
        if let (Some(_), [incident]) = (expected, &faults[..]) {
            check_times(world, job, incident, injected_at)?;
            check_persistence(world, job, incident, &daemons)?;
        }
    }
    Ok(())
}

/// Checks when the job restarted, and when its outage is said to have begun.
fn check_times(
    world: &World,
    job: &Job,
    incident: &Incident,
    injected_at: Duration,
) -> Result<(), Violation> {
    let began = incident.outage_began.map(|at| ms(at.0));
    if began.is_none_or(|at| at > injected_at + SLACK) {
        let detail = format!("the outage of a fault at {injected_at:?} began at {began:?}");
        return Err(Violation::of(Invariant::OutagesAreWhole, detail));
    }
    let can_clear = matches!(incident.kind, Kind::RankFrozen | Kind::NodeLost | Kind::LinkDown);
    let restarted = world.env.checker.runs[&job.run].began[&Epoch(job.epoch.0 + 1)];
    let (due, leader) = (restart_due(&job.spec), world.leaders.last().expect("it has settled"));
    let allowed = injected_at + due - SLACK..=injected_at.max(leader.began) + due + SLACK;
    if can_clear && !allowed.contains(&restarted) {
        let detail = format!("run {} restarted at {restarted:?}, not in {allowed:?}", job.run);
        return Err(Violation::of(Invariant::RestartsWaitForPatience, detail));
    }
    Ok(())
}

/// The pid of each living persistent rank.
fn persistent_ranks(world: &World) -> Vec<(Slot, u32)> {
    world.living().filter(|(_, it)| it.is_persistent).map(|(_, it)| (it.slot, it.pid)).collect()
}

/// Checks that a job which stayed on its nodes kept the persistent ranks that were not to blame.
fn check_persistence(
    world: &World,
    job: &Job,
    incident: &Incident,
    before: &[(Slot, u32)],
) -> Result<(), Violation> {
    let layouts = &world.env.checker.runs[&job.run].layouts;
    if layouts.range(job.epoch..).any(|(_, layout)| *layout != layouts[&job.epoch]) {
        return Ok(());
    }
    let is_blamed =
        |slot: Slot| incident.culprits.iter().any(|it| it.rank.map(Part::Rank) == Some(slot.part));
    let own = || before.iter().filter(|(slot, _)| slot.run == job.run);
    let is_group = job.spec.roles.iter().any(|role| role.is_group);
    let is_group_broken = is_group && own().any(|(slot, _)| is_blamed(*slot));
    let after = persistent_ranks(world);
    match own().find(|it| after.contains(it) == (is_group_broken || is_blamed(it.0))) {
        Some(wrong) => Err(Violation::of(
            Invariant::PersistentRanksPersist,
            format!("{wrong:?} is wrongly kept or replaced after {:?}", incident.evidence),
        )),
        None => Ok(()),
    }
}

fn random(world: &mut World) -> Option<Fault> {
    let shows_a_hang = |it: &Process| {
        let trains = || world.store.state.jobs[&it.slot.run].spec.serve.is_none();
        let has_progressed = it.finished > 1 && !it.is_persistent;
        it.is_rank()
            && it.program.has_counters()
            && (it.has_busy_peers() || has_progressed && trains())
    };
    let hangs: Vec<_> =
        world.living().filter(|(_, it)| shows_a_hang(it)).map(|(_, it)| it.pid).collect();
    let (one, other) = (world.any_machine(), world.any_machine());
    Some(match world.env.rng.below(11) {
        0 => Fault::End(world.any_pid(Process::is_rank)?, Ending::Signal(9)),
        1 | 9 => Fault::End(world.any_pid(Process::is_rank)?, Ending::Code(1)),
        2 => Fault::Freeze(world.any_pid(Process::is_rank)?),
        3 => Fault::Hang(world.any_pid(|it| hangs.contains(&it.pid))?),
        4 | 5 => Fault::PowerCut(one),
        6 if one != other => Fault::Cut(Plane::Ring, one, other),
        7 if one != other => Fault::CutOneWay(Plane::Ring, one, other),
        8 => Fault::Isolate(Plane::Ring, one),
        _ => return None,
    })
}

/// The incident that a fault should cause. `None` for a job that the fault does not touch.
fn expect(world: &World, job: &Job, fault: &Fault) -> Option<Expected> {
    let timeouts = &job.spec.timeouts;
    let layout = &world.env.checker.runs[&job.run].layouts[&job.epoch];
    let mut ring: Vec<&NodeName> = layout.iter().collect();
    ring.dedup();
    ring.truncate(layout.len() / ranks_on_a_node(&job.spec));
    let place =
        |machine: usize| ring.iter().position(|node| **node == world.machines[machine].name);
    let ranks_on = |machine: usize| {
        let ranks =
            (0..).map(Rank).zip(layout).filter(|(_, node)| **node == world.machines[machine].name);
        ranks.map(|(rank, _)| rank).collect::<Vec<_>>()
    };
    let rank = |pid: u32| {
        let (_, process) =
            world.living().find(|(_, it)| it.pid == pid && it.slot.run == job.run)?;
        if let Part::Rank(rank) = process.slot.part { Some(vec![rank]) } else { None }
    };

    let (kind, timeout, guilty, suspect) = match *fault {
        Fault::End(pid, _) => (Kind::RankExited, Duration::ZERO, rank(pid)?, vec![]),
        Fault::Freeze(pid) => (Kind::RankFrozen, timeouts.silent, rank(pid)?, vec![]),
        // A lone rank keeps no peer waiting, so only `timeouts.idle` sees its hang.
        Fault::Hang(pid) if layout.len() == job.spec.roles.len().max(1) => {
            rank(pid).map(|_| (Kind::JobStalled, timeouts.busy, vec![], vec![]))?
        }
        Fault::Hang(pid) => (Kind::RankStuck, timeouts.collective, rank(pid)?, vec![]),
        Fault::PowerCut(machine) => {
            place(machine).map(|_| (Kind::NodeLost, timeouts.silent, ranks_on(machine), vec![]))?
        }
        Fault::Cut(_, a, b) | Fault::CutOneWay(_, a, b) => {
            let are_neighbours =
                [1, ring.len().max(1) - 1].contains(&place(a)?.abs_diff(place(b)?));
            (are_neighbours || job.spec.topology == Topology::Mesh).then_some(())?;
            (Kind::LinkDown, timeouts.silent, [ranks_on(a), ranks_on(b)].concat(), vec![])
        }
        Fault::Isolate(_, machine) => {
            place(machine).filter(|_| ring.len() > 1)?;
            // Of two nodes, either may be the one that is cut off.
            let all = (0..layout.len() as u32).map(Rank).filter(|_| ring.len() == 2);
            (Kind::LinkDown, timeouts.silent, ranks_on(machine), all.collect())
        }
        _ => unreachable!("{fault:?} is not drawn"),
    };
    Some(Expected { kind, timeout, guilty, suspect })
}

impl Expected {
    fn is_met_by(&self, incident: &Incident) -> bool {
        let blamed: Vec<_> = incident.culprits.iter().filter_map(|culprit| culprit.rank).collect();
        incident.kind == self.kind
            && self.guilty.iter().all(|rank| blamed.contains(rank))
            && blamed.iter().all(|rank| self.guilty.contains(rank) || self.suspect.contains(rank))
    }
}

/// The time from a fault to its verdict. A leader that took over since starts its timers afresh.
fn delay(world: &World, injected_at: Duration, incident: &Incident) -> Duration {
    let leader = world.leaders.last().expect("it has settled");
    let detected = world.env.checker.detected.get(&(leader.term, incident.id));
    detected.map_or(Duration::MAX, |at| at.saturating_sub(injected_at.max(leader.began)))
}

/// The only controller has died with its machine. Broken rings end, and whole ones go on.
fn check_offline_watchdogs(
    world: &mut World,
    jobs: &[Job],
    expected: &[Option<Expected>],
) -> Result<(), Violation> {
    /// The time for a keep-alive to run out, a standby to have its chance, and probes to go round a
    /// ring.
    const BEYOND_SILENT: Duration = ms(4000 + 5000 + 1500);
    let ranks = |world: &World, run: RunId| {
        world.living().filter(|(_, it)| it.is_rank() && it.slot.run == run).count()
    };
    let before: Vec<_> = jobs.iter().map(|job| ranks(world, job.run)).collect();
    let due = jobs.iter().map(|job| restart_due(&job.spec)).max().unwrap_or_default();
    world.run_for(due + BEYOND_SILENT)?;

    for ((job, expected), before) in jobs.iter().zip(expected).zip(before) {
        let (left, due) = (ranks(world, job.run), if expected.is_some() { 0 } else { before });
        if left != due {
            let detail = format!("run {} has {left} ranks, and should have {due}", job.run);
            return Err(Violation::of(Invariant::RanksEndWithoutAController, detail));
        }
    }
    Ok(())
}

/// Drains a node, which moves jobs and must record no fault.
fn drain(world: &mut World) -> Result<(), Violation> {
    let machine = world.any_machine();
    world.command(Command::Drain(world.machines[machine].name.clone()));
    world.settle()?;
    match world.faults().next() {
        Some(incident) => Err(Violation::of(
            Invariant::RightBlameInTime,
            format!("a drain led to {:?}", incident.evidence),
        )),
        None => Ok(()),
    }
}
