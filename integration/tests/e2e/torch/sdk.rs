//! The Python SDK, with the library that the workspace's build has made.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use ringkeeper_integration::process::{kill, terminate};
use ringkeeper_integration::{Lab, program, repository, wait_for};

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
fn nccl_groups_are_aborted_together_and_an_abort_that_hangs_ends_the_rank() {
    let lab = Lab::new();
    install(&lab);
    let mut python = Command::new("python3");
    python.arg("-Bu").arg(script("aborting.py")).env("PYTHONPATH", lab.path("site"));
    let ran = finish(python.env("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "7"));

    // The numbers are torch's variables in the order of their names. The user's own value stays.
    assert_eq!(ran.stdout, "aborted\naborted\na peer is gone 0 0 1 7\n", "{}", ran.stderr);
    assert_eq!(ran.code, None, "{}", ran.stderr);
    for words in ["DistBackendError: a peer is gone", "has hung for 10 s; killing this rank"] {
        assert!(ran.stderr.contains(words), "{}", ran.stderr);
    }
}

#[test]
fn a_survivor_that_hangs_in_a_forming_group_ends_itself() {
    let lab = Lab::new();
    install(&lab);
    let mut command = run(&lab, "--nproc-per-node 2 --max-restarts 2 --no-warm-restart");
    command.args(["--silent-timeout=30s", "--collective-timeout=10m"]).arg(script("forming.py"));
    command.env("PYTHONPATH", lab.path("site")).env("GLOO_SOCKET_IFNAME", "lo");
    let mut up = lab.spawn(command);

    wait_for("rank 0 to hang", || lab.path("forming").exists().then_some(()));
    let pids = lab.await_running_after(0).pids();
    kill(pids[1]);
    let incident = await_fault(&lab, 1, &["making a process group in an ended ring has hung"]);
    assert_eq!(incident.blame(), ("rank-exited", vec![(0, pids[0])]));
    assert_eq!(up.await_exit(), Some(0));
}

#[test]
fn the_example_keeps_its_survivor_and_ends_with_the_undisturbed_weights() {
    let lab = Lab::new();
    install(&lab);
    let start = |store: &str, steps: &str| {
        let mut command = run(&lab, "--nproc-per-node 2 --no-warm-restart --silent-timeout 30s");
        command.arg(repository("examples/train/train.py")).env("PYTHONPATH", lab.path("site"));
        command.args(["--steps", steps, "--save-every", "10", "--store", store]);
        lab.spawn(command)
    };

    let mut up = start("disturbed", "1000000000");
    let pids = lab.await_job("a checkpoint", |job| job.checkpoint.is_some()).pids();
    kill(pids[0]);
    assert_eq!(await_fault(&lab, 0, &[]).blame(), ("rank-exited", vec![(0, pids[0])]));
    let survivor = format!("rank 1, pid {}, goes on after step ", pids[1]);
    let restored: u64 = wait_for("the survivor to restore", || {
        up.terminal().split(&survivor).nth(2)?.split_once('\n')?.0.parse().ok()
    });
    assert!(restored > 0);
    // The replacement's own, which is the last: the rank before it may have got that far too.
    let step = restored + 20;
    let report = wait_for("steps after the fault", || {
        let terminal = up.terminal();
        let (before, after) = terminal.rsplit_once("rank 0, pid ")?;
        let line = after.split_once(&format!("\nstep {step}: "))?.1.split_once('\n')?.0;
        before.contains("rank 0, pid ").then(|| format!("step {step}: {line}"))
    });
    assert_eq!(lab.faults().len(), 1);
    terminate(up.pid());
    assert_eq!(up.await_exit(), Some(1));

    let mut undisturbed = start("undisturbed", &step.to_string());
    assert_eq!(undisturbed.await_exit(), Some(0));
    assert!(undisturbed.terminal().contains(&report), "{report}");
}
