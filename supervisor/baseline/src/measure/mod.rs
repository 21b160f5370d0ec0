//! The measuring program. Every rank of a ring runs it, and rank 0 prints what they found.
//!
//! How long to go on is decided from times that all ranks have exchanged, so they stay in step
//! however slow the fabric is.

mod exercise;
mod report;
mod tournament;

use std::net::IpAddr;

pub use exercise::Exercise;
pub use report::{Note, Report};
use ringkeeper_collective::{Communicator, Device, DeviceError, Nccl};
use ringkeeper_tuning::{Choice, Collective, Policy, Rule, Shape};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Machine, Timing};

const SMALLEST: u64 = 1 << 10;
/// Large enough to fill the links, unless the plan names a size.
const LARGEST_OVER_TCP: u64 = 16 << 20;
const LARGEST_OVER_NCCL: u64 = 1 << 30;
/// A job is held back only if it misses its floor this many times.
const ATTEMPTS: usize = 3;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub task: Task,
    pub largest: Option<u64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Task {
    /// Every collective at every size, and then the pairs.
    Survey,
    /// What this can run, at every size. The environment makes NCCL use it.
    Forced(Choice),
    /// The largest all-reduce, and the pairs if that is below the floor.
    Check { floor: f64 },
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Ring(#[from] ringkeeper_collective::Error),
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error("cannot set up a pair's ring: {0}")]
    Pairing(#[from] std::io::Error),
    #[error("the ranks do not understand each other ({0}); give all nodes the same release")]
    Garbled(#[from] serde_json::Error),
    #[error(
        "{collective} of {bytes} bytes gave a wrong result: element {index} is {found}, not \
         {expected}; this fabric corrupts data, so run `supervisor doctor` and read `dmesg`"
    )]
    Wrong { collective: Collective, bytes: u64, index: usize, found: f32, expected: f32 },
}

/// One rank's part in a measurement.
pub struct Surveyor<'a> {
    pub ring: &'a mut Communicator,
    pub device: Option<&'a Device>,
    pub shape: Shape,
    /// Where this rank listens for peers.
    pub address: IpAddr,
}

impl Surveyor<'_> {
    /// All ranks are told the same.
    pub fn run(&mut self, plan: Plan, mut tell: impl FnMut(Note)) -> Result<(), Error> {
        let nccl = self.nccl()?;
        let transport = self.ring.transport().into();
        let ranks_per_node = self.shape.ranks_per_node;
        tell(Note::Ring { transport, nccl: nccl.map(Nccl::version), ranks_per_node });
        let machines = exchange(self.ring, &Machine::here(self.address, self.device.is_some()))?;
        machines
            .into_iter()
            .step_by(ranks_per_node as usize)
            .map(Note::Machine)
            .for_each(&mut tell);
        if self.shape.ranks() == 1 {
            return Ok(());
        }

        let usual = if nccl.is_some() { LARGEST_OVER_NCCL } else { LARGEST_OVER_TCP };
        let largest = plan.largest.unwrap_or(usual);
        let (timings, needs_pairs) = match plan.task {
            Task::Survey => (self.survey(largest, None)?, true),
            Task::Forced(choice) => (self.survey(largest, Some(choice))?, false),
            Task::Check { floor } => {
                let timing = self.check(largest, floor)?;
                let is_below = timing.bus_bandwidth < floor;
                (vec![timing], is_below)
            }
        };
        timings.into_iter().map(Note::Timing).for_each(&mut tell);
        if needs_pairs { self.play_pairs(largest, tell) } else { Ok(()) }
    }

    fn nccl(&self) -> Result<Option<&'static Nccl>, DeviceError> {
        (self.ring.transport() == "nccl").then(Nccl::load).transpose()
    }

    fn survey(&mut self, largest: u64, forced: Option<Choice>) -> Result<Vec<Timing>, Error> {
        let (shape, mut timings) = (self.shape, Vec::new());
        let is_tcp = self.nccl()?.is_none();
        for &collective in Collective::ALL {
            if forced.is_some_and(|choice| !choice.serves(collective, shape)) {
                continue;
            }
            // Over TCP the algorithms can take turns, so that a busy spell hits them alike.
            let rivals = Choice::all_for(collective, shape).filter(|it| is_tcp && it.is_for_tcp());
            let choices: Vec<_> = [forced].into_iter().chain(rivals.map(Some)).collect();
            let policy = |choice: &Option<Choice>| {
                let rule = choice.map(|it| Rule { shape, collective, steps: vec![(0, it)] });
                Policy { rules: rule.into_iter().collect(), ..Policy::default() }
            };
            let policies: Vec<_> = choices.iter().map(policy).collect();
            for bytes in doublings(SMALLEST, largest) {
                let mut exercise = Exercise::new(self.ring, self.device, collective, bytes)?;
                for (samples, &forced) in exercise.race(&policies)?.iter().zip(&choices) {
                    timings.push(Timing { forced, ..exercise.timing(samples) });
                }
                if exercise.is_too_slow_to_grow() {
                    break;
                }
            }
        }
        Ok(timings)
    }

    fn check(&mut self, largest: u64, floor: f64) -> Result<Timing, Error> {
        let mut exercise = Exercise::largest(self.ring, self.device, largest)?;
        let mut attempts = 1;
        loop {
            let samples = exercise.samples()?;
            let timing = exercise.timing(&samples);
            let is_final = attempts == ATTEMPTS || exercise.is_too_slow_to_grow();
            if timing.bus_bandwidth >= floor || is_final {
                return Ok(timing);
            }
            attempts += 1;
        }
    }
}

/// They end with `largest` itself.
fn doublings(smallest: u64, largest: u64) -> impl Iterator<Item = u64> {
    let next = move |bytes: &u64| (*bytes < largest).then(|| (bytes * 2).min(largest));
    std::iter::successors(Some(smallest.min(largest)), next)
}

/// Gives every rank what each has to say, in rank order.
fn exchange<T: Serialize + DeserializeOwned>(
    ring: &mut Communicator,
    own: &T,
) -> Result<Vec<T>, Error> {
    const ROOM: usize = 1024;
    let (mut text, mut all) = (serde_json::to_vec(own)?, vec![0_u8; ROOM * ring.size()]);
    text.resize(ROOM, b' ');
    ring.all_gather(&text, &mut all)?;
    Ok(all.chunks(ROOM).map(serde_json::from_slice).collect::<Result<_, _>>()?)
}
