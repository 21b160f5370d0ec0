//! `supervisor selftest`

use std::path::{Path, PathBuf};
use std::{fs, io};

use clap::builder::PossibleValuesParser;
use ringkeeper_client::Failure;
use ringkeeper_host::Home;
use ringkeeper_selftest::{CheckResult, Options, Report, Selftest, Status, check_names};
use ringkeeper_terminal::print::{self, millis, plain};
use ringkeeper_terminal::{Interrupts, style};

#[derive(clap::Args)]
#[command(after_help = "Example: supervisor selftest --report selftest")]
pub struct Args {
    /// Print one JSON document, and the table to standard error
    #[arg(long)]
    json: bool,
    /// Write the results, logs and NCCL's raw events into this new folder, for a bug report
    #[arg(long, value_name = "DIR")]
    report: Option<PathBuf>,
    /// Run only these checks [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',', hide_possible_values = true)]
    #[arg(value_parser = PossibleValuesParser::new(check_names()))]
    only: Vec<String>,
    /// Use only this machine, though it is in a cluster
    #[arg(long)]
    here: bool,
    /// Set a variable for the ranks on every node
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// The Python interpreter that has PyTorch
    #[arg(long, value_name = "PROGRAM", default_value = "python3", value_parser = parse_program)]
    python: String,
    /// Multiply every deadline, and the limit of 8 minutes, for a slow machine
    #[arg(long, value_name = "N", default_value = "1")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=100))]
    time_scale: u32,
    /// Run PyTorch's checks over gloo on the CPU, to try the selftest itself
    #[arg(long, hide = true)]
    gloo: bool,
}

fn parse_variable(text: &str) -> Result<(String, String), &'static str> {
    let is_name = |it: &str| !it.is_empty() && it.chars().all(|c| c.is_alphanumeric() || c == '_');
    let pair = text.split_once('=').filter(|(name, _)| is_name(name));
    let (name, value) = pair.ok_or("write NAME=VALUE, such as NCCL_IB_DISABLE=1")?;
    Ok((name.into(), value.into()))
}

/// Ranks run in a folder of their own, where a relative path would lead nowhere.
fn parse_program(text: &str) -> io::Result<String> {
    Ok(if text.contains('/') {
        std::path::absolute(text)?.display().to_string()
    } else {
        text.into()
    })
}

pub async fn run(home: &Home, args: Args) -> Result<(), Failure> {
    let Args { json, report: folder, only, here, env, python, time_scale, gloo } = args;
    if let Some(folder) = &folder {
        create_empty(folder).map_err(|error| Failure::bad_input(unwritable(folder, error)))?;
    }
    let show = |line: String| if json { print::to_stderr(line) } else { print::line(line) };
    let options = Options { only, here, env, python, time_scale, uses_gloo: gloo };
    let mut interrupts = Interrupts::catch()?;
    let mut selftest = Selftest::new(home, &options).await?;
    show(row("CHECK", "STATUS ", "TIME", "DETAIL"));
    let is_interrupted = tokio::select! {
        () = selftest.run(|result| show(describe(result))) => false,
        () = interrupts.next() => true,
    };
    let report = selftest.finish().await;
    show(summarize(&report));
    if json {
        print::json(&report);
    }
    if let Some(folder) = &folder {
        report.write(folder).map_err(|error| Failure::failed(unwritable(folder, error)))?;
        show(format!(
            "The report is in {}. Secrets that could be recognised are removed.\n\
             It holds host names and what the ranks printed, so read it before you share it.",
            folder.display()
        ));
    }
    match report.count(Status::Failed) {
        _ if is_interrupted => Err(Failure::failed("the selftest was interrupted")),
        0 => Ok(()),
        _ => Err(Failure::failed("the selftest failed").already_shown()),
    }
}

/// Files of an earlier report would be taken for this one's.
fn create_empty(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    rustix::fs::access(folder, rustix::fs::Access::WRITE_OK)?;
    fs::read_dir(folder)?.next().map_or(Ok(()), |_| Err(io::ErrorKind::DirectoryNotEmpty.into()))
}

fn unwritable(folder: &Path, error: io::Error) -> String {
    let fix = "Give --report a new or empty folder that you may write.";
    format!("cannot write a report to {}: {error}\n{fix}", folder.display())
}

fn describe(result: &CheckResult) -> String {
    let colour = match result.status {
        Status::Passed => style::GREEN,
        Status::Failed => style::RED,
        Status::Skipped => style::FAINT,
    };
    let status = colour.on(format_args!("{:7}", result.status));
    let time = Some(millis(result.duration_ms)).filter(|_| result.status != Status::Skipped);
    let mut lines = result.detail.lines().map(plain);
    let first = row(result.name, &status, &print::or_dash(time), &lines.next().unwrap_or_default());
    lines.fold(first, |rows, line| rows + "\n" + &row("", "", "", &line))
}

fn row(check: &str, status: &str, time: &str, detail: &str) -> String {
    let width = check_names().map(str::len).max().unwrap_or_default();
    format!("{check:width$}  {status:7}  {time:>8}  {detail}")
}

fn summarize(report: &Report) -> String {
    let [passed, failed, skipped] =
        [Status::Passed, Status::Failed, Status::Skipped].map(|status| report.count(status));
    let took = millis(report.duration_ms);
    format!("\n{passed} passed, {failed} failed and {skipped} skipped, in {took}.")
}
