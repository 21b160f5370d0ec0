//! Measuring, importing, and what `check` asks of a job.

use std::fs;

use ringkeeper_integration::{Lab, repository};
use serde_json::Value;

use super::{NCCL_TESTS, assert_says, expect, gated_job, saved_baseline};
use crate::nccl::stand_ins;

#[test]
fn every_collective_is_measured_and_tune_follows_the_measurement() {
    let lab = Lab::new();
    expect(0, &lab, "baseline --local-nodes 3 --max-size 64KiB");
    let baseline = saved_baseline(&lab);
    assert_eq!(baseline["fabric"]["transport"], "tcp");
    assert_eq!(baseline["pairs"].as_array().unwrap().len(), 3);

    let number = |timing: &Value, key| timing[key].as_f64().unwrap();
    let timings = baseline["timings"].as_array().unwrap();
    for (collective, steps) in [("all-reduce", 4.0), ("all-gather", 2.0), ("reduce-scatter", 2.0)] {
        let timing = timings.iter().rfind(|it| it["collective"] == collective).unwrap();
        let expected = number(timing, "bytes") / number(timing, "micros") / 1e3 * steps / 3.0;
        assert!((number(timing, "bus_bandwidth") / expected - 1.0).abs() < 1e-9, "{timing}");
    }

    let rows = expect(0, &lab, "tune --collective all-reduce --json").stdout;
    let rows: Vec<Value> = serde_json::from_str(&rows).unwrap();
    for (at, row) in rows.iter().enumerate() {
        let is_rival =
            |it: &&Value| it["collective"] == "all-reduce" && it["bytes"] == row["bytes"];
        let rivals = timings.iter().filter(is_rival).filter(|it| !it["forced"].is_null());
        let best = rivals.min_by(|a, b| number(a, "micros").total_cmp(&number(b, "micros")));
        let (best, chosen) = (best.unwrap(), &row["algorithm"]);
        let is_like = |at: usize| rows.get(at).is_some_and(|it| it["algorithm"] == *chosen);
        let is_close = number(row, "predicted_us") <= 1.3 * number(best, "micros");
        let gave_way = is_close && at > 0 && is_like(at - 1) && is_like(at + 1);
        assert!(*chosen == best["forced"]["algorithm"] || gave_way, "{row} {best}");
        assert_eq!(row["basis"], "measured");
    }
    lab.write(
        "supervisor.toml",
        "command = ['true']\n".to_owned() + &expect(0, &lab, "tune --toml").stdout,
    );
    expect(0, &lab, "check");
}

#[test]
fn a_job_is_measured_over_nccl_in_its_own_environment() {
    let lab = Lab::new();
    let job = gated_job(3, "baseline = '{vars.file}'\nsize = '64KiB'\n[env]");
    lab.write("job.toml", format!("{job}LD_LIBRARY_PATH = '{}'", stand_ins(&lab).display()));
    expect(0, &lab, "baseline job.toml --var file=baseline.json --local-nodes 3");
    let baseline = saved_baseline(&lab);
    assert_eq!(baseline["fabric"]["transport"], "nccl");
    assert_eq!(baseline["fabric"]["nccl"], "2.30.7");
    assert_eq!(baseline["pairs"].as_array().unwrap().len(), 3);
}

#[test]
fn a_refused_import_or_measurement_writes_over_nothing() {
    let lab = Lab::new();
    lab.write("good.log", NCCL_TESTS);
    assert_says(&expect(0, &lab, "baseline --import good.log"), "is 36.0 GB/s");
    let good = saved_baseline(&lab);

    lab.write("alone.log", NCCL_TESTS.replace("Rank  1", "").replace("40.00  ", "0.00  "));
    assert_says(&expect(2, &lab, "baseline --import alone.log"), "it has one rank");
    assert_says(&expect(2, &lab, "baseline"), "there is one rank");
    expect(2, &lab, "baseline --import good.log --output good.log");
    assert_eq!(saved_baseline(&lab), good);
    assert_eq!(fs::read_to_string(lab.path("good.log")).unwrap(), NCCL_TESTS);
}

#[test]
fn strict_lists_the_jobs_that_train_across_nodes_unchecked() {
    let lab = Lab::new();
    for (name, job) in [
        ("unchecked", "nodes = 2"),
        ("elastic", "nodes = '1:4'"),
        ("single", "ranks_per_node = 8"),
        ("inference", "nodes = 2\nintent = 'inference'"),
    ] {
        lab.write(name, format!("command = ['true']\n{job}"));
    }
    lab.write("checked", gated_job(2, "constraints.nccl-all-reduce-bw = '>= 300'"));
    expect(0, &lab, "check unchecked elastic");
    expect(0, &lab, "check --strict single inference checked");
    let listed =
        expect(1, &lab, "check --strict unchecked single inference checked elastic").stdout;
    let failed = listed.lines().filter_map(|line| Some(line.split_once(": FAILED")?.0));
    assert_eq!(failed.collect::<Vec<_>>(), ["unchecked", "elastic"]);

    let mut example = lab.command(["check", "--strict"]);
    let example = example.arg(repository("examples/workstations/job.toml")).output().unwrap();
    assert!(example.status.success(), "{example:?}");
}

#[test]
fn a_threshold_is_never_guessed() {
    let lab = Lab::new();
    lab.write("tests.log", NCCL_TESTS);
    expect(0, &lab, "baseline --import tests.log");
    for (threshold, complaint) in [
        ("", "has no threshold"),
        ("constraints.nccl-all-reduce-bw = '<= 300'", "a least bus bandwidth"),
        ("constraints.nccl-all-reduce-bw = '>= 200 Gb/s'", "bytes, not bits"),
        ("constraints = [{ name = 'nccl-all-reduce-bw', value = '>= 0' }]", "a least bus"),
        ("baseline = 'tests.log'", "it is no baseline"),
        ("baseline = 'baseline.json'", "it has 2x1 nodes and ranks, and the job has 4x1"),
    ] {
        lab.write("supervisor.toml", gated_job(4, threshold));
        assert_says(&expect(2, &lab, "check"), complaint);
    }
    lab.write("supervisor.toml", gated_job(2, "baseline = 'absent.json'"));
    assert_says(&expect(0, &lab, "check"), "it will not start until");
    assert_says(&expect(2, &lab, "up"), "cannot use the baseline");
}
