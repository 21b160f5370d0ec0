//! A tensor-parallel Llama server that survives the loss of any rank.
//!
//! ```text
//! gateway -> service -> epoch fence -> scheduler -> plan -> every rank: model, kernels, checkpoint
//!            \__________________ rank 0 _________________/
//! ```

mod engine;
mod files;
mod hub;
mod kernels;
mod model;
mod serve;
mod service;
#[cfg(test)]
mod testing;
mod text;

use std::process::ExitCode;

use clap::Parser;
use ringkeeper_worker::Device;

/// A tensor-parallel Llama server that survives the loss of any rank.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Download a model into the Hugging Face cache, unless it is there.
    Fetch {
        /// A model id on the hub, or a folder.
        model: String,
    },
    /// Run one rank of the server. `supervisor up` starts them all.
    Serve(serve::Options),
    /// Check the GPU kernel against the CPU, as a rank does when it starts.
    CheckGpu,
}

fn main() -> ExitCode {
    let command = Command::parse();
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).without_time().init();
    let outcome = match command {
        Command::Fetch { model } => hub::fetch(&model).map(drop),
        Command::Serve(options) => serve::serve(options),
        Command::CheckGpu => check_gpu(),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn check_gpu() -> anyhow::Result<()> {
    kernels::Gpu::open(&Device::for_this_rank()?).map(drop)
}
