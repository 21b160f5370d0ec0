//! `supervisor status`

use ringkeeper_host::Home;
use ringkeeper_proto::operator::{Job, Status};

use crate::client::{Client, has_ended};
use crate::failure::Failure;
use crate::print::{self, or_dash, plain};

#[derive(clap::Args)]
#[command(after_help = "Example: supervisor status --json | jq '.jobs[0].ranks[1].pid'")]
pub struct Args {
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

pub async fn run(home: &Home, args: Args) -> Result<(), Failure> {
    let status = Client::new(home).status(false).await?;
    if args.json {
        print::json(&status);
    } else {
        status.jobs.iter().for_each(show_job);
        show_daemons(&status);
    }
    Ok(())
}

fn show_job(job: &Job) {
    let reason =
        job.reason.as_ref().map(|reason| format!(": {}", plain(reason))).unwrap_or_default();
    print::line(format_args!(
        "{} (run {}, epoch {}) {}{reason}",
        plain(&job.name),
        job.run,
        job.epoch,
        job.state
    ));
    if let Some(url) = &job.url {
        print::line(format_args!("  serves {url}/v1 (gateway pid {})", or_dash(job.gateway_pid)));
    }
    if let Some(checkpoint) = &job.checkpoint {
        let age = print::millis(checkpoint.age_ms);
        print::line(format_args!("  newest checkpoint: step {}, {age} old", checkpoint.step));
    }
    if !job.ranks.is_empty() {
        let ranks = job
            .ranks
            .iter()
            .map(|it| [it.rank.to_string(), plain(&it.node), or_dash(it.pid), or_dash(it.step)]);
        print::table(["RANK", "NODE", "PID", "STEP"], ranks);
    }
    print::line("");
}

fn show_daemons(status: &Status) {
    let Some(controller) = &status.controller else {
        return print::line(if status.jobs.iter().all(has_ended) {
            "Nothing is running. Start a job with `supervisor up`."
        } else {
            "No controller answers, so this is the last record. `supervisor up` resumes from it."
        });
    };
    print::line(format_args!("controller (pid {})", controller.pid));
    if let Some(error) = &controller.store_error {
        print::line(format_args!("  can start nothing: {error}"));
    }
    let nodes = status
        .nodes
        .iter()
        .map(|it| [plain(&it.name), it.state.clone(), plain(&it.host), it.pid.to_string()]);
    print::table(["NODE", "STATE", "HOST", "PID"], nodes);
}
