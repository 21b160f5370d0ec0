//! What `status` says of a job's signals, and of ranks that give too few.

use std::time::Duration;

use ringkeeper_core::SignalSource;
use ringkeeper_core::signal::{Counters, Nccl};

use crate::harness::Harness;
use crate::ras::on_new_nodes;

const UNCOUNTED: Nccl = Nccl { age: Duration::from_secs(60), has_counted: false };

/// The warnings of a job with one rank for each entry, which gives its NCCL and its GPUs.
fn warnings(job: &str, ranks: &[(Option<Nccl>, u32)]) -> Vec<String> {
    let mut harness = Harness::new(1, &format!("ranks_per_node = {}\n{job}", ranks.len()));
    for (rank, (nccl, gpus)) in (0..).zip(ranks) {
        (harness.rank(rank).nccl, harness.rank(rank).gpus_in_use) = (*nccl, *gpus);
    }
    harness.advance(0.1);
    harness.job().warnings
}

#[test]
fn a_job_has_the_signals_that_its_ranks_give() {
    use SignalSource::{Counters as Counted, Gpu, Processes, Ras};
    for (job, expected) in [
        ("", &[Processes, Counted, Gpu, Ras][..]),
        ("nccl.ras = false", &[Processes, Counted, Gpu]),
    ] {
        let mut harness = on_new_nodes(1, job);
        assert_eq!(harness.job().signals, [Processes]);
        let process = harness.rank(0);
        (process.nccl, process.gpus_in_use) = (Some(Nccl::default()), 1);
        process.counters = vec![Counters::default()];
        harness.advance(0.1);
        assert_eq!(harness.job().signals, expected);
    }
}

#[test]
fn ranks_that_use_nccl_and_never_count_are_named() {
    let counted = Nccl { has_counted: true, ..UNCOUNTED };
    let [warning] = &warnings("", &[(Some(counted), 1), (Some(UNCOUNTED), 1)])[..] else {
        panic!("there is not one warning")
    };
    assert!(warning.starts_with("NCCL runs in rank 1 and publishes no counters"), "{warning}");
    // An engine may drive several GPUs as one rank.
    assert_eq!(warnings("", &[(Some(UNCOUNTED), 2)]).len(), 1);
}

#[test]
fn a_job_that_has_no_use_for_counters_or_no_time_yet_is_not_warned() {
    let young = Nccl { age: Duration::from_secs(59), ..UNCOUNTED };
    for (job, ranks) in [
        ("", &[(Some(UNCOUNTED), 1)][..]),
        ("", &[(None, 1), (None, 1)]),
        ("", &[(Some(young), 1), (Some(young), 1)]),
        ("nccl.plugin = false", &[(Some(UNCOUNTED), 1), (Some(UNCOUNTED), 1)]),
    ] {
        assert_eq!(warnings(job, ranks), [""; 0], "{job} {ranks:?}");
    }
}
