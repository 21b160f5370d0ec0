//! Baselines, the bandwidth gate and the choice of algorithms.

mod baselines;
mod gate;
mod slow_links;
mod tuning;

use std::fs;

use ringkeeper_integration::{Lab, Ran};
use serde_json::Value;

/// Its ranks leave the file `started`. It ends in the `[performance]` table.
fn gated_job(nodes: u32, threshold: &str) -> String {
    format!(
        "command = ['touch', 'started']\nnodes = {nodes}\ntimeouts.silent = '30s'\n\
         [performance]\nchecks = ['nccl-all-reduce-bw']\n{threshold}\n"
    )
}

/// Runs a command line that has no spaces within its words.
#[track_caller]
fn expect(code: i32, lab: &Lab, line: &str) -> Ran {
    let ran = lab.run(line.split(' '));
    assert_eq!(ran.code, Some(code), "{line}: {ran:?}");
    ran
}

#[track_caller]
fn assert_says(ran: &Ran, words: &str) {
    assert!(ran.stdout.contains(words) || ran.stderr.contains(words), "no {words:?} in {ran:?}");
}

fn saved_baseline(lab: &Lab) -> Value {
    serde_json::from_slice(&fs::read(lab.path("baseline.json")).unwrap()).unwrap()
}

/// What nccl-tests prints for two H800 nodes of one rank, at 40 GB/s.
const NCCL_TESTS: &str = "\
# nThread 1 nGpus 1 minBytes 80000 maxBytes 80000
#  Rank  0 Group  0 Pid 11 on left device  0 [0x19] NVIDIA H800
#  Rank  1 Group  0 Pid 12 on right device  0 [0x19] NVIDIA H800
#  size  count   type redop root  time algbw busbw #wrong  time algbw busbw #wrong
  80000  20000  float   sum   -1  2.00 40.00 40.00      0  2.00 40.00 40.00      0
";
