//! What can be done to a world. Each fault lasts for a stated time, and then mends by itself.

use std::time::Duration;

use ringkeeper_core::signal::Ending;

use crate::World;
use crate::model::{Machine, Process, reset_peers};

/// Machines go by their index, and processes by their pid.
#[derive(Clone, Debug)]
pub enum Fault {
    End(u32, Ending),
    Freeze(u32),
    /// The rank lives, but enters no collective.
    Hang(u32),
    PowerCut(usize),
    CrashDaemon(usize),
    PauseDaemon(usize),
    /// Not even SIGKILL ends a process there.
    Wedge(usize),
    CrashController(usize),
    PauseController(usize),
    /// Sets the wall clock an hour on.
    JumpClock(usize),
    /// Nothing from the first machine reaches the second.
    CutOneWay(Plane, usize, usize),
    Cut(Plane, usize, usize),
    Isolate(Plane, usize),
    StoreOutage,
    /// Kills the commands that own foreground jobs.
    CloseTerminal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plane {
    Ring,
    Control,
}

impl World {
    pub fn inflict(&mut self, fault: Fault, lasting: Duration) {
        self.env.note(format_args!("FAULT {fault:?} for {lasting:?}"));
        let (now, until) = (self.env.now, self.env.now + lasting);
        let extend = |end: &mut Duration| *end = until.max(*end);
        match fault {
            Fault::End(pid, how) => {
                reset_peers(&mut self.env, &mut self.machines, pid);
                self.strike(pid, |process| process.doom(now, how, false));
            }
            Fault::Freeze(pid) => self.strike(pid, |process| extend(&mut process.frozen_until)),
            Fault::Hang(pid) => self.strike(pid, |process| extend(&mut process.hung_until)),
            Fault::PowerCut(machine) => {
                extend(&mut self.machines[machine].ails.off);
                self.machines[machine].lose_power();
                self.end_controller(machine);
            }
            Fault::CrashDaemon(machine) => {
                extend(&mut self.machines[machine].ails.no_daemon);
                self.machines[machine].daemon = None;
            }
            Fault::PauseDaemon(machine) => extend(&mut self.machines[machine].ails.paused_daemon),
            Fault::Wedge(machine) => extend(&mut self.machines[machine].ails.wedged),
            Fault::CrashController(machine) => {
                extend(&mut self.machines[machine].ails.no_controller);
                self.end_controller(machine);
            }
            Fault::PauseController(machine) => {
                extend(&mut self.machines[machine].ails.paused_controller)
            }
            Fault::JumpClock(machine) => {
                self.machines[machine].clock_error += Duration::from_secs(3600)
            }
            Fault::CutOneWay(plane, from, to) => self.env.network.cut(plane, from, to, until),
            Fault::Cut(plane, a, b) => self.env.network.sever(plane, a, b, until),
            Fault::Isolate(plane, machine) => {
                for other in 0..self.machines.len() {
                    self.env.network.sever(plane, machine, other, until);
                }
            }
            Fault::StoreOutage => extend(&mut self.store.down_until),
            Fault::CloseTerminal => self.machines[0].terminal += 1,
        }
    }

    fn end_controller(&mut self, machine: usize) {
        self.machines[machine].known_term = 0;
        self.leaders.retain(|leader| leader.machine != machine);
    }

    fn strike(&mut self, pid: u32, blow: impl FnOnce(&mut Process)) {
        let place = |machine: &Machine| {
            Some((machine.id, machine.processes.iter().position(|process| process.pid == pid)?))
        };
        if let Some((machine, index)) = self.machines.iter().find_map(place) {
            blow(&mut self.machines[machine].processes[index]);
            self.machines[machine].attend(&mut self.env);
        }
    }
}
