//! Checkpoints beside `torch.distributed.checkpoint` and the machine's own limits.
//!
//! Contenders take turns within each round, and each figure is the median of the rounds.

mod files;
mod saves;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;

const GIB: usize = 1 << 30;
const TENSORS: usize = 200;

#[derive(Parser)]
struct Options {
    /// How often each figure is measured
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// The file sizes to import and export, in GiB. The largest needs twice its size on disk
    #[arg(long, value_delimiter = ',', default_value = "1,10", num_args = 0..)]
    gib: Vec<usize>,
    /// A folder on the disk to measure
    #[arg(long, default_value = env!("CARGO_TARGET_TMPDIR"))]
    folder: PathBuf,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    saves::compare(tempfile::tempdir_in(&options.folder)?.path(), options.rounds)?;
    files::scale(tempfile::tempdir_in(&options.folder)?.path(), &options.gib)
}

fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let started = Instant::now();
    work()?;
    Ok(started.elapsed().as_secs_f64())
}

/// Changes every byte so that no part of the result has been seen before.
fn scramble(bytes: &mut [u8], state: &mut u64) {
    for word in bytes.as_chunks_mut().0 {
        *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        *word = (*state ^ (*state >> 31)).wrapping_mul(0xbf58_476d_1ce4_e5b9).to_le_bytes();
    }
}

fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "MISSED" }
}
