//! `supervisor explain`

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ringkeeper_fabric::explain::{Explainer, Finding, Quote, Severity, Unread};
use ringkeeper_fabric::ras::{self, Format, Monitor, Report, Trouble};
use serde_json::json;

use ringkeeper_client::Failure;
use ringkeeper_terminal::print::{self, plain};

const RAS_TIMEOUT: Duration = Duration::from_secs(10);
/// Counts that have not moved in this time are taken to stand still.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(3);
const CONSEQUENCES_SHOWN: usize = 3;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  supervisor explain rank-*.log
  dmesg | supervisor explain train.log -
  supervisor explain --ras localhost:28028")]
pub struct Args {
    /// The logs of one job, plain or gzipped; - is standard input
    #[arg(value_name = "FILE", required_unless_present = "ras")]
    files: Vec<PathBuf>,
    /// Ask a running job's RAS port [default: localhost:28028]
    #[arg(long, value_name = "HOST:PORT", num_args = 0..=1, default_missing_value = ras::DEFAULT_ADDRESS)]
    ras: Option<String>,
    /// Print the RAS port's events until its process ends
    #[arg(long, requires = "ras", conflicts_with_all = ["files", "json"])]
    monitor: bool,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let (mut explainer, mut lines, mut report) = (Explainer::default(), 0, None);
    for file in &args.files {
        lines += read(&mut explainer, file)?;
    }
    if let Some(address) = &args.ras {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let unanswered = |error| unanswered(address, error);
        if args.monitor {
            return runtime.block_on(monitor(address)).map_err(unanswered);
        }
        report = Some(runtime.block_on(ask(&mut explainer, address)).map_err(unanswered)?);
    }

    let findings = explainer.finish();
    if args.json {
        print::json(&json!({"findings": findings, "lines_read": lines, "ras": report}));
    } else if !findings.is_empty() {
        findings.iter().enumerate().for_each(|(place, it)| show(it, place == 0));
    } else if report.is_some() {
        print::line("RAS hears every rank, and none stands behind the others.");
    } else {
        let lines = if lines == 1 { "1 line".into() } else { format!("{lines} lines") };
        print::line(format_args!(
            "No known cause was recognised in {lines}. That does not rule out a fault.\n\
             If the job failed, add the other ranks' logs and dmesg, or run it with NCCL_DEBUG=INFO."
        ));
    }
    match findings.iter().any(|it| it.severity == Severity::Fault) {
        true => Err(Failure::failed("a fault was found").already_shown()),
        false => Ok(()),
    }
}

fn read(explainer: &mut Explainer, path: &Path) -> Result<u64, Failure> {
    let name = path.display().to_string();
    let lines = match name.as_str() {
        "-" => explainer.read("stdin", io::stdin().lock()),
        _ => File::open(path)
            .map_err(|error| Unread { lines: 0, error })
            .and_then(|file| explainer.read(&name, file)),
    };
    let name = plain(&name);
    match lines {
        Ok(lines) => Ok(lines),
        Err(Unread { lines: lines @ 1.., error }) => {
            print::to_stderr(format_args!("warning: {name} breaks off at line {lines}: {error}"));
            Ok(lines)
        }
        Err(unread) if unread.error.kind() == ErrorKind::IsADirectory => Err(Failure::bad_input(
            format_args!("{name} is a folder\nName the files in it, as in {name}/*.log."),
        )),
        Err(error) => Err(Failure::bad_input(format_args!("cannot read {name}: {error}"))),
    }
}

/// Queries RAS. It does so a second time if a rank is behind, to see whether it stays there, or if
/// several are unheard, since RAS may by then have found a way around a frozen one.
async fn ask(explainer: &mut Explainer, address: &str) -> Result<Report, ras::Error> {
    let mut once = async || {
        let answer = ras::ask(address, Format::Json, RAS_TIMEOUT).await?;
        explainer.read(address, answer.as_bytes()).map_err(|it| it.error)?;
        Report::parse(&answer).ok_or(ras::Error::Foreign)
    };
    let report = once().await?;
    let gravest = report.suspects.first().map(|it| &it.trouble);
    if !matches!(gravest, Some(Trouble::Behind { .. })) && report.unheard().count() < 2 {
        return Ok(report);
    }
    tokio::time::sleep(ASK_AGAIN_AFTER).await;
    once().await
}

async fn monitor(address: &str) -> Result<(), ras::Error> {
    let mut monitor = Monitor::open(address, Format::Json, RAS_TIMEOUT).await?;
    print::to_stderr(format_args!("Watching {}. A healthy job has no events.", plain(address)));
    while let Some(event) = monitor.next().await? {
        print::line(plain(&event.to_string()));
    }
    Ok(())
}

fn unanswered(address: &str, error: ras::Error) -> Failure {
    let problem = format!("RAS at {}: {error}", plain(address));
    match error {
        ras::Error::Absent(error) if error.kind() == ErrorKind::InvalidInput => {
            Failure::bad_input(problem).with_advice("Write HOST:PORT, such as localhost:28028.")
        }
        ras::Error::Absent(_) => Failure::failed(problem).with_advice(
            "NCCL 2.24 and later listens at a rank's NCCL_RAS_ADDR once it has a communicator.",
        ),
        ras::Error::Silent(_) => Failure::failed(problem)
            .with_advice("The rank that owns this port may be frozen. Ask another rank."),
        ras::Error::Refused { .. } => {
            Failure::failed(problem).with_advice("--monitor needs NCCL 2.29.")
        }
        _ => Failure::failed(problem),
    }
}

fn show(finding: &Finding, is_first: bool) {
    let title = match finding.severity {
        Severity::Fault if is_first => "root cause",
        Severity::Fault => "fault",
        Severity::Warning => "warning",
        Severity::Note => "note",
    };
    let ranks: Vec<_> = finding.ranks.iter().map(u32::to_string).collect();
    let ranks = match &ranks[..] {
        [] => String::new(),
        [rank] => format!(", rank {rank}"),
        ranks => format!(", ranks {}", ranks.join(", ")),
    };
    let gap = if is_first { "" } else { "\n" };
    print::line(format_args!("{gap}{title}: {}{ranks}", finding.cause.name()));
    print::line(format_args!("  {}", plain(&finding.summary)));
    finding.evidence.iter().for_each(quote);
    print::line(format_args!("  fix: {}", finding.advice));
    if !finding.consequences.is_empty() {
        print::line("  consequences, not causes:");
        finding.consequences.iter().take(CONSEQUENCES_SHOWN).for_each(quote);
    }
}

fn quote(Quote { file, line, text }: &Quote) {
    print::line(format_args!("    {}:{line}: {}", plain(file), plain(text)));
}
