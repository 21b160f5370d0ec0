//! A job starts only above its floor, and only against a baseline of its own fabric.

use ringkeeper_integration::Lab;

use super::{NCCL_TESTS, assert_says, expect, gated_job, saved_baseline};

#[test]
fn a_job_starts_only_above_the_floor_that_its_baseline_gives() {
    let lab = Lab::new();
    lab.write("supervisor.toml", gated_job(2, "baseline = 'baseline.json'\nsize = '64KiB'"));
    expect(0, &lab, "baseline supervisor.toml --local-nodes 2");
    // No load on this machine can bridge a factor of a million.
    let measured = saved_baseline(&lab);
    let scale_baseline = |factor: f64| {
        let mut scaled = measured.clone();
        for timing in scaled["timings"].as_array_mut().unwrap() {
            timing["bus_bandwidth"] = (timing["bus_bandwidth"].as_f64().unwrap() * factor).into();
        }
        lab.write("baseline.json", scaled.to_string());
    };

    scale_baseline(1e6);
    assert_says(&expect(1, &lab, "up --local-nodes 2"), "the link between n0 and n1 is slow");
    assert!(!lab.path("started").exists());

    scale_baseline(1e-6);
    assert_says(&expect(0, &lab, "up --local-nodes 2"), "nccl-all-reduce-bw: passed");
    assert!(lab.path("started").exists());
}

#[test]
fn a_baseline_of_another_fabric_is_refused() {
    let lab = Lab::new();
    lab.write("tests.log", NCCL_TESTS);
    expect(0, &lab, "baseline --import tests.log");
    lab.write("supervisor.toml", gated_job(2, "baseline = 'baseline.json'"));
    assert_says(&expect(2, &lab, "up --local-nodes 2"), "the transport was nccl, and is tcp");
    assert!(!lab.path("started").exists());
}
