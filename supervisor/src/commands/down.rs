//! `supervisor down`

use ringkeeper_host::Home;
use ringkeeper_proto::operator::{Node, Status};
use tokio::time::sleep;

use crate::client::{Client, POLL, named};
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
    let Status { jobs, nodes, controller } = client.status(false).await?;
    let mut jobs = named(jobs, args.job.as_deref())?;
    jobs.retain(|job| !job.has_ended());
    if jobs.is_empty() {
        print::line("Nothing to stop.");
        return Ok(());
    }
    for job in &jobs {
        client.stop(job.run, "it was taken down").await?;
    }
    // The controller bounds this wait, by the job's `timeouts.stop`.
    for job in &jobs {
        while client.status(true).await?.jobs.iter().any(|it| it.run == job.run && !it.has_ended())
        {
            client.stop(job.run, "it was taken down").await?;
            sleep(POLL).await;
        }
        print::line(format_args!("Stopped {}.", print::plain(&job.name)));
    }
    let is_unheard = |node: &&Node| {
        controller.is_some() && matches!(node.state.as_str(), "lost" | "unreachable")
    };
    for node in nodes.iter().filter(is_unheard) {
        print::to_stderr(format_args!(
            "warning: node {} is not heard; any ranks there end once it is",
            print::plain(&node.name)
        ));
    }
    client.await_retirement().await;
    Ok(())
}
