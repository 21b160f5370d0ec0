//! `supervisor down`

use ringkeeper_host::Home;
use tokio::time::sleep;

use crate::client::{Client, POLL, has_ended, named};
use crate::failure::Failure;
use crate::print;

#[derive(clap::Args)]
#[command(after_help = "Example: supervisor down chat")]
pub struct Args {
    /// The job's name [default: every job]
    job: Option<String>,
}

pub async fn run(home: &Home, args: Args) -> Result<(), Failure> {
    let client = Client::new(home);
    let mut jobs = named(client.status(false).await?.jobs, args.job.as_deref())?;
    jobs.retain(|job| !has_ended(job));
    if jobs.is_empty() {
        print::line("Nothing to stop.");
        return Ok(());
    }
    for job in &jobs {
        client.stop(job.run, "it was taken down").await?;
    }
    // The controller bounds this wait, by the job's `timeouts.stop`.
    for job in &jobs {
        while client.status(true).await?.jobs.iter().any(|it| it.run == job.run && !has_ended(it)) {
            client.stop(job.run, "it was taken down").await?;
            sleep(POLL).await;
        }
        print::line(format_args!("Stopped {}.", print::plain(&job.name)));
    }
    client.await_retirement().await;
    Ok(())
}
