//! `supervisor check`

use std::path::PathBuf;

use ringkeeper_core::spec::JobSpec;
use ringkeeper_host::Home;
use serde_json::json;

use crate::failure::Failure;
use crate::job_file::{self, Vars};
use crate::print;

#[derive(clap::Args)]
#[command(after_help = "Example: supervisor check jobs/*.toml")]
pub struct Args {
    #[arg(value_name = "JOB.toml", default_value = "supervisor.toml")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    vars: Vars,
    /// Print one JSON document, with each job as it was understood
    #[arg(long)]
    json: bool,
}

pub fn run(home: &Home, args: Args) -> Result<(), Failure> {
    let check = |path: &PathBuf| {
        let loaded = job_file::load(home, path, &args.vars)?;
        loaded.check_program().map(|()| loaded.file.spec)
    };
    let results: Vec<_> = args.files.iter().map(|path| (path.display(), check(path))).collect();
    if args.json {
        let entry = |(path, result): &(_, Result<JobSpec, String>)| {
            let (job, error) = (result.as_ref().ok(), result.as_ref().err());
            json!({"file": format!("{path}"), "ok": result.is_ok(), "job": job, "error": error})
        };
        print::json(&results.iter().map(entry).collect::<Vec<_>>());
    } else {
        for (path, result) in &results {
            match result {
                Ok(spec) => print::line(format_args!("{path}: ok: {}", summary(spec))),
                Err(error) => print::to_stderr(format_args!("error: {error}")),
            }
        }
    }
    let all_ok = results.iter().all(|(_, result)| result.is_ok());
    if all_ok { Ok(()) } else { Err(Failure::bad_input("a job file is wrong").already_told()) }
}

fn summary(spec: &JobSpec) -> String {
    let sizes: Vec<_> = spec.nodes.iter().map(u32::to_string).collect();
    format!(
        "{:?}, nodes: {}, ranks per node: {}",
        spec.name,
        sizes.join(" or "),
        spec.ranks_per_node
    )
}
