//! `supervisor status`

use ringkeeper_host::Home;
use ringkeeper_proto::operator::{Job, Node, Status};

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
    if let Some(left) = job.held_for_ms {
        print::line(format_args!("  held: no verdicts for another {}", print::millis(left)));
    }
    if let Some(checkpoint) = &job.checkpoint {
        let age = print::millis(checkpoint.age_ms);
        print::line(format_args!("  newest checkpoint: step {}, {age} old", checkpoint.step));
    }
    for warning in &job.warnings {
        print::line(format_args!("  warning: {}", plain(warning)));
    }
    if !job.ranks.is_empty() {
        let ranks = job.ranks.iter().map(|it| {
            [
                it.rank.to_string(),
                plain(&it.role),
                plain(&it.node),
                or_dash(it.pid),
                or_dash(it.step),
            ]
        });
        print::table(["RANK", "ROLE", "NODE", "PID", "STEP"], ranks);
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
    print::line(format_args!(
        "controller on {} (pid {})",
        plain(&controller.machine),
        controller.pid
    ));
    if !controller.standbys.is_empty() {
        let machines: Vec<_> = controller.standbys.iter().map(|it| plain(&it.machine)).collect();
        print::line(format_args!("  standing by: {}", machines.join(" ")));
    }
    if let Some(error) = &controller.store_error {
        print::line(format_args!("  can start nothing: {error}"));
    }
    let row = |node: &Node| {
        let why = node.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        let (pid, gpus) = (node.pid.to_string(), node.gpus.len().to_string());
        [
            plain(&node.name),
            plain(&node.host),
            node.address.clone(),
            pid,
            gpus,
            node.state.clone() + &why,
        ]
    };
    print::table(
        ["NODE", "HOST", "RING ADDRESS", "PID", "GPUS", "STATE"],
        status.nodes.iter().map(row),
    );
}
