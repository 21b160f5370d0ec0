//! `supervisor up`

mod afar;
mod hosts;
mod narrator;
mod setup;
pub mod terminal;

use std::path::PathBuf;
use std::time::Duration;

use ringkeeper_host::Home;
use ringkeeper_host::process::{Identity, text_variables};
use ringkeeper_proto::operator::{FollowRequest, Job, Owner, Receipt, Submission};
use tokio::time::timeout;

use self::afar::Afar;
use self::narrator::Narrator;
pub use self::setup::Setup;
use self::terminal::Terminal;
use crate::baseline;
use crate::client::Client;
use crate::daemons::SECRET_VARIABLES;
use crate::failure::Failure;
use crate::interrupts::Interrupts;
use crate::job_file::{self, Loaded, Vars};
use crate::print::{self, plain};

/// How long `--detach` waits to see the job launched. Loading can take far longer.
const LAUNCH_WITHIN: Duration = Duration::from_secs(3);

const LAST_LINES_WITHIN: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(after_help = "Example: supervisor up examples/llm/job.toml --var port=8001")]
pub struct Args {
    #[arg(value_name = "JOB.toml", default_value = "supervisor.toml")]
    file: PathBuf,
    /// Return once the job is launched, and leave it running
    #[arg(long, short)]
    detach: bool,
    #[command(flatten)]
    vars: Vars,
    #[command(flatten)]
    setup: Setup,
}

pub async fn run(home: &Home, args: Args) -> Result<(), Failure> {
    let client = Client::new(home);
    let job = job_file::load(home, &args.file, &args.vars).map_err(Failure::bad_input)?;
    job.check_program().map_err(Failure::bad_input)?;
    let settings = args.setup.apply(home).await?;
    let jobs = client.status(false).await?.jobs;
    if !jobs.iter().any(|other| other.name == job.spec().name && !other.has_ended()) {
        job.check_port().map_err(Failure::bad_input)?;
        baseline::gate(home, &job, &settings).await?;
    }

    let mut interrupts = Interrupts::catch()?;
    let receipt = submit(&client, &job, settings.machine(), args.detach).await?;
    point_to_dashboard(&client).await;
    if args.detach {
        return detach(&client, receipt, &job).await;
    }

    let terminal = Terminal::open(home.run_logs(receipt.run), receipt.existing);
    let name = plain(&job.spec().name);
    let mut was_interrupted = false;
    let interrupted = async {
        interrupts.next().await;
        was_interrupted = true;
        if receipt.existing {
            terminal.say(format!("{name} goes on; stop it with `supervisor down`"));
            return Ok(());
        }
        terminal.say(format!("stopping {name}; interrupt again to kill it"));
        tokio::select! {
            Err(failure) = client.stop(receipt.run, "it was interrupted") => Err(failure),
            // What we own ends with us.
            () = interrupts.next() => Ok(()),
        }
    };
    let followed = async {
        let mut afar = Afar::new(&client, &settings, receipt, terminal.feed.clone());
        let is_enough = |seen: &Job| {
            afar.follow(seen);
            seen.has_ended()
        };
        let ended = follow(&client, receipt.run, |text| terminal.say(text), is_enough).await;
        afar.finish().await;
        ended
    };
    let outcome = tokio::select! {
        outcome = interrupted => outcome,
        ended = followed => {
            client.await_retirement().await;
            ended.and_then(verdict)
        }
    };
    // Whoever reads our output may have stopped doing so.
    tokio::select! {
        _ = tokio::task::spawn_blocking(|| terminal.close()) => {}
        () = interrupts.next() => {}
        () = tokio::time::sleep(LAST_LINES_WITHIN), if was_interrupted => {}
    }
    outcome
}

pub async fn submit(
    client: &Client<'_>,
    job: &Loaded,
    machine: String,
    detach: bool,
) -> Result<Receipt, Failure> {
    let us = Identity::of(std::process::id()).filter(|_| !detach);
    let mut env = text_variables();
    env.retain(|name, _| !SECRET_VARIABLES.contains(&name.as_str()));
    let submission = Submission {
        path: job.setting.path.clone(),
        text: job.file.text().into(),
        vars: job.setting.vars.clone(),
        env,
        owner: us.map(|Identity { boot_id, pid, start_ticks }| Owner { boot_id, pid, start_ticks }),
        machine,
        checkpoints: job.setting.checkpoints.clone(),
    };
    let receipt = client.call(async |api| api.submit(submission.clone()).await).await?;
    if receipt.existing {
        terminal::announce(&format!("{} was running already", plain(&job.spec().name)));
    }
    Ok(receipt)
}

async fn point_to_dashboard(client: &Client<'_>) {
    let Some(controller) = client.status(false).await.ok().and_then(|it| it.controller) else {
        return;
    };
    if let Some(url) = controller.dashboard {
        terminal::announce(&format!("dashboard on {}: {url}", plain(&controller.machine)));
    }
    if let Some(error) = controller.monitoring_error {
        terminal::announce(&format!("warning: {}", plain(&error)));
    }
}

async fn detach(client: &Client<'_>, receipt: Receipt, job: &Loaded) -> Result<(), Failure> {
    let is_launched = |seen: &Job| {
        let has_ranks = !seen.ranks.is_empty() && seen.ranks.iter().all(|rank| rank.pid.is_some());
        has_ranks && (seen.url.is_some() || job.spec().serve.is_none())
    };
    let say = |text: String| terminal::announce(&text);
    let launched = follow(client, receipt.run, say, |seen| seen.has_ended() || is_launched(seen));
    if let Ok(seen) = timeout(LAUNCH_WITHIN, launched).await {
        let seen = seen?;
        if seen.has_ended() {
            return verdict(seen);
        }
    }
    print::line(
        "Detached. See `supervisor status` and `supervisor logs`; stop with `supervisor down`.",
    );
    Ok(())
}

/// Tells the run's story until `is_enough`, through any number of controllers.
pub async fn follow(
    client: &Client<'_>,
    run: u64,
    say: impl Fn(String),
    mut is_enough: impl FnMut(&Job) -> bool,
) -> Result<Job, Failure> {
    let mut narrator = Narrator::default();
    let mut is_in_touch = true;
    loop {
        let mut updates =
            match client.call(async |api| api.follow(FollowRequest { run }).await).await {
                Ok(updates) => updates,
                // Giving up would end a healthy job, which is ours.
                Err(_) => {
                    if std::mem::take(&mut is_in_touch) {
                        say(
                        "no controller answers; the job goes on, but cannot recover until one does"
                            .into(),
                    );
                    }
                    tokio::time::sleep(Duration::from_secs(1)).await;
                    continue;
                }
            };
        is_in_touch = true;
        let mut is_known = false;
        loop {
            let update = match updates.message().await {
                Ok(Some(update)) => update,
                Ok(None) if !is_known => {
                    return Err(Failure::failed("the controller does not know the job"));
                }
                _ => break,
            };
            is_known = true;
            narrator.tell(&update).into_iter().for_each(&say);
            if let Some(job) = update.job.filter(&mut is_enough) {
                return Ok(job);
            }
        }
    }
}

fn verdict(job: Job) -> Result<(), Failure> {
    if job.state == "failed" {
        Err(Failure::failed("the job failed").already_told())
    } else {
        Ok(())
    }
}
