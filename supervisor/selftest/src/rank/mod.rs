//! A rank that calls NCCL as an unmodified program does, so that only the plugin and RAS see it.

mod cuda;
mod events;
mod hangs;
mod measurements;
mod nccl;
mod parked;
mod peers;
mod ras;

use std::mem::ManuallyDrop;
use std::str::FromStr;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ringkeeper_collective::{Device, DeviceBuffer, Nccl};
use ringkeeper_page::{Counters, Reader};
use ringkeeper_proto::env;

pub use self::measurements::{OVERHEAD_NOTE, Overhead};
use self::nccl::{COUNT, Communicator};
use self::peers::Peers;
use crate::{VICTIM, notes};

/// How often each kind of call is made before a fault. NCCL connects its ranks during the first.
const WARM_UP_CALLS: usize = 5;

/// What the ranks of a job do.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Scenario {
    AllReduce,
    Events,
    StuckHost,
    StuckGpu,
    GraphHang,
    BroadcastHang,
    PipelineHang,
    Parked,
    Ras,
    RasChurn,
    Power,
    Overhead,
    Xid,
}

pub fn run(scenario: Scenario) -> Result<()> {
    let was_parked = parked::wait_if_parked()?;
    let rank: usize = variable(env::RANK)?;
    let play = || {
        // Freeing a buffer waits for the GPU, which after an error may never answer.
        let mut it = ManuallyDrop::new(Rank::start(rank)?);
        match scenario {
            Scenario::AllReduce => all_reduce(&mut it),
            Scenario::Events => events::record(&mut it),
            Scenario::StuckHost => hangs::stuck_host(&mut it),
            Scenario::StuckGpu => hangs::stuck_gpu(&mut it),
            Scenario::GraphHang => hangs::after_graphs(&mut it),
            Scenario::BroadcastHang => hangs::after_broadcasts(&mut it),
            Scenario::PipelineHang => hangs::in_pipeline(&mut it),
            Scenario::Parked => parked::restart(&mut it, was_parked),
            Scenario::Ras => ras::find_frozen_rank(&mut it),
            Scenario::RasChurn => ras::poll_during_churn(&mut it),
            Scenario::Power => measurements::power(&mut it),
            Scenario::Overhead => measurements::overhead(&mut it),
            Scenario::Xid => measurements::xid(&it),
        }
    };
    play().inspect_err(|error| {
        let name = format!("{}{rank}.txt", notes::ERROR);
        let _ = notes::write(&name, format_args!("rank {rank}: {error:#}"));
    })
}

fn all_reduce(rank: &mut Rank) -> Result<()> {
    let world = rank.warm_world()?;
    rank.conclude(world, format!("the sums of {} ranks are right", rank.size))
}

/// This process's place in the job, its GPU and its buffers.
struct Rank {
    number: usize,
    size: usize,
    device: Device,
    peers: Peers,
    /// Holds this rank's [`term`] throughout. Like `output`, it has a block for each rank.
    input: DeviceBuffer<f32>,
    output: DeviceBuffer<f32>,
}

/// What a rank puts into every collective.
fn term(rank: usize) -> f32 {
    rank as f32 + 1.0
}

impl Rank {
    fn start(number: usize) -> Result<Self> {
        let (size, device) = (variable(env::WORLD_SIZE)?, Device::for_this_rank()?);
        Ok(Self {
            number,
            size,
            input: DeviceBuffer::copy_of(&device, &vec![term(number); size * COUNT])?,
            output: DeviceBuffer::zeroed(&device, size * COUNT)?,
            peers: Peers::connect(number, size).context("cannot reach the other ranks")?,
            device,
        })
    }

    fn is_victim(&self) -> bool {
        self.number == VICTIM
    }

    /// Forms this rank's communicator of `members`. All ranks call this together.
    fn join(&mut self, members: &[usize]) -> Result<Communicator> {
        let id = if members[0] == self.number { Nccl::load()?.fresh_id()? } else { [0; _] };
        let id = self.peers.all_gather(id)?[members[0]];
        let place = members.iter().position(|it| *it == self.number).expect("it is a member");
        let buffers = (self.input.address(), self.output.address());
        Communicator::init(id, members, place, &self.device, buffers)
    }

    /// Forms a communicator of all ranks.
    fn world(&mut self) -> Result<Communicator> {
        self.join(&Vec::from_iter(0..self.size))
    }

    /// Forms a communicator of all ranks, and checks some all-reduces on it.
    fn warm_world(&mut self) -> Result<Communicator> {
        let world = self.world()?;
        (0..WARM_UP_CALLS).try_for_each(|_| self.all_reduce(&world))?;
        Ok(world)
    }

    fn all_reduce(&mut self, communicator: &Communicator) -> Result<()> {
        communicator.all_reduce()?;
        self.expect("an all-reduce", &[communicator.sum()])
    }

    /// Waits for the GPU, checks the first blocks of the output, and clears it for the next call.
    fn expect(&mut self, call: &str, blocks: &[f32]) -> Result<()> {
        self.device.synchronize()?;
        for (block, expected) in self.output.to_vec()?.chunks(COUNT).zip(blocks) {
            let found = block.iter().find(|it| *it != expected).unwrap_or(expected);
            ensure!(found == expected, "{call} gave {found}, not {expected}");
        }
        Ok(self.output.write(&vec![0.0; self.output.count()])?)
    }

    /// Makes a call that the victim joins late. Halfway through that delay, rank 0 `observes`.
    fn hold_back<T>(
        &mut self,
        delay: Duration,
        call: impl FnOnce() -> Result<()>,
        observe: impl FnOnce() -> T,
    ) -> Result<Option<T>> {
        self.peers.barrier()?;
        if self.is_victim() {
            thread::sleep(delay);
        }
        call()?;
        Ok((self.number == 0).then(|| {
            thread::sleep(delay / 2);
            observe()
        }))
    }

    /// Destroys a communicator once no rank needs it.
    fn leave(&mut self, communicator: Communicator) -> Result<()> {
        self.peers.barrier()?;
        communicator.destroy()
    }

    /// Ends a scenario that went well, with rank 0's `result`.
    fn conclude(&mut self, world: Communicator, result: String) -> Result<()> {
        if self.number == 0 {
            notes::write(notes::RESULT, result)?;
        }
        self.leave(world)
    }
}

/// What the plugin has published for this rank.
fn counters() -> Result<Vec<Counters>> {
    let page = Reader::open(variable::<String>(env::PAGE)?.as_ref());
    Ok(page.context("cannot read the counter page")?.snapshot().counters)
}

fn sleep_forever() -> ! {
    loop {
        thread::park();
    }
}

fn variable<T: FromStr>(name: &str) -> Result<T> {
    let value = std::env::var(name).ok().and_then(|value| value.parse().ok());
    value.with_context(|| format!("{name} is not set: this is for `supervisor selftest` to start"))
}
