//! A warm restart: a process that has loaded the driver and NCCL is woken, and only then starts CUDA.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;
use std::{io, mem, process, thread};

use anyhow::{Context, Result, ensure};
use libloading::Library;
use ringkeeper_collective::Nccl;
use ringkeeper_proto::env;
use rustix::process::{Signal, getpid, kill_process};

use super::{Rank, sleep_forever, variable};
use crate::notes;

const STEP_PAUSE: Duration = Duration::from_millis(50);

/// In a parked process, waits to be woken and takes on the rank's variables. Returns whether it did.
pub fn wait_if_parked() -> Result<bool> {
    if std::env::var_os(env::PARKED).is_none() {
        return Ok(false);
    }
    // SAFETY: loading the driver runs its initialisers, as linking to it would.
    mem::forget(unsafe { Library::new("libcuda.so.1") }?);
    Nccl::load()?;
    notes::write(&parked_note(variable(env::RANK)?), process::id())?;

    let Some(order) = io::stdin().lines().next() else { process::exit(0) };
    let variables: BTreeMap<String, String> = serde_json::from_str(&order?)?;
    for (name, value) in variables {
        // SAFETY: there is no other thread, since the libraries start theirs only when called.
        unsafe { std::env::set_var(name, value) };
    }
    Ok(true)
}

pub fn restart(rank: &mut Rank, was_parked: bool) -> Result<()> {
    let first_launch = format!("{}{}.txt", notes::LAUNCHES, rank.number);
    let world = rank.warm_world()?;
    if Path::new(&first_launch).exists() {
        ensure!(was_parked, "it was started cold, though a copy was parked");
        return rank.conclude(world, "every parked copy started CUDA and NCCL after waking".into());
    }
    notes::write(&first_launch, process::id())?;
    while !rank.peers.all(Path::new(&parked_note(rank.number)).exists())? {
        rank.all_reduce(&world)?;
        thread::sleep(STEP_PAUSE);
    }
    if rank.is_victim() {
        notes::write(notes::FAULT, "it kills itself")?;
        kill_process(getpid(), Signal::KILL).context("cannot kill itself")?;
    }
    sleep_forever()
}

fn parked_note(rank: usize) -> String {
    format!("parked-{rank}.txt")
}
