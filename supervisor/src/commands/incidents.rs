//! `supervisor incidents`

use ringkeeper_host::Home;
use ringkeeper_proto::operator::Incident;

use crate::client::Client;
use crate::failure::Failure;
use crate::print;

#[derive(clap::Args)]
#[command(after_help = "Example: supervisor incidents --json | jq '.[-1].culprits'")]
pub struct Args {
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

pub async fn run(home: &Home, args: Args) -> Result<(), Failure> {
    let incidents = Client::new(home).incidents().await?;
    if args.json {
        print::json(&incidents);
    } else if incidents.is_empty() {
        print::line("No incidents.");
    } else {
        print::line(incidents.iter().map(tell).collect::<Vec<_>>().join("\n\n"));
    }
    Ok(())
}

fn tell(incident: &Incident) -> String {
    let Incident { detected_at, job, run, epoch, .. } = incident;
    let outcome = match (&incident.recovered_at, incident.recovered_after_ms) {
        _ if incident.kind == "jitter" => String::new(),
        (Some(_), Some(after)) => format!("\n  running again after {}", print::millis(after)),
        (Some(at), None) => format!("\n  running again at {at}"),
        (None, _) => "\n  not recovered".into(),
    };
    let (job, headline, story) =
        (print::plain(job), print::headline(incident), print::story(incident));
    format!("{detected_at} {job} (run {run}, epoch {epoch}): {headline}\n{story}{outcome}")
}
