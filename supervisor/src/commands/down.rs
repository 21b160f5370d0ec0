//! `supervisor down`

use ringkeeper_client::{Failure, POLL, is_live, named};
use ringkeeper_host::Home;
use ringkeeper_machine::damaged_state;
use ringkeeper_machine::run_homes::merged;
use ringkeeper_proto::operator::{Job, Node, Status};
use ringkeeper_terminal::print;
use tokio::time::sleep;

const REASON: &str = "it was taken down";
const UNSTORED: &str = "The ranks are being ended all the same, but a new controller would start them again. \
                        Repair the store, and then run `supervisor down` once more.";

#[derive(clap::Args)]
#[command(after_help = "Example: supervisor down chat")]
pub struct Args {
    /// The job's name [default: every job]
    job: Option<String>,
}

pub async fn run(home: &Home, args: Args) -> Result<(), Failure> {
    let failure = match stop_jobs(home, args.job.as_deref()).await {
        Err(failure) if !failure.is_bad_input() => failure,
        outcome => return outcome,
    };
    let Some(damage) = damaged_state::find(home).await else { return Err(failure) };
    let outcome = match args.job {
        Some(_) => "No rank was ended, since only the state says which job has that name. \
                    Run `supervisor down` with no name to end them all."
            .into(),
        None => format!(
            "All ranks and gateways on this machine have been ended ({} found). \
             Any on other machines end once the file is moved away and a controller runs.",
            damaged_state::end_ranks(home).await?
        ),
    };
    Err(damage.with_advice(&outcome))
}

async fn stop_jobs(home: &Home, name: Option<&str>) -> Result<(), Failure> {
    let Status { jobs, nodes, controller } = merged::status(home, false).await?;
    let mut jobs = named(jobs, name)?;
    jobs.retain(|job| !job.has_ended());
    if jobs.is_empty() {
        print::line("Nothing to stop.");
        return Ok(());
    }
    let clients =
        jobs.iter().map(|job| ringkeeper_machine::client(&merged::home_of(home, job.run)));
    let jobs: Vec<_> = jobs.iter().zip(clients).collect();
    // A store that takes no commits fails each order, but the controller still ends the ranks.
    let mut unstored = None;
    for (job, client) in &jobs {
        match client.stop(job.run, REASON).await {
            Err(failure) if client.store_error().await.is_some() => unstored = Some(failure),
            outcome => outcome?,
        }
    }
    if let Some(failure) = unstored {
        return Err(failure.with_advice(UNSTORED));
    }
    // The controller bounds this wait, by the job's `timeouts.stop`.
    for (job, client) in &jobs {
        let is_running = |it: &Job| it.run == job.run && !it.has_ended();
        let status = async || merged::status_of_one(client.home(), true).await;
        while status().await?.live_or_recorded().jobs.iter().any(is_running) {
            client.stop(job.run, REASON).await?;
            sleep(POLL).await;
        }
        print::line(format_args!("Stopped {}.", print::plain(&job.name)));
    }
    let is_unheard = |node: &&Node| controller.is_some() && !is_live(node);
    for node in nodes.iter().filter(is_unheard) {
        print::to_stderr(format_args!(
            "warning: node {} is not heard; any ranks there end once it is",
            print::plain(&node.name)
        ));
    }
    for (_, client) in &jobs {
        ringkeeper_machine::await_retirement(client.home()).await;
    }
    Ok(())
}
