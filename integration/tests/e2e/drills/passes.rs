//! Jobs that survive, and what is reported of them.

use std::fs;

use ringkeeper_host::Home;
use ringkeeper_integration::site::Site;
use ringkeeper_integration::{Lab, llm, repository, wait_for};

use super::{assert_passed, drill, faults, lab_with_own_network};
use crate::shell_job;

#[test]
fn the_stress_worker_survives_every_fault_that_applies_to_it() {
    let Some((lab, _network)) = lab_with_own_network() else { return };
    let report = drill(&lab, "--seed 7 --var silent=3s --var collective=4s --report out");
    assert_passed(
        &report,
        &[
            "kill recovered",
            "freeze recovered",
            "pause undisturbed",
            "stuck recovered",
            "slow undisturbed",
            "mismatch recovered",
            "lost-node recovered",
            "link-cut recovered",
            "one-way-cut recovered",
            "flapping-link undisturbed",
            "wrong-interface recovered",
            "kill-controller undisturbed",
            "kill-gateway skipped",
            "etcd-down skipped",
            "store-down undisturbed",
            "corrupt-checkpoint recovered",
            "two-at-once recovered",
            "during-recovery recovered",
        ],
    );
    let (freeze, gateway) = (&faults(&report)[1], &faults(&report)[12]);
    assert_eq!(freeze["target"]["pid"], freeze["incidents"][0]["culprits"][0]["pid"]);
    assert!(freeze["detected_ms"].as_u64() <= freeze["recovered_ms"].as_u64());
    assert!(gateway["passed"].is_null() && gateway["skipped"] == "the job has no gateway");

    // The faults that leave no incident did reach the ranks.
    let logs = lab.logs();
    assert!(logs.contains("cannot use the checkpoint store"), "{logs}");
    assert!(logs.contains("does not match its checksum"), "{logs}");
    let read = |name: &str| fs::read_to_string(lab.path("out").join(name)).unwrap();
    assert!(read("report.html").contains("<svg") && read("report.json").contains("\"seed\": 7"));
    assert!(read("junit.xml").contains(r#"tests="19" failures="0""#));
    wait_for("all to end", || lab.processes().is_empty().then_some(()));
}

#[test]
fn a_seed_repeats_the_faults_and_their_victims() {
    let schedule = |seed: u32| {
        let report =
            drill(&Lab::new(), &format!("--faults kill,mismatch --count 4 --gap 0s --seed {seed}"));
        let name = |it: &serde_json::Value| format!("{} {}", it["fault"], it["target"]["rank"]);
        faults(&report).iter().map(name).collect::<Vec<_>>()
    };
    let first = schedule(1);
    assert_eq!((first.len(), &first), (4, &schedule(1)));
    assert_ne!(first, schedule(2));
}

#[test]
fn a_job_that_may_not_restart_passes_by_ending_cleanly() {
    let lab = Lab::new();
    lab.write("job.toml", shell_job(2, "sleep 600 & wait") + "restart.budget = 0");
    let report = drill(&lab, "job.toml --faults kill,stuck,kill");
    assert_passed(&report, &["kill ended-cleanly", "stuck skipped", "kill ended-cleanly"]);
    assert!(faults(&report)[0]["recovered_ms"].is_null());
}

#[test]
fn a_server_keeps_the_text_of_the_drills_own_streams() {
    llm::fetch(llm::MODEL);
    let lab = Lab::new();
    fs::copy(repository("examples/llm/job.toml"), lab.path("job.toml")).unwrap();
    let report = drill(&lab, "job.toml --var port=0 --faults kill,kill-gateway,store-down");
    assert_passed(&report, &["kill recovered", "kill-gateway undisturbed", "store-down skipped"]);
    assert_eq!(report["throughput"]["unit"], "tokens");
    assert_eq!(report["notes"], serde_json::json!([]), "the text was compared");
}

#[test]
fn faults_reach_the_ranks_of_other_machines_and_the_leaders_way_to_etcd() {
    let Some(site) = Site::with_etcd(3) else { return };
    let job = "command = ['test-rank', '--step-ms', '50']\nnodes = 2\non = ['n1', 'n2']";
    site.machines[0].write("job.toml", job);
    let report = drill(&site.machines[0], "job.toml --faults kill,freeze,link-cut,etcd-down");
    assert_passed(
        &report,
        &["kill recovered", "freeze recovered", "link-cut recovered", "etcd-down undisturbed"],
    );
    assert_eq!(report["notes"], serde_json::json!([]), "each machine was searched for orphans");
    for machine in &site.machines[1..] {
        let runs = Home::at(machine.home()).unwrap().logged_runs();
        assert_eq!(runs, [1], "a fault takes no run number");
    }
}

#[test]
fn a_leader_without_etcd_is_replaced_and_the_ranks_beside_it_go_on() {
    let Some(site) = Site::with_etcd(3) else { return };
    let job = "command = ['test-rank', '--step-ms', '50']\nnodes = 2\non = ['n0', 'n1']";
    site.machines[0].write("job.toml", job);
    let report = drill(&site.machines[0], "job.toml --faults etcd-down");
    assert_passed(&report, &["etcd-down undisturbed"]);
    // Had renewals of its lease slipped through the cut, the leader would have stayed.
    assert_ne!(site.machines[0].status().controller.unwrap().machine, "n0");
}

#[test]
fn a_storm_kills_a_keeper_and_its_rank_is_named() {
    let arguments = "--storm --count 1 --seed 4 --var silent=1m --var collective=2m";
    let report = drill(&Lab::new(), arguments);
    assert_passed(&report, &["kill recovered"]);
    assert_eq!(report["notes"][0], "The storm's hits, 1 in all: kill keeper 1.");
    let evidence = faults(&report)[0]["incidents"][0]["evidence"][0].as_str().unwrap();
    assert!(evidence.contains("its keeper"), "{report:#}");
}
