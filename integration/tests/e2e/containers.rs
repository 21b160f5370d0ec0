//! Ranks in real containers.

use std::fs;

use ringkeeper_integration::docker::{Image, docker};
use ringkeeper_integration::process::{freeze, interrupt, is_alive, kill};
use ringkeeper_integration::{Lab, program, wait_for};
use serde_json::{Value, json};

use crate::shell_job;

fn contained(job: &str, image: &Image) -> String {
    format!("{job}\n[container]\nimage = '{}'\n", image.name)
}

fn await_no_container(image: &Image) {
    wait_for("the containers to be removed", || image.containers().is_empty().then_some(()));
}

#[test]
fn a_ring_in_containers_names_its_stuck_and_its_killed_rank_and_goes_on() {
    let rank = program("test-rank");
    let (image, lab) = (Image::import(std::slice::from_ref(&rank)), Lab::new());
    let job =
        "command = ['/rank', '--fault', 'hang', '--rank', '1', '--at', '50', '--once', 'hung']
        ranks_per_node = 2
        timeouts.collective = '2s'";
    let mut up =
        lab.up(&(contained(job, &image) + &format!("mounts = ['{}:/rank:ro']", rank.display())));
    let before = lab.await_running_after(1).pids();
    assert_eq!((&*lab.faults()[0].kind, lab.faults()[0].culprits[0].rank), ("rank-stuck", Some(1)));
    assert_eq!(fs::read_to_string(format!("/proc/{}/comm", before[0])).unwrap(), "rank\n");

    let container = &image.containers()[0];
    docker(&["kill", container]);
    let after = lab.await_running_after(2).pids();
    let killed = (0..2).find(|rank| before[*rank] != after[*rank]).unwrap();
    assert_eq!(lab.faults()[1].blame(), ("rank-exited", vec![(killed as u32, before[killed])]));
    assert_eq!(before[1 - killed], after[1 - killed]);

    interrupt(up.pid());
    assert_eq!(up.await_exit(), Some(0));
    await_no_container(&image);
}

#[test]
fn a_stopped_child_is_found_and_no_container_outlives_its_keeper_or_its_command() {
    let (image, lab) = (Image::import(&[]), Lab::new());
    let script = "cat $TRITON_CACHE_DIR; echo kept > $TRITON_CACHE_DIR; sleep 600 & echo $MINE-$OTHER-up; wait";
    let job = contained(&(shell_job(1, script) + "timeouts.silent = '1s'"), &image);
    lab.write("supervisor.toml", job + "inherit = ['MINE']\nulimits.memlock = 65536");
    let mut command = lab.command(["up"]);
    command.envs([("MINE", "mine"), ("OTHER", "other")]);
    let up = lab.spawn(command);
    up.await_text("mine--up");
    let shell = lab.await_running_after(0).pids()[0];

    let facts: Value = serde_json::from_str(&docker(&["inspect", &image.containers()[0]])).unwrap();
    let host = &facts[0]["HostConfig"];
    assert_eq!([&host["NetworkMode"], &host["IpcMode"]], ["host", "host"]);
    assert_eq!(host["Ulimits"][0], json!({"Name": "memlock", "Soft": 65536, "Hard": 65536}));
    assert_eq!(host["Ulimits"][1]["Soft"], 64 << 20);

    let child = ringkeeper_host::process::descendants(shell)[0];
    freeze(child);
    lab.await_running_after(1);
    assert_eq!(lab.faults()[0].blame(), ("rank-frozen", vec![(0, shell)]));
    assert!(lab.faults()[0].evidence[0].contains(&format!("its child, pid {child}")));
    up.await_text("kept");

    let second = lab.await_running_after(1).pids()[0];
    let is_keeper = |pid: &u32| {
        fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it.ends_with(b"keeper\0"))
    };
    lab.processes().into_iter().filter(is_keeper).for_each(kill);
    lab.await_running_after(2);
    assert!(!is_alive(second));
    wait_for("one container to be left", || (image.containers().len() == 1).then_some(()));

    kill(up.pid());
    await_no_container(&image);
}

#[test]
fn a_missing_image_is_pulled_and_sigterm_reaches_the_program() {
    let (image, lab) = (Image::publish(), Lab::new());
    let script = "trap 'echo saved > saved; exit' TERM; echo ready; sleep 600 & wait";
    let mut up = lab.up(&contained(&shell_job(1, script), &image));
    assert!(up.await_text("ready").contains(&format!("pulled {}", image.name)));
    interrupt(up.pid());
    assert_eq!(up.await_exit(), Some(0));
    assert!(lab.path("saved").exists());
    await_no_container(&image);
}

#[test]
fn io_uring_is_allowed_by_its_key_and_other_calls_stay_refused() {
    let perl = std::path::PathBuf::from("/usr/bin/perl");
    // These are `io_uring_setup` and `pidfd_getfd`, whose arguments the kernel refuses.
    let script = r#"for (425, 438) { syscall($_, -1, 0, 0); print "call $_: ", $! + 0, "\n" }"#;
    let outside = std::process::Command::new(&perl).args(["-e", script]).output().unwrap().stdout;
    let outside = String::from_utf8(outside).unwrap();
    let (io_uring, other) = outside.trim().split_once('\n').unwrap();
    assert_eq!(other, "call 438: 9", "without a filter the error is EBADF");

    let (image, lab) = (Image::import(&[perl]), Lab::new());
    let job = contained(&format!("command = {}", json!(["/perl", "-e", script])), &image);
    let mut up = lab.up(&(job + "mounts = ['/usr/bin/perl:/perl:ro']\nio_uring = true"));
    assert_eq!(up.await_exit(), Some(0), "{}", up.terminal());
    for line in [io_uring, "call 438: 1"] {
        assert!(up.terminal().contains(&format!("{line}\n")), "{}", up.terminal());
    }
}

#[test]
fn a_cache_is_kept_to_its_limit_when_a_run_starts_and_not_at_a_restart() {
    let (image, lab) = (Image::import(&[program("supervisor")]), Lab::new());
    let cache = lab.home().join("cache/cached");
    let fill = |name: &str, size| {
        fs::create_dir_all(cache.join(name)).unwrap();
        fs::write(cache.join(name).join("kernel"), vec![0; size]).unwrap();
    };
    let kept = || ["triton", "vllm"].map(|name| cache.join(name).exists());
    fill("triton", 1000);
    fill("vllm", 2 << 20);
    let job = contained("name = 'cached'\ncommand = ['sleep', '600']", &image);
    let up = lab.up(&(job + "cache_limit = '1MiB'"));
    let pid = lab.await_running_after(0).pids()[0];
    up.await_text("removed 2 MiB");
    assert_eq!(kept(), [true, false]);

    fill("vllm", 2 << 20);
    kill(pid);
    lab.await_running_after(1);
    assert_eq!(kept(), [true, true]);
}

#[test]
fn the_images_entrypoint_runs_only_if_asked_for() {
    let (image, lab) = (Image::import(&[]), Lab::new());
    let mut up = lab.up(&(contained("command = ['word']", &image) + "entrypoint = 'image'"));
    assert_eq!(up.await_exit(), Some(0));
    assert!(up.terminal().contains("its own entrypoint: word"));
}

#[test]
fn what_cannot_start_says_why_and_what_to_do() {
    let image = Image::publish();
    let job = contained("command = ['sleep', '600']", &image);
    for (job, socket, advice) in [
        (job.replace(&image.name, &format!("{}:none", image.name)), "", "check its name"),
        (job.clone() + "mounts = ['absent:/data']", "", "correct `container.mounts`"),
        (job.clone(), "unix:///nowhere/docker.sock", "there is no Docker at /nowhere/docker.sock"),
    ] {
        let lab = Lab::new();
        lab.write("supervisor.toml", job);
        let mut command = lab.command(["up"]);
        command.envs((!socket.is_empty()).then_some(("DOCKER_HOST", socket)));
        let mut up = lab.spawn(command);
        assert_eq!(up.await_exit(), Some(1));
        assert!(up.terminal().contains(advice), "{}", up.terminal());
        assert_eq!(lab.faults()[0].kind, "start-failed");
    }
}
