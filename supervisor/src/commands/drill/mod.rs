//! `supervisor drill`

mod table;

use std::fs;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use humantime::parse_duration;
use ringkeeper_client::job::{LoadedJob, Vars};
use ringkeeper_client::{Failure, HasState};
use ringkeeper_core::NodeState;
use ringkeeper_drill::stress_job::{self, Layout};
use ringkeeper_drill::{Config, Drill, Error, Extent, Fault, Schedule, Submitted, Submitter};
use ringkeeper_host::Home;
use ringkeeper_machine::{Settings, Setup, await_retirement, client};
use ringkeeper_preflight::bandwidth;
use ringkeeper_proto::is_system_job;
use ringkeeper_proto::operator::Status;
use ringkeeper_terminal::Interrupts;
use ringkeeper_terminal::print::{self, plain};

use self::table::Table;

const MAX_FAULTS: i64 = 100_000;
const STORM_FAULTS: u32 = 100;
const MAX_TIME: Duration = Duration::from_secs(7 * 24 * 60 * 60);

#[derive(clap::Args)]
#[command(after_help = after_help())]
pub struct Args {
    /// The job to drill [default: the stress worker]
    #[arg(value_name = "JOB.toml")]
    file: Option<PathBuf>,
    /// The faults to inject, each once and in this order [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    faults: Vec<Fault>,
    /// Kill, freeze and pause ranks, keepers, daemons and the gateway at random, singly and in pairs
    #[arg(long, conflicts_with = "faults")]
    storm: bool,
    /// Draw faults at random from the list for this long, such as 2h
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    duration: Option<Duration>,
    /// Draw this many
    #[arg(long, value_name = "N", conflicts_with = "duration")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_FAULTS))]
    count: Option<u32>,
    /// Repeat an earlier drill's faults, victims and lengths
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// How long the job is left alone before each fault
    #[arg(long, value_name = "TIME", default_value = "200ms", value_parser = parse_time)]
    gap: Duration,
    /// How long after its timeout a verdict may come
    #[arg(long, value_name = "TIME", default_value = "500ms", value_parser = parse_time)]
    slack: Duration,
    /// How long a recovery may take before it is a hang [default: 5 times the start, at least 1m]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    patience: Option<Duration>,
    /// Write report.html, report.json and junit.xml into this folder
    #[arg(long, value_name = "DIR")]
    report: Option<PathBuf>,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    /// Disturb a job that is already running, without asking
    #[arg(long, short)]
    yes: bool,
    /// Inject one fault for the drill of a machine that runs release 0.1.0
    #[arg(long, hide = true, exclusive = true)]
    saboteur: Option<String>,
    #[command(flatten, next_help_heading = "As for `up`")]
    vars: Vars,
    #[command(flatten)]
    setup: Setup,
}

fn after_help() -> String {
    let names = Fault::ALL.map(|fault| fault.to_string());
    let lines: Vec<_> = names.chunks(6).map(|names| names.join(", ")).collect();
    format!(
        "Faults:\n  {}\n\nExample: supervisor drill job.toml --faults kill,freeze,pause --report drill",
        lines.join(",\n  ")
    )
}

fn parse_time(text: &str) -> Result<Duration, &'static str> {
    let time = parse_duration(text).ok().filter(|time| *time <= MAX_TIME);
    time.ok_or("write a time of up to 7 days with its unit, such as 500ms, 90s or 2h")
}

pub async fn run(home: &Home, mut args: Args) -> Result<(), Failure> {
    if let Some(order) = &args.saboteur {
        return Ok(ringkeeper_drill::sabotage::run(home, order).await?);
    }
    let (job, was_running) = prepare(home, &mut args).await?;
    let faults = if args.faults.is_empty() { Fault::ALL.into() } else { args.faults };
    let extent = args.duration.map(Extent::Duration).or(args.count.map(Extent::Count));
    let schedule = match args.storm {
        true => Schedule::storm(extent.unwrap_or(Extent::Count(STORM_FAULTS)), args.seed),
        false => Schedule::new(faults, extent.unwrap_or(Extent::Once), args.seed),
    };
    let mut table = Table::new(&job.spec().name, schedule.seed, !args.json);
    let Args { gap, slack, patience, setup, .. } = args;
    let (spec, client) = (job.spec().clone(), client(home));
    let config = Config { spec, client, was_running, gap, slack, patience };
    let mut drill = Drill::with_submitter(home, config, AsUp { job, setup, was_running }, schedule);

    let mut interrupts = Interrupts::catch()?;
    let outcome = tokio::select! {
        outcome = drill.run(|event| table.show(event)) => outcome,
        () = interrupts.next() => Ok(()),
    };
    table.say("finishing");
    let report = tokio::select! {
        report = drill.finish() => report,
        () = interrupts.next() => return Err(Failure::failed("interrupted, so there is no report")),
    };
    await_retirement(home).await;
    if outcome.is_ok() || !report.faults.is_empty() {
        table.close(&report, args.report.as_deref());
        if args.json {
            print::json(&report);
        }
        if let Some(folder) = &args.report {
            report.write(folder).map_err(|error| Failure::failed(unwritable(folder, error)))?;
        }
    }
    match outcome {
        Err(Error::Refused(reason)) => Err(Failure::bad_input(reason)),
        Err(error @ Error::Forbidden(_)) => Err(Failure::bad_input(error)),
        Err(error) => Err(Failure::failed(error)),
        Ok(()) if report.passed => Ok(()),
        Ok(()) => Err(Failure::failed("the drill failed").already_shown()),
    }
}

/// Submits the job as `up` would.
struct AsUp {
    job: LoadedJob,
    setup: Setup,
    was_running: bool,
}

impl Submitter for AsUp {
    async fn submit(&self, home: &Home) -> Result<Submitted, Failure> {
        // After an earlier run, a lone machine's daemons may be on their way out.
        await_retirement(home).await;
        let settings = self.setup.apply(home).await?;
        if !self.was_running {
            self.job.check_port()?;
            bandwidth::gate(home, &self.job, &settings).await?;
        }
        let receipt = client(home).submit(&self.job, &settings.machine(), false).await?;
        Ok(Submitted { receipt, etcd: settings.etcd.map(|it| it.urls).unwrap_or_default() })
    }
}

/// Loads the job, says whether it runs already, and refuses all that can be refused at once.
async fn prepare(home: &Home, args: &mut Args) -> Result<(LoadedJob, bool), Failure> {
    let settings = Settings::load(home)?;
    let status = client(home).status(false).await?.live_or_recorded();
    let here = home.drill_ban().exists().then(|| settings.machine());
    let remote = status.controller.as_ref().and(status.nodes.iter().find(|it| it.forbids_drills));
    if let Some(node) = here.or(remote.map(|node| node.name.clone())) {
        return Err(Failure::bad_input(Error::Forbidden(node)));
    }

    let live = status.jobs.iter().find(|job| !job.has_ended() && !is_system_job(&job.name));
    if let Some(job) =
        live.filter(|job| args.yes && args.file.is_none() && job.name != stress_job::NAME)
    {
        return Err(Failure::bad_input(format_args!(
            "with no job file, a drill strikes the stress worker and not {}\n\
             Give that job's file and its --var flags, or leave out --yes.",
            plain(&job.name)
        )));
    }

    let job = match &args.file {
        Some(file) => LoadedJob::load(home, file, &args.vars)?,
        None => stress_job::create(
            home,
            stress_layout(&mut args.setup, &settings, &status)?,
            &args.vars,
        )?,
    };
    let was_running = is_live(&status, &job.spec().name);
    if was_running && !args.yes {
        ask_permission(&job.spec().name)?;
    }
    job.check_program()?;
    if let Some(folder) = &args.report {
        fs::create_dir_all(folder)
            .and_then(|()| Ok(rustix::fs::access(folder, rustix::fs::Access::WRITE_OK)?))
            .map_err(|error| Failure::bad_input(unwritable(folder, error)))?;
    }
    Ok((job, was_running))
}

/// Where the stress job goes. On a lone machine, this adds the nodes that it needs to `setup`.
fn stress_layout(
    setup: &mut Setup,
    settings: &Settings,
    status: &Status,
) -> Result<Layout, Failure> {
    let name = stress_job::NAME;
    if is_live(status, name) {
        return Err(Failure::bad_input(format_args!(
            "a job named {name} is already running\nWait for it, or stop it with `supervisor down {name}`."
        )));
    }
    let ready = status.nodes.iter().filter(|node| node.is(NodeState::Ready));
    let remote = ready.filter(|node| !settings.nodes().contains(&node.name)).count();
    Ok(match (remote, setup.host_count()) {
        (0, 0) => {
            Layout::LocalNodes((*setup.local_nodes.get_or_insert(stress_job::LOCAL_NODES)).into())
        }
        // This machine may be one of the hosts.
        (remote, hosts) => Layout::Machines(hosts.max(remote + 1)),
    })
}

fn is_live(status: &Status, name: &str) -> bool {
    status.jobs.iter().any(|job| job.name == name && !job.has_ended())
}

fn ask_permission(name: &str) -> Result<(), Failure> {
    let mut answer = String::new();
    if io::stdin().is_terminal() {
        let question = "is already running. Kill and freeze its ranks? [y/N]";
        write!(io::stderr(), "{} {question} ", plain(name))?;
        io::stdin().read_line(&mut answer)?;
    }
    if matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
        return Ok(());
    }
    Err(Failure::bad_input(format_args!(
        "{} is already running, and a drill would disturb it\n\
         Nothing was touched. Add --yes if you mean that.",
        plain(name)
    )))
}

fn unwritable(folder: &Path, error: io::Error) -> String {
    format!(
        "cannot write a report to {}: {error}\nGive --report a folder that you may write.",
        folder.display()
    )
}
