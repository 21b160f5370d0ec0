//! The `supervisor` binary: arguments, wiring and printing.

mod commands;
mod daemons;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use ringkeeper_client::Failure;
use ringkeeper_host::Home;
use ringkeeper_preflight::bandwidth;
use ringkeeper_torchrun as run;

use crate::commands::{
    alerts, baseline, check, checkpoint, completions, doctor, down, drain, drill, exec, explain,
    hold, incidents, init, invite, join, leave, logs, selftest, service, status, task_handler,
    tune, up,
};

/// Keeps multi-node GPU jobs running: sees any fault in bounded time, names the culprit, and goes
/// on from the saved state or stops cleanly.
#[derive(Parser)]
#[command(name = "supervisor", version, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const AFTER_HELP: &str = "\
Example: supervisor init llm && supervisor up

State lives in $RINGKEEPER_HOME (default: ~/.local/state/ringkeeper).
Exit codes: 0 success, 1 the job or the check failed, 2 wrong usage or bad input.";

#[derive(Subcommand)]
enum Command {
    /// Run a job and follow it, starting whatever it needs
    Up(up::Args),
    /// Run a script as torchrun would, supervised
    Run(Box<run::Args>),
    /// Show the jobs, their ranks and the nodes
    Status(status::Args),
    /// List every fault: what it was, who caused it and what was done
    Incidents(incidents::Args),
    /// Print what ranks have written
    Logs(logs::Args),
    /// List who is alerted to faults, or send them a test
    Alerts(alerts::Args),
    /// Stop jobs, and wait until their processes are gone
    Down(down::Args),
    /// Move jobs off a node, and place no more there
    Drain(drain::Args),
    /// Suspend a job's verdicts for a while, such as for a debugger
    Hold(hold::Args),
    /// Run a command on the nodes, and print each one's output and exit code
    Exec(exec::Args),
    /// Print the line that makes another machine a node, founding the cluster if need be
    Invite(invite::Args),
    /// Make this machine a node of a cluster
    Join(join::Args),
    /// Take this machine out of its cluster
    Leave(leave::Args),
    /// Start this machine's daemons at boot
    Service(service::Args),
    /// Inject faults into a job, and score how it recovers
    Drill(drill::Args),
    /// Check the machines and the links between them
    Doctor(doctor::Args),
    /// Check Ringkeeper itself on the GPUs of this machine or its cluster
    Selftest(selftest::Args),
    /// Diagnose logs and RAS output
    Explain(explain::Args),
    /// Measure the fabric's bandwidth, or import a run of nccl-tests
    Baseline(Box<baseline::Args>),
    /// Choose the algorithm and protocol of each collective
    Tune(tune::Args),
    #[command(hide = true)]
    Measure(baseline::MeasureArgs),
    #[command(hide = true)]
    TaskHandler,
    /// Validate job files without running them
    Check(check::Args),
    /// Write a commented supervisor.toml
    Init(init::Args),
    /// Import, export, list, verify and collect checkpoints
    Checkpoint(checkpoint::Args),
    /// Print the script by which a shell completes these commands
    Completions(completions::Args),
    #[command(flatten)]
    RunHelper(run::HelperCommand),
    #[command(flatten)]
    SelftestHelper(ringkeeper_selftest::HelperCommand),
    #[command(flatten)]
    Daemon(daemons::Command),
    #[command(flatten)]
    Leftovers(commands::shm_cleanup::Command),
}

fn main() -> ExitCode {
    match run(Cli::parse().command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}

fn run(command: Command) -> Result<(), Failure> {
    let home = Home::from_env;
    match command {
        Command::Up(args) => block_on(up::run(&home()?, args)),
        Command::Run(args) => block_on(run::run(&home()?, *args)),
        Command::Status(args) => block_on(status::run(&home()?, args)),
        Command::Incidents(args) => block_on(incidents::run(&home()?, args)),
        Command::Logs(args) => block_on(logs::run(&home()?, args)),
        Command::Alerts(args) => block_on(alerts::run(&home()?, args)),
        Command::Down(args) => block_on(down::run(&home()?, args)),
        Command::Drain(args) => block_on(drain::run(&home()?, args)),
        Command::Hold(args) => block_on(hold::run(&home()?, args)),
        Command::Invite(args) => block_on(invite::run(&home()?, args)),
        Command::Join(args) => block_on(join::run(&home()?, args)),
        Command::Leave(args) => block_on(leave::run(&home()?, args)),
        Command::Service(args) => block_on(service::run(&home()?, args)),
        Command::Drill(args) => block_on(drill::run(&home()?, args)),
        Command::Doctor(args) => block_on(doctor::run(&home()?, args)),
        Command::Selftest(args) => block_on(selftest::run(&home()?, args)),
        Command::SelftestHelper(helper) => helper.run(),
        Command::Explain(args) => explain::run(args),
        Command::Baseline(args) => block_on(baseline::run(&home()?, *args)),
        Command::Tune(args) => tune::run(args),
        Command::Measure(args) => bandwidth::rank::measure(args.plan).map_err(Failure::failed),
        Command::TaskHandler => block_on(task_handler::run()),
        Command::Exec(args) => block_on(exec::run(&home()?, args)),
        Command::Check(args) => check::run(&home()?, args),
        Command::Init(args) => init::run(args),
        Command::Checkpoint(args) => checkpoint::run(args),
        Command::RunHelper(helper) => block_on(helper.run(&home()?)),
        Command::Completions(args) => completions::run(&Cli::command(), args),
        Command::Leftovers(command) => block_on(command.run()),
        Command::Daemon(command) => block_on(daemons::run(home()?, command)),
    }
}

/// One thread is all that any of our processes needs, and keeps them small.
fn block_on(work: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}

#[test]
fn the_help_of_every_command_has_an_example() {
    let mut commands = vec![Cli::command()];
    while let Some(command) = commands.pop() {
        let closing = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        assert!(closing.contains("Example"), "{}", command.get_name());
        commands.extend(command.get_subcommands().filter(|it| !it.is_hide_set()).cloned());
    }
}
