//! `supervisor status`

use std::io::{self, IsTerminal};
use std::time::Duration;

use ringkeeper_client::{Failure, HasState};
use ringkeeper_core::RankState;
use ringkeeper_host::Home;
use ringkeeper_machine::run_homes::merged;
use ringkeeper_proto::operator::{Job, Node, Rank, Status};
use ringkeeper_terminal::print::{self, or_dash, plain};
use ringkeeper_terminal::style::{self, Style};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
#[command(after_help = "Example: supervisor status --json | jq '.jobs[0].ranks[1].pid'")]
pub struct Args {
    /// Print one JSON document; with --watch, one a line
    #[arg(long)]
    json: bool,
    /// Keep it up to date until interrupted. Into a pipe, print it again at each change of state
    #[arg(long, short)]
    watch: bool,
}

pub async fn run(home: &Home, args: Args) -> Result<(), Failure> {
    let status = merged::status(home, false).await?;
    match args {
        Args { watch: true, json } => watch(home, status, json).await,
        Args { json: true, .. } => print::json(&status),
        Args { .. } => show(&status),
    }
    Ok(())
}

async fn watch(home: &Home, first: Status, json: bool) {
    let redraws = !json && io::stdout().is_terminal();
    let (mut seen, mut shown) = (Ok(first), None);
    while !print::is_reader_gone() {
        let gist =
            seen.as_ref().ok().map(|it: &Status| if redraws { it.clone() } else { steady(it) });
        if shown.replace(gist.clone()) != Some(gist) {
            if redraws {
                print::line("\x1b[H\x1b[Jsupervisor status --watch (Ctrl-C ends it)\n");
            }
            match seen {
                Ok(status) if json => print::line(serde_json::json!(status)),
                Ok(status) => {
                    show(&status);
                    print::line("");
                }
                Err(failure) => _ = Failure::report(failure),
            }
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        seen = merged::status(home, false).await;
    }
}

/// The status without the figures that change all the time.
fn steady(status: &Status) -> Status {
    let mut status = status.clone();
    for job in &mut status.jobs {
        (job.checkpoint, job.traffic, job.held_for_ms) = (None, None, job.held_for_ms.map(|_| 0));
        for rank in &mut job.ranks {
            (rank.step, rank.lag, rank.late_ms, rank.waited_ms) = (None, None, 0, 0);
        }
    }
    status
}

fn show(status: &Status) {
    status.jobs.iter().for_each(show_job);
    show_daemons(status);
}

fn activity(rank: &Rank) -> String {
    let (state, awaited) = (
        Style::of_rank_state(rank.state()).on(&rank.state),
        rank.waits_for.iter().map(u32::to_string),
    );
    match (rank.state(), rank.waits_for.len()) {
        (Some(RankState::Late), _) => format!("{state} by {}", print::millis(rank.late_ms)),
        (_, 0) => state,
        (_, 1) => format!("{state} for rank {}", rank.waits_for[0]),
        _ => format!("{state} for ranks {}", awaited.collect::<Vec<_>>().join(", ")),
    }
}

fn show_job(job: &Job) {
    let reason =
        job.reason.as_ref().map(|reason| format!(": {}", plain(reason))).unwrap_or_default();
    print::line(format_args!(
        "{} (run {}, epoch {}) {}{reason}",
        style::BOLD.on(plain(&job.name)),
        job.run,
        job.epoch,
        Style::of_job_state(job.state()).on(&job.state)
    ));
    if let Some(url) = &job.url {
        print::line(format_args!("  serves {url}/v1 (gateway pid {})", or_dash(job.gateway_pid)));
    }
    if let Some(it) = &job.traffic {
        print::line(format_args!("  requests: {} active, {} queued", it.active, it.queued));
    }
    if let Some(left) = job.held_for_ms {
        print::line(format_args!("  held: no verdicts for another {}", print::millis(left)));
    }
    if let Some(checkpoint) = &job.checkpoint {
        let age = print::millis(checkpoint.age_ms);
        print::line(format_args!("  newest checkpoint: step {}, {age} old", checkpoint.step));
    }
    if !job.signals.is_empty() {
        print::line(format_args!("  signals: {}", plain(&job.signals.join(", "))));
    }
    for warning in &job.warnings {
        print::line(format_args!("  {}: {}", style::YELLOW.on("warning"), plain(warning)));
    }
    if !job.ranks.is_empty() {
        let ranks = job.ranks.iter().map(|it| {
            [
                it.rank.to_string(),
                plain(&it.role),
                plain(&it.node),
                or_dash(it.pid),
                or_dash(it.step),
                activity(it),
            ]
        });
        print::table(["RANK", "ROLE", "NODE", "PID", "STEP", "STATE"], ranks);
    }
    print::line("");
}

fn show_daemons(status: &Status) {
    let Some(controller) = &status.controller else {
        return print::line(if status.jobs.iter().all(Job::has_ended) {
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
    if let Some(url) = &controller.dashboard {
        print::line(format_args!("  dashboard: {url}"));
    }
    if let Some(error) = &controller.monitoring_error {
        print::line(format_args!("  {}: {}", style::YELLOW.on("warning"), plain(error)));
    }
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
            Style::of_node_state(node.state()).on(&node.state) + &plain(&why),
        ]
    };
    print::table(
        ["NODE", "HOST", "RING ADDRESS", "PID", "GPUS", "STATE"],
        status.nodes.iter().map(row),
    );
}
