//! `supervisor selftest`: checks Ringkeeper itself against a real driver, NCCL and PyTorch.
//!
//! The `catalog` lists the checks, and the `runner` gives each its deadline. A check submits system
//! jobs to the `testbed` through its `trial`, and judges what the supervisor makes of them. Their
//! ranks are this program (`rank`), the stress worker or `torch_rank.py`. Ranks leave their findings
//! as `notes`, which a task fetches from each `node`.
//!
//! Invariant: a check that could not run is skipped or failed, and never passed.
#![warn(missing_docs)]

mod catalog;
mod checks;
mod node;
mod notes;
mod rank;
mod report;
mod runner;
mod testbed;
mod trial;

use std::path::PathBuf;

use ringkeeper_client::Failure;

pub use catalog::check_names;
pub use report::{CheckResult, Report, Status};
pub use runner::{Options, Selftest};

/// The rank that is made to hang or die. Rank 0 would hide a detector that always names the first.
const VICTIM: usize = 1;

/// The hidden commands that a selftest runs on its nodes.
#[derive(clap::Subcommand)]
pub enum HelperCommand {
    /// Prints what this node has, and keeps a scratch folder until it is terminated.
    #[command(hide = true)]
    SelftestNode {
        /// The scratch folder.
        folder: PathBuf,
        /// The Python interpreter to look for PyTorch in.
        python: String,
    },
    /// Prints the notes in a folder.
    #[command(hide = true)]
    SelftestNotes {
        /// A check's folder.
        folder: PathBuf,
    },
    /// Runs one rank of a check's job.
    #[command(hide = true)]
    SelftestRank {
        /// What the rank does.
        scenario: rank::Scenario,
    },
}

impl HelperCommand {
    /// Runs the command. It must be called before the process has started any thread.
    pub fn run(self) -> Result<(), Failure> {
        let outcome = match self {
            Self::SelftestNode { folder, python } => node::hold_folder(&folder, &python),
            Self::SelftestNotes { folder } => notes::print(&folder),
            Self::SelftestRank { scenario } => rank::run(scenario),
        };
        outcome.map_err(|error| Failure::failed(format_args!("{error:#}")))
    }
}

fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
