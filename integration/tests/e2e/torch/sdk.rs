//! The Python SDK, with the library that the workspace's build has made.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use ringkeeper_integration::process::{freeze, kill, thaw};
use ringkeeper_integration::{Lab, program, repository};

use super::{await_fault, finish, run, script};

/// Lays the package out in the lab's folder `site`, as its wheel would.
pub fn install(lab: &Lab) {
    let package = lab.path("site/ringkeeper");
    fs::create_dir_all(&package).unwrap();
    for file in fs::read_dir(repository("worker/python/ringkeeper")).unwrap().flatten() {
        if file.path().extension().is_some_and(|it| it != "so") {
            symlink(file.path(), package.join(file.file_name())).unwrap();
        }
    }
    symlink(program("libringkeeper_python.so"), package.join("_native.abi3.so")).unwrap();
}

#[test]
fn states_come_back_as_they_were_saved() {
    let lab = Lab::new();
    install(&lab);
    let mut python = Command::new("python3");
    python.arg(script("states.py")).current_dir(lab.path("")).env("PYTHONPATH", lab.path("site"));
    let ran = finish(&mut python);
    assert_eq!(ran.code, Some(0), "{}", ran.stderr);
    assert_eq!(lab.run(["checkpoint", "verify", "round-trip"]).code, Some(0));
}

#[test]
fn the_example_keeps_its_survivor_and_ends_with_the_undisturbed_weights() {
    let lab = Lab::new();
    install(&lab);
    let start = |store: &str| {
        let mut command = run(&lab, "--nproc-per-node 2 --no-warm-restart --silent-timeout 30s");
        command.arg(repository("examples/train/train.py")).env("PYTHONPATH", lab.path("site"));
        command.args(["--steps", "600", "--save-every", "10", "--store", store]);
        lab.spawn(command)
    };
    let weights = |terminal: String| {
        terminal.lines().find(|line| line.starts_with("weights: ")).expect("a hash").to_owned()
    };

    let mut up = start("disturbed");
    let job = lab.await_job("a checkpoint", |job| job.checkpoint.is_some());
    let pids = job.pids();
    // Or else the job might finish between our looking and our striking.
    freeze(pids[1]);
    kill(pids[0]);
    thaw(pids[1]);
    assert_eq!(await_fault(&lab, 0, &[]).blame(), ("rank-exited", vec![(0, pids[0])]));
    assert_eq!(up.await_exit(), Some(0));
    let terminal = up.terminal();
    assert_eq!(terminal.matches(&format!("rank 1, pid {}, goes on", pids[1])).count(), 2);
    assert_eq!(terminal.matches("goes on after step 0\n").count(), 2);
    assert_eq!(lab.faults().len(), 1);

    let mut undisturbed = start("undisturbed");
    assert_eq!(undisturbed.await_exit(), Some(0));
    assert_eq!(weights(terminal), weights(undisturbed.terminal()));
}
