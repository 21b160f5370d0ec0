//! `supervisor incidents`

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ringkeeper_client::{Failure, HasState, bundle};
use ringkeeper_core::Kind;
use ringkeeper_host::Home;
use ringkeeper_machine::Settings;
use ringkeeper_machine::run_homes::merged;
use ringkeeper_monitor::MonitoringSettings;
use ringkeeper_proto::is_system_job;
use ringkeeper_proto::operator::{Culprit, Incident, PhaseTime};
use ringkeeper_terminal::print::{self, plain};
use ringkeeper_terminal::style;

/// The list shows this much of each incident's evidence.
const LISTED_EVIDENCE: usize = 12;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  supervisor incidents --json | jq '.[-1].culprits'
  supervisor incidents 3 --bundle report.json")]
pub struct Args {
    /// Show this one in full
    id: Option<u64>,
    /// Write it to a new file for a bug report, with its job and logs, and secrets removed
    #[arg(long, value_name = "FILE", requires = "id", conflicts_with = "json")]
    bundle: Option<PathBuf>,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

pub async fn run(home: &Home, args: Args) -> Result<(), Failure> {
    let mut incidents = merged::incidents(home).await?;
    let Some(id) = args.id else {
        if let Some(error) = ringkeeper_machine::client(home).store_error().await {
            let error = plain(&error);
            print::to_stderr(format_args!("warning: new incidents are missing here: {error}"));
        }
        incidents.retain(|incident| !is_system_job(&incident.job));
        if args.json {
            print::json(&incidents);
        } else if incidents.is_empty() {
            print::line("No incidents.");
        } else {
            print::line(incidents.iter().map(in_brief).collect::<Vec<_>>().join("\n\n"));
        }
        return Ok(());
    };
    let incident = incidents.iter().find(|incident| incident.id == id).ok_or_else(|| {
        Failure::bad_input(format!("there is no incident {id}\n`supervisor incidents` lists them."))
    })?;
    match args.bundle {
        Some(path) => write_bundle(&merged::home_of(home, id), incident, &path).await?,
        None if args.json => print::json(incident),
        None => show(incident),
    }
    Ok(())
}

async fn write_bundle(home: &Home, incident: &Incident, path: &Path) -> Result<(), Failure> {
    let (client, settings) = (ringkeeper_machine::client(home), Settings::load(home)?);
    let monitoring = MonitoringSettings::load(home).unwrap_or_default();
    let secrets =
        monitoring.secrets().chain(settings.etcd.iter().flat_map(|it| it.password.clone()));
    let (nodes, is_in_cluster) = (settings.nodes(), settings.membership.is_some());
    let bundle = bundle::gather(&client, incident, nodes, is_in_cluster, secrets).await?;

    let file = File::options().write(true).create_new(true).mode(0o600).open(path);
    file.and_then(|mut file| writeln!(file, "{bundle:#}")).map_err(|error| {
        Failure::bad_input(format_args!("cannot create {}: {error}", path.display()))
    })?;
    print::line(format_args!(
        "Wrote {}. Secrets that could be recognised are removed.\n\
         It holds host names and what the ranks printed, so read it before you share it.",
        path.display()
    ));
    Ok(())
}

fn in_brief(incident: &Incident) -> String {
    let mut brief = incident.clone();
    if let more @ 2.. = brief.evidence.len().saturating_sub(LISTED_EVIDENCE) {
        // Evidence starts with the causes and ends with the rank's last words.
        let (head, note) = (
            LISTED_EVIDENCE / 2,
            format!("[{more} more lines: supervisor incidents {}]", brief.id),
        );
        brief.evidence.splice(head..head + more, [note]);
    }
    let Incident { detected_at, job, run, epoch, .. } = incident;
    let outage = incident.outage_ms.or(incident.recovered_after_ms);
    let outcome = match (&incident.recovered_at, outage) {
        _ if incident.is(Kind::Jitter) => String::new(),
        (Some(_), Some(after)) => format!("\n  running again after {}", print::millis(after)),
        (Some(at), None) => format!("\n  running again at {at}"),
        (None, _) => format!("\n  {}", style::RED.on("not recovered")),
    };
    let (job, details) = (plain(job), print::details(&brief));
    let headline = style::BOLD.on(print::headline(incident));
    let phases = match print::phases(&incident.phases) {
        none if none.is_empty() => none,
        phases => format!("\n  its start: {phases}"),
    };
    format!(
        "{detected_at} {job} (run {run}, epoch {epoch}): {headline}\n{details}{outcome}{phases}"
    )
}

fn show(incident: &Incident) {
    let Incident { id, kind, job, run, epoch, detected_at, detected_after_ms, .. } = incident;
    let title = style::BOLD.on(format_args!("incident {id}, {kind}"));
    print::line(format_args!("{title}, in {} (run {run}, epoch {epoch})\n", plain(job)));

    let moment = |at: &str, what: String| print::line(format!("  {}  {what}", style::FAINT.on(at)));
    let began = humantime::parse_rfc3339(detected_at).ok();
    if let Some(began) =
        began.and_then(|it| it.checked_sub(Duration::from_millis(*detected_after_ms)))
    {
        moment(&humantime::format_rfc3339_millis(began).to_string(), "first sign".into());
    }
    moment(detected_at, format!("verdict, after {}", print::millis(*detected_after_ms)));
    moment(detected_at, format!("action: {}", plain(&incident.action)));
    match (&incident.recovered_at, incident.recovered_after_ms) {
        _ if incident.is(Kind::Jitter) => {}
        (Some(at), after) => {
            let after = after.map(|it| format!(", after {}", print::millis(it)));
            let outage = incident.outage_ms.map(|it| format!("; outage of {}", print::millis(it)));
            let details: String = after.into_iter().chain(outage).collect();
            moment(at, style::GREEN.on("running again") + &details);
        }
        (None, _) => print::line(format_args!("  {}", style::RED.on("not recovered"))),
    }

    if !incident.phases.is_empty() {
        print::line("\nthe engine's start:");
        let row = |it: &PhaseTime| [plain(&it.name), print::millis(it.ms).to_string()];
        print::table(["PHASE", "TIME"], incident.phases.iter().map(row));
    }
    print::line("\nculprits:");
    if incident.culprits.is_empty() {
        print::line("  the evidence points to no one rank or node");
    } else {
        let row = |it: &Culprit| {
            [print::or_dash(it.rank), plain(&it.node), plain(&it.host), print::or_dash(it.pid)]
        };
        print::table(["RANK", "NODE", "HOST", "PID"], incident.culprits.iter().map(row));
    }
    print::line("\nevidence:");
    incident.evidence.iter().for_each(|line| print::line(format_args!("  {}", plain(line))));
    let rank = incident.culprits.iter().find_map(|culprit| culprit.rank);
    let rank = rank.map(|rank| format!(" --rank {rank}")).unwrap_or_default();
    print::line(format_args!("\nFor the output: supervisor logs --run {run}{rank}"));
    print::line(format_args!(
        "For a bug report: supervisor incidents {id} --bundle incident-{id}.json"
    ));
}
