//! The scenarios in which the victim hangs its job. None of them returns unless something is wrong.

use anyhow::{Result, bail};

use super::cuda::{self, Graph};
use super::{Rank, VICTIM, WARM_UP_CALLS, sleep_forever, term};
use crate::notes;

pub fn stuck_host(rank: &mut Rank) -> Result<()> {
    let world = rank.warm_world()?;
    rank.peers.barrier()?;
    stop_victim(rank)?;
    rank.all_reduce(&world)?;
    went_on()
}

/// The victim's host enqueues the all-reduce like the others, and then spins in the driver.
pub fn stuck_gpu(rank: &mut Rank) -> Result<()> {
    let world = rank.warm_world()?;
    rank.peers.barrier()?;
    if rank.is_victim() {
        notes::write(notes::FAULT, "its stream is blocked")?;
        cuda::block_stream(&rank.device)?;
    }
    rank.all_reduce(&world)?;
    went_on()
}

/// Replays and eager calls alternate on one communicator, as vLLM's decoding and prefill do.
pub fn after_graphs(rank: &mut Rank) -> Result<()> {
    let world = rank.warm_world()?;
    let graph = Graph::capture(&rank.device, || world.all_reduce())?;
    let replay = |rank: &mut Rank| {
        graph.replay()?;
        rank.expect("a replayed all-reduce", &[world.sum()])
    };
    for _ in 0..WARM_UP_CALLS {
        replay(rank)?;
        rank.all_reduce(&world)?;
        replay(rank)?;
    }
    rank.peers.barrier()?;
    stop_victim(rank)?;
    replay(rank)?;
    went_on()
}

/// The victim is the root, so every other rank needs it.
pub fn after_broadcasts(rank: &mut Rank) -> Result<()> {
    let world = rank.warm_world()?;
    let broadcast = |rank: &mut Rank| {
        world.broadcast(VICTIM)?;
        rank.expect("a broadcast", &[term(VICTIM)])
    };
    (0..WARM_UP_CALLS).try_for_each(|_| broadcast(rank))?;
    rank.peers.barrier()?;
    stop_victim(rank)?;
    broadcast(rank)?;
    went_on()
}

/// Two stages of two ranks each. The victim stops before its send, so rank 3 waits in a receive and
/// keeps rank 2 waiting in an all-reduce. Rank 3 must not be blamed for that.
pub fn in_pipeline(rank: &mut Rank) -> Result<()> {
    let (stage, column) = (rank.number / 2, rank.number % 2);
    let tensor_parallel = rank.join(&[2 * stage, 2 * stage + 1])?;
    let pipeline = rank.join(&[column, column + 2])?;
    for step in 0..2 * WARM_UP_CALLS {
        if step == WARM_UP_CALLS {
            rank.peers.barrier()?;
        }
        if stage == 1 {
            pipeline.receive(0, 0)?;
            rank.expect("a receive", &[term(column)])?;
        }
        rank.all_reduce(&tensor_parallel)?;
        if step == WARM_UP_CALLS {
            stop_victim(rank)?;
        }
        if stage == 0 {
            pipeline.send(1)?;
            rank.expect("a send", &[])?;
        }
    }
    went_on()
}

fn stop_victim(rank: &Rank) -> Result<()> {
    if rank.is_victim() {
        notes::write(notes::FAULT, "its host sleeps")?;
        sleep_forever();
    }
    Ok(())
}

fn went_on() -> Result<()> {
    bail!("a call that needs rank {VICTIM} has ended without it")
}
