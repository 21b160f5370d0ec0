//! Programs that know nothing of their supervisor.

use ringkeeper_integration::process::{freeze, is_alive, kill, parent};
use ringkeeper_integration::{Lab, wait_for};

use crate::shell_job;

fn pid_in(lab: &Lab, file: &str) -> u32 {
    wait_for(file, || {
        std::fs::read_to_string(lab.path(file)).ok()?.strip_suffix('\n')?.parse().ok()
    })
}

#[test]
fn sleep_is_restarted_when_killed_and_when_frozen() {
    let lab = Lab::new();
    let up = lab.up("command = ['sleep', '600']\n[timeouts]\nsilent = '1s'");
    let first = lab.await_running_after(0).pids()[0];
    assert_eq!(std::fs::read(format!("/proc/{first}/cmdline")).unwrap(), b"sleep\x00600\x00");
    kill(first);
    let second = lab.await_running_after(1).pids()[0];
    freeze(second);
    lab.await_running_after(2);

    assert!(!is_alive(second));
    let faults = lab.faults();
    let blames: Vec<_> = faults.iter().map(|it| it.blame()).collect();
    assert_eq!(blames, [("rank-exited", vec![(0, first)]), ("rank-frozen", vec![(0, second)])]);
    assert!(faults.iter().all(|incident| incident.recovered_at.is_some()));

    let terminal = up.await_text("recovered from incident 2 in");
    let host = &faults[0].culprits[0].host;
    assert!(terminal.contains(&format!("rank 0 (host {host}, pid {first}) was killed by SIGKILL")));
    assert!(terminal.contains("incident 2, rank-frozen, seen after 1."), "{terminal}");
}

#[test]
fn every_rank_restarts_but_only_the_dead_one_is_blamed() {
    let lab = Lab::new();
    let _up = lab.up(&shell_job(3, "echo port $MASTER_PORT; exec sleep 600"));
    let before = lab.await_running_after(0).pids();
    kill(before[1]);
    lab.await_running_after(1);

    assert!(!before.iter().copied().any(is_alive));
    let [incident] = &lab.faults()[..] else { panic!("{:?}", lab.faults()) };
    assert_eq!(incident.blame(), ("rank-exited", vec![(1, before[1])]));
    let logs =
        wait_for("six lines", || Some(lab.logs()).filter(|it| it.matches("port").count() == 6));
    let mut ports: Vec<_> =
        logs.lines().filter_map(|line| Some(line.split_once("port ")?.1)).collect();
    ports.dedup();
    assert_eq!(ports.len(), 2, "one port for each epoch: {logs}");
}

#[test]
fn a_stopped_child_freezes_its_rank() {
    let lab = Lab::new();
    let _up =
        lab.up(&(shell_job(1, "sleep 600 & echo $! > child; wait") + "[timeouts]\nsilent = '1s'"));
    let rank = lab.await_running_after(0).pids()[0];
    let child = pid_in(&lab, "child");
    freeze(child);
    lab.await_running_after(1);

    let incident = &lab.faults()[0];
    assert_eq!(incident.blame(), ("rank-frozen", vec![(0, rank)]));
    assert!(incident.evidence[0].contains(&format!("child, pid {child}, stopped")));
    assert!(!is_alive(child));
}

#[test]
fn a_killed_keeper_takes_its_whole_tree_along_and_the_rank_comes_back() {
    let lab = Lab::new();
    let _up = lab.up(&shell_job(1, "setsid sleep 600 & echo $! > child; wait"));
    let rank = lab.await_running_after(0).pids()[0];
    let child = pid_in(&lab, "child");
    kill(parent(rank));
    lab.await_running_after(1);

    assert!(!is_alive(rank) && !is_alive(child));
    assert_eq!(lab.faults()[0].blame(), ("rank-exited", vec![(0, rank)]));
}

#[test]
fn a_frozen_keeper_hides_no_death() {
    let lab = Lab::new();
    let _up = lab.up("command = ['sleep', '600']");
    let rank = lab.await_running_after(0).pids()[0];
    freeze(parent(rank));
    kill(rank);
    lab.await_running_after(1);
    assert_eq!(lab.faults()[0].blame(), ("rank-exited", vec![(0, rank)]));
}

#[test]
fn a_job_that_always_crashes_fails_with_its_last_lines() {
    let lab = Lab::new();
    let mut up = lab.up(&shell_job(1, "echo loading; printf 'out of cheese' >&2; exit 7"));
    assert_eq!(up.await_exit(), Some(1));

    let terminal = up.terminal();
    assert!(
        terminal.contains("exited with code 7\n  | loading\n  | out of cheese\n"),
        "{terminal}"
    );
    let reason = "5 restarts in a row made no progress (`restart.budget`)";
    assert!(terminal.ends_with(&format!("failed: {reason}; see `supervisor incidents 6`\n")));
    // The record outlives every process.
    assert_eq!(lab.processes(), [0; 0]);
    assert_eq!(lab.status().jobs[0].state, "failed");
    assert_eq!(lab.faults().len(), 6);
    assert_eq!(lab.logs().matches("out of cheese").count(), 6);
}

#[test]
fn ranks_may_finish_at_their_own_pace_in_the_environment_of_up() {
    let lab = Lab::new();
    let script = r#"[ $RANK = 0 ] || while [ ! -e go ]; do sleep 0.01; done
                    echo "{rank}/{world_size} $RANK $INHERITED $OWN {\"json\": 1}""#;
    lab.write("supervisor.toml", shell_job(2, script) + "[env]\nOWN = '{vars.v}'");
    let mut command = lab.command(["up", "--var", "v={rank} é"]);
    command.env("INHERITED", "yes");
    let mut up = lab.spawn(command);
    up.await_text(r#"[rank 0] 0/2 0 yes {rank} é {"json": 1}"#);
    lab.await_job("rank 1 alone", |job| job.state == "running" && job.ranks[0].pid.is_none());
    lab.write("go", "");

    assert_eq!(up.await_exit(), Some(0));
    assert!(up.terminal().contains("[rank 1] 1/2 1 yes"));
    assert_eq!(lab.status().jobs[0].state, "succeeded");
    assert!(lab.faults().is_empty());
}

#[test]
fn a_line_that_is_never_finished_is_shown() {
    let lab = Lab::new();
    lab.up(&shell_job(1, "printf Loading...; exec sleep 600")).await_text("[rank 0] Loading...");
}

#[test]
fn prepare_runs_once_before_the_first_launch() {
    let lab = Lab::new();
    let prepare = "prepare = ['sh', '-c', 'echo x >> prepared']";
    let _up = lab.up(&(shell_job(2, "test -e prepared && exec sleep 600") + prepare));
    kill(lab.await_running_after(0).pids()[0]);
    lab.await_running_after(1);
    assert_eq!(std::fs::read_to_string(lab.path("prepared")).unwrap(), "x\n");
    assert_eq!(lab.faults().len(), 1);
}

#[test]
fn a_start_that_cannot_work_is_not_tried_again() {
    let cases = [
        (
            "command = ['true']\nprepare = ['sh', '-c', 'echo no such model; exit 4']",
            "| no such model",
        ),
        ("command = ['./absent']\nprepare = ['true']", r#""./absent" was not found"#),
    ];
    for (job, reason) in cases {
        let lab = Lab::new();
        let mut up = lab.up(job);
        assert_eq!(up.await_exit(), Some(1));
        assert!(up.terminal().contains(reason), "{}", up.terminal());
        assert_eq!(lab.faults().iter().map(|it| &it.kind).collect::<Vec<_>>(), ["start-failed"]);
    }
}

#[test]
fn a_server_that_never_answers_fails_to_start() {
    let lab = Lab::new();
    let job = "command = ['sleep', '600']\nrestart.budget = 0\ntimeouts.startup = '2s'\nserve.listen = '127.0.0.1:0'";
    let mut up = lab.up(job);
    assert_eq!(up.await_exit(), Some(1));
    assert_eq!(lab.faults()[0].kind, "start-failed");
    assert_eq!(lab.processes(), [0; 0]);
}
