//! The example serves across machines, and machines, links and controllers fail under it.

mod controllers;
mod links;
mod machines;

use std::fs;
use std::time::Duration;

use ringkeeper_integration::json::Job;
use ringkeeper_integration::llm::{self, Stream};
use ringkeeper_integration::site::Site;
use ringkeeper_integration::{Lab, repository};

/// Each machine has a loopback of its own, so the example's default port is free.
const GATEWAY: &str = "http://127.0.0.1:8000";
const PROMPT: &str =
    "Counting upwards: 101, 102, 103, 104, 105, 106, 107, 108, 109, 110, 111, 112,";

/// Longer than a node waits alone before it uses its own power, at the default timeouts.
const LONG_OUTAGE: Duration = Duration::from_secs(10);

/// Ends a test early where its site cannot be built. The site has said so.
macro_rules! or_skip {
    ($site:expr) => {
        match $site {
            Some(site) => site,
            None => return,
        }
    };
}
use or_skip;

/// Runs the example with a rank on each of `nodes` machines, and its gateway on `machine`.
fn serve(site: &Site, machine: usize, nodes: &str) -> (Job, Counting) {
    llm::fetch(llm::MODEL);
    let example = fs::read_to_string(repository("examples/llm/job.toml")).unwrap();
    let job = site.up(machine, &example.replace("ranks_per_node = 3", &format!("nodes = {nodes}")));
    (job, Counting::ask(site, machine))
}

/// An endless answer in which any token that is lost or sent twice shows.
struct Counting(Stream);

impl Counting {
    fn ask(site: &Site, machine: usize) -> Self {
        let counting = Self(site.network.on(machine, || llm::stream(GATEWAY, PROMPT, 8000)));
        counting.goes_on();
        counting
    }

    #[track_caller]
    fn goes_on(&self) {
        self.0.await_more(12);
        // This far, the model is known to count right when it is left alone.
        let (text, expected): (_, String) =
            (self.0.text(), (113..=332).map(|n| format!(" {n},")).collect());
        assert!(expected.starts_with(&text) || text.starts_with(&expected), "{text}");
    }
}

fn ring(job: &Job) -> Vec<&str> {
    job.ranks.iter().map(|rank| rank.node.as_str()).collect()
}

#[track_caller]
fn assert_only_fault(lab: &Lab, kind: &str, culprits: &[(u32, u32)]) {
    let faults = lab.faults();
    assert_eq!(
        faults.iter().map(|it| it.blame()).collect::<Vec<_>>(),
        [(kind, culprits.to_vec())],
        "{faults:#?}"
    );
}

#[track_caller]
fn assert_untouched(lab: &Lab, before: &Job) {
    let after = lab.await_running_after(0);
    assert_eq!((after.epoch, after.pids()), (before.epoch, before.pids()), "{:#?}", lab.faults());
}
