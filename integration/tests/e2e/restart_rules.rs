//! When a job restarts, what it keeps, and what is recorded of its outage.

use ringkeeper_integration::json::Incident;
use ringkeeper_integration::process::{freeze, is_alive, kill, thaw};
use ringkeeper_integration::{Lab, wait_for};

use crate::drills::{assert_passed, drill};

/// Waits until the job has recovered from its newest fault.
#[track_caller]
fn await_recovery(lab: &Lab) -> Incident {
    wait_for("the recovery", || lab.faults().pop().filter(|it| it.recovered_at.is_some()))
}

#[test]
fn a_freeze_that_clears_restarts_nothing_though_the_controller_dies_and_a_kill_ends_the_wait() {
    let lab = Lab::new();
    let up = lab.up("command = ['test-rank']\nranks_per_node = 2\nrestart.patience = '1h'");
    let pids = lab.await_running_after(0).pids();
    freeze(pids[1]);
    up.await_text("rank-frozen, has up to 60 min to clear");
    let controller = || Some(lab.try_status()?.controller?.pid);
    let old = wait_for("the controller", controller);
    kill(old);
    wait_for("a new controller", || controller().filter(|new| *new != old));

    thaw(pids[1]);
    let incident = await_recovery(&lab);
    assert_eq!(incident.blame(), ("rank-frozen", vec![(1, pids[1])]));
    assert_eq!(incident.restarted, Some(false));
    assert!(incident.outage_ms >= Some(3000), "{incident:?}");
    up.await_text(&format!("recovered from incident {} in", incident.id));
    let job = lab.await_running_after(0);
    assert_eq!((job.epoch, job.pids()), (1, pids.clone()));

    freeze(pids[1]);
    lab.await_job("the second wait", |job| job.state == "waiting");
    kill(pids[1]);
    assert_eq!(await_recovery(&lab).restarted, Some(true));
}

#[test]
fn a_persistent_role_outlives_its_engine_and_is_replaced_when_it_is_killed() {
    let lab = Lab::new();
    let _up = lab.up("
        [[role]]
        name = 'weights'
        command = ['python3', '-m', 'http.server', '--bind', '127.0.0.1', '{port}']
        persist = true
        ready = 'http'
        ready_path = '/loaded'
        [[role]]
        name = 'engine'
        command = ['sleep', '600']");
    wait_for("two refusals", || (lab.logs().matches("\" 404").count() >= 2).then_some(()));
    assert_eq!(lab.status().jobs[0].ranks[0].pid, None);
    lab.write("loaded", "");

    let [engine, daemon] = lab.await_running_after(0).pids()[..] else { panic!("two ranks") };
    kill(engine);
    let second = lab.await_running_after(1);
    assert_eq!(second.pids()[1], daemon);

    kill(daemon);
    assert_ne!(lab.await_running_after(second.epoch).pids()[1], daemon);
    assert!(!is_alive(second.pids()[0]));
    assert!(await_recovery(&lab).blame().1.contains(&(1, daemon)));
}

#[test]
fn a_lone_rank_that_hangs_after_some_steps_is_restarted() {
    let lab = Lab::new();
    let command = "['test-rank', '--fault', 'hang', '--at', '20', '--once', 'hung']";
    let _up = lab.up(&format!("command = {command}\ntimeouts.idle = '3s'"));
    let incident = await_recovery(&lab);
    assert_eq!((incident.blame(), incident.restarted), (("job-stalled", vec![]), Some(true)));
    assert!(incident.evidence[0].contains("`timeouts.idle`"), "{incident:?}");
}

#[test]
fn a_drill_ends_a_pause_within_the_patience_and_holds_other_faults_past_it() {
    let lab = Lab::new();
    lab.write("job.toml", "command = ['test-rank']\nnodes = 2\nrestart.patience = '8s'");
    let report = drill(&lab, "job.toml --local-nodes 2 --faults pause,lost-node");
    assert_passed(&report, &["pause undisturbed", "lost-node recovered"]);
    let incidents = report["faults"][0]["incidents"].as_array().unwrap();
    assert!(incidents.iter().any(|it| it["kind"] == "rank-frozen"), "{report:#}");
}
