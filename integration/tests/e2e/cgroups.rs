//! A rank's cgroup holds all that it starts, and is made only where it does no harm.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use ringkeeper_host::cgroup::Cgroup;
use ringkeeper_host::process::Identity;
use ringkeeper_integration::process::{freeze, kill, parent};
use ringkeeper_integration::{Lab, wait_for};

/// The first rank starts a child that has neither its environment nor its session.
const ESCAPING_JOB: &str = r#"command = ['sh', '-c', '''
test -e child || (env -i setsid sh -c 'echo $$ > child; exec sleep 200' &)
exec sleep 600''']"#;

/// Whether a process can be put in a new cgroup here. Each test gives a `name` of its own.
fn may_use_cgroups(lab: &Lab, name: &str) -> bool {
    let Some(cgroup) = Cgroup::create(&lab.path(name)) else { return false };
    let join = |procs| Command::new("echo").arg("0").stdout(procs).status();
    let has_joined = cgroup.procs_file().and_then(join).is_ok_and(|status| status.success());
    cgroup.remove();
    has_joined
}

fn membership(pid: u32) -> String {
    fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap()
}

/// The folders of the cgroups that the lab's first node has links to.
fn cgroups(lab: &Lab) -> Vec<PathBuf> {
    let files = fs::read_dir(lab.home().join("run/node-n0")).unwrap().map(|it| it.unwrap().path());
    let links = files.filter(|path| path.extension().is_some_and(|it| it == "cgroup"));
    links.filter_map(|link| fs::read_link(link).ok()).collect()
}

#[test]
fn no_child_escapes_when_its_keeper_and_node_daemon_are_killed_together() {
    let lab = Lab::new();
    if !may_use_cgroups(&lab, "escape") {
        return eprintln!("skipped: cgroups cannot be made here");
    }
    lab.write("supervisor.toml", ESCAPING_JOB);
    lab.run(["up", "--detach"]);
    let rank = lab.await_running_after(0).pids()[0];
    let child = wait_for("the child", || {
        Identity::of(fs::read_to_string(lab.path("child")).ok()?.trim().parse().ok()?)
    });
    let mut made = cgroups(&lab);

    let victims = [lab.status().nodes[0].pid, parent(rank)];
    victims.into_iter().for_each(freeze);
    victims.into_iter().for_each(kill);
    lab.await_running_after(1);
    wait_for("the child to end", || (!child.lives()).then_some(()));

    made.extend(cgroups(&lab));
    assert!(made.len() >= 2, "{made:?}");
    lab.run(["down"]);
    wait_for("the cgroups to go", || made.iter().all(|folder| !folder.exists()).then_some(()));
}

#[test]
fn a_woken_spare_keeps_its_cgroup_through_a_restart_of_the_node_daemon() {
    let lab = Lab::new();
    if !may_use_cgroups(&lab, "spare") {
        return eprintln!("skipped: cgroups cannot be made here");
    }
    let job = "command = ['ringkeeper-stress', '--pace', '50ms']\nrestart.warm = true\ntimeouts.silent = '60s'";
    let _up = lab.up(job);
    let first = lab.await_running_after(0).pids()[0];
    let spare = wait_for("a spare in a cgroup", || {
        let members = |folder: PathBuf| fs::read_to_string(folder.join("cgroup.procs")).ok();
        let mut pids = cgroups(&lab).into_iter().filter_map(|it| members(it)?.trim().parse().ok());
        pids.find(|pid: &u32| *pid != first)
    });
    kill(first);
    let woken = lab.await_running_after(1);
    assert_eq!(woken.pids(), [spare]);

    let old = lab.status().nodes[0].pid;
    kill(old);
    wait_for("a new daemon", || (lab.status().nodes.first()?.pid != old).then_some(()));
    let far = lab.await_running_after(1).ranks[0].step.unwrap_or(0) + 10;
    let after = lab.await_job("more steps", |job| job.ranks[0].step > Some(far));
    assert_eq!((after.epoch, after.pids()), (woken.epoch, vec![spare]));
}

#[test]
fn under_slurm_a_rank_stays_in_the_cgroup_of_the_job() {
    let lab = Lab::new();
    lab.write("supervisor.toml", "command = ['sleep', '600']");
    let mut up = lab.command(["up"]);
    up.env("SLURM_JOB_ID", "1");
    let up = lab.spawn(up);
    assert_eq!(membership(lab.await_running_after(0).pids()[0]), membership(up.pid()));
}
