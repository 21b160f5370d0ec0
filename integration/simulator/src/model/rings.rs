//! What ranks and gateways do by themselves: form rings, pass collectives, and notice resets.

use std::rc::Rc;

use ringkeeper_core::signal::Ending;
use ringkeeper_core::{Epoch, Part, Rank, RunId};

use super::{Machine, Process, Stage};
use crate::env::{Env, Event};
use crate::{Plane, Program};

/// A rank that has its connections open. Sorting these groups them into rings, in rank order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Member {
    ring: (RunId, Epoch),
    rank: Rank,
    machine: usize,
    index: usize,
}

impl Member {
    fn of(self, machines: &mut [Machine]) -> &mut Process {
        &mut machines[self.machine].processes[self.index]
    }
}

pub(crate) fn move_rings(env: &mut Env, machines: &mut [Machine]) {
    let (mut members, mut with_news) = (Vec::new(), vec![false; machines.len()]);
    for machine in machines.iter_mut() {
        for (index, process) in machine.processes.iter_mut().enumerate() {
            let Part::Rank(rank) = process.slot.part else { continue };
            with_news[machine.id] |= process.is_running(env.now) && rendezvous(env, process);
            let is_connected =
                matches!(process.stage, Stage::Connecting | Stage::InRing(_) | Stage::Broken);
            if is_connected && process.is_alive() {
                members.push(Member {
                    ring: (process.slot.run, process.epoch),
                    rank,
                    machine: machine.id,
                    index,
                });
            }
        }
        serve(env, machine);
    }
    members.sort_unstable();
    for ring in members.chunk_by(|a, b| a.ring == b.ring) {
        if pass_collective(env, machines, ring) {
            ring.iter().for_each(|member| with_news[member.machine] = true);
        }
    }
    for (machine, has_news) in machines.iter_mut().zip(with_news) {
        if has_news || machine.processes.iter().any(|process| process.is_due_to_die(env.now)) {
            machine.wake_daemon(env);
        }
    }
}

/// Makes the peers of a dying rank follow it so soon that their deaths race the verdict.
pub(crate) fn reset_peers(env: &mut Env, machines: &mut [Machine], pid: u32) {
    let find = |machine: &Machine| {
        let rank =
            machine.processes.iter().find(|it| it.pid == pid && it.is_rank() && it.is_alive())?;
        let Program { uses_sdk, dies_with_peers, is_idle, .. } = rank.program;
        (dies_with_peers && !uses_sdk && !is_idle)
            .then_some((machine.id, (rank.slot.run, rank.epoch)))
    };
    let Some((origin, ring)) = machines.iter().find_map(find) else { return };
    let now = env.now;
    for machine in machines {
        let is_peer = |it: &&mut Process| {
            (it.slot.run, it.epoch) == ring
                && it.pid != pid
                && it.is_running(now)
                && matches!(it.stage, Stage::InRing(_))
        };
        let hears_reset = env.carries(Plane::Ring, origin, machine.id);
        for peer in machine.processes.iter_mut().filter(is_peer).filter(|_| hears_reset) {
            die_of_reset(env, machine.id, peer);
        }
    }
}

fn die_of_reset(env: &mut Env, machine: usize, rank: &mut Process) {
    let delay = env.rng.up_to(2 * env.conditions.latency);
    // Deaths that are closer than a message's delay can be ordered only by their last output.
    if delay <= env.conditions.latency {
        rank.last_output = Some("Connection reset by peer");
    }
    rank.schedule_exit(env.now + delay, Ending::Code(1), false);
    env.after(delay, Event::ProcessDue { machine });
}

/// Moves a rank one stage closer to the newest ring that it knows of. Returns whether it moved.
fn rendezvous(env: &Env, rank: &mut Process) -> bool {
    let (newest, has_roster) = rank.told;
    rank.stage = match rank.stage {
        Stage::Loading if env.now < rank.started + rank.program.loads_in => return false,
        Stage::Loading if rank.is_persistent => Stage::Listening,
        Stage::Loading if !rank.program.uses_sdk => Stage::Connecting,
        _ if !rank.program.uses_sdk => return false,
        _ if newest > rank.epoch || rank.stage == Stage::Loading => {
            (rank.epoch, rank.entered, rank.finished) = (newest, 0, 0);
            Stage::Aborting
        }
        Stage::Aborting if env.now >= rank.hung_until => Stage::Offering,
        Stage::Offering if has_roster => Stage::Connecting,
        _ => return false,
    };
    true
}

/// Advances one ring by a collective. Returns whether the ring formed or broke.
fn pass_collective(env: &mut Env, machines: &mut [Machine], ring: &[Member]) -> bool {
    let head = ring[0].of(machines);
    let (size, needs_mesh, program) = (head.world_size, head.needs_mesh, head.program);
    let (is_formed, due) = (head.stage != Stage::Connecting, head.finished + 1);
    let can_move = ring.len() == size
        && is_linked(env, ring, needs_mesh)
        && ring.iter().all(|member| {
            let rank = member.of(machines);
            rank.is_running(env.now) && rank.stage != Stage::Broken
        });
    if !is_formed {
        if can_move {
            let hosts: Rc<[usize]> = ring.iter().map(|member| member.machine).collect();
            ring.iter().for_each(|member| member.of(machines).stage = Stage::InRing(hosts.clone()));
        }
        return can_move;
    }
    if program.is_idle {
        return false;
    }

    let finishes = can_move && ring.iter().all(|member| member.of(machines).entered == due);
    let mut has_broken = false;
    for member in ring {
        let is_reset = ring.len() < size && is_reset(env, machines, ring, *member);
        let rank = member.of(machines);
        rank.finished += u64::from(finishes);
        if !rank.is_running(env.now) || env.now < rank.hung_until {
            continue;
        }
        if Some(rank.finished) == program.length {
            rank.schedule_exit(env.now, Ending::SUCCESS, false);
        } else if is_reset && program.uses_sdk {
            (rank.stage, has_broken) = (Stage::Broken, true);
        } else if is_reset && program.dies_with_peers {
            die_of_reset(env, member.machine, rank);
        } else {
            rank.entered = rank.finished + 1;
        }
    }
    has_broken
}

fn is_linked(env: &Env, ring: &[Member], needs_mesh: bool) -> bool {
    let connects = |a: &Member, b: &Member| env.connects(Plane::Ring, a.machine, b.machine);
    if needs_mesh {
        ring.iter().all(|a| ring.iter().all(|b| connects(a, b)))
    } else {
        ring.iter().zip(ring.iter().cycle().skip(1)).all(|(a, b)| connects(a, b))
    }
}

/// Whether a rank sees a connection reset, which needs the departed peer's machine to be up.
fn is_reset(env: &Env, machines: &[Machine], ring: &[Member], member: Member) -> bool {
    let Stage::InRing(hosts) = &machines[member.machine].processes[member.index].stage else {
        return false;
    };
    (0..).map(Rank).zip(hosts.iter()).any(|(rank, &host)| {
        !ring.iter().any(|member| member.rank == rank)
            && machines[host].is_on(env.now)
            && env.carries(Plane::Ring, host, member.machine)
    })
}

/// Lets each gateway hear from an engine on its own machine that listens where its route says.
fn serve(env: &Env, machine: &mut Machine) {
    for index in 0..machine.processes.len() {
        let gateway = &machine.processes[index];
        if gateway.slot.part != Part::Gateway || !gateway.is_running(env.now) {
            continue;
        }
        let port = gateway.route.engine.as_ref().and_then(|it| it.rsplit(':').next()?.parse().ok());
        let engine = machine.processes.iter().find(|rank| {
            let listens = port.is_some_and(|port| rank.ports.contains(&port));
            listens && rank.is_running(env.now) && matches!(rank.stage, Stage::InRing(_))
        });
        let generated = engine.map(|engine| engine.finished);

        // Each collective of the engine makes a token.
        let Process { gateway, route, program, finished, .. } = &mut machine.processes[index];
        gateway.has_requests = !program.is_idle;
        gateway.url.get_or_insert_with(|| "http://127.0.0.1:8000".into());
        let Some(generated) = generated else { continue };
        gateway.answered = route.epoch;
        if std::mem::replace(finished, generated) < generated {
            (gateway.gave_token, gateway.tokens) = (route.epoch, gateway.tokens + 1);
        }
    }
}
