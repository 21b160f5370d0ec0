//! `supervisor logs`

use ringkeeper_host::Home;
use ringkeeper_host::log::RunReader;

use crate::client::{Client, named};
use crate::failure::Failure;
use crate::print;

#[derive(clap::Args)]
#[command(after_help = "Example: supervisor logs chat --rank 1 | tail")]
pub struct Args {
    /// The job's name [default: every job]
    job: Option<String>,
    /// Only this rank
    #[arg(long)]
    rank: Option<u32>,
    /// Only this run, as `status` and `incidents` number them
    #[arg(long)]
    run: Option<u64>,
}

pub async fn run(home: &Home, args: Args) -> Result<(), Failure> {
    let runs = named(Client::new(home).status(true).await?.jobs, args.job.as_deref())?;
    let only = args.rank.map(|rank| format!("rank {rank}"));
    let mut is_empty = true;
    for job in runs.iter().filter(|job| args.run.is_none_or(|run| run == job.run)) {
        let lines = RunReader::new(home.run_logs(job.run)).filter(|(source, line)| {
            !line.is_transient && only.as_ref().is_none_or(|only| only == source)
        });
        for (index, (source, line)) in lines.enumerate() {
            if index == 0 {
                print::line(format_args!("== {} (run {})", print::plain(&job.name), job.run));
            }
            print::line(format_args!("{} [{source}] {}", line.time, line.text));
            is_empty = false;
        }
    }
    if is_empty {
        print::to_stderr("No output has been logged for that.");
    }
    Ok(())
}
