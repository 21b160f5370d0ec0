//! A rank for end-to-end tests: its state follows from its step, so it can check what it restores.

use std::time::Duration;

use anyhow::{Result, ensure};
use ringkeeper_worker::checkpoint::{Dtype, Snapshot, Tensor};
use ringkeeper_worker::{Checkpoints, Worker};

const STEP: Duration = Duration::from_millis(10);

fn main() -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    Worker::attach()?.run(|ring| {
        let share = Tensor::new("state", Dtype::U8, &[300_000]).split(0, ring.rank(), ring.size());
        let mut state = vec![0; share.byte_len()];
        let (mut checkpoints, restored) =
            Checkpoints::restore(ring, |saved| Ok(saved.read(&share, &mut state)?))?;
        let mut step = 0;
        if let Some(restored) = restored {
            step = restored.checkpoint.step;
            ensure!(state == state_at(step, &share), "step {step} came back changed");
            let source = if restored.from_memory { "memory" } else { "the store" };
            println!("epoch {} restored from {source}", ring.epoch());
        }
        loop {
            step += 1;
            ring.step(step);
            if checkpoints.all_idle(ring)? && step % 10 == 0 {
                let mut snapshot = Snapshot::new();
                let fill = |into: &mut [u8]| into.copy_from_slice(&state_at(step, &share));
                snapshot.tensor_with(share.clone(), fill);
                checkpoints.save(step, snapshot)?;
            }
            ring.abort_handle().sleep(STEP)?;
        }
    })
}

fn state_at(step: u64, share: &Tensor) -> Vec<u8> {
    let positions = (share.offset()[0] as u64..).take(share.byte_len());
    positions.map(|position| ((position + step) % 251) as u8).collect()
}
