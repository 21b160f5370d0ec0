//! Gateways that fail, and what gateways report of a corrupt engine.

use std::time::Duration;

use ringkeeper_core::signal::{Corruption, Ending, Gateway, Process, Stall, Stopped};
use ringkeeper_core::{Command, Epoch, JobState, Kind, Part};

use crate::harness::{Harness, RUN, exit, name};

/// The report of a gateway to which the present epoch's engine has given a token.
fn serving(harness: &Harness) -> Gateway {
    let (url, epoch) = (Some("http://127.0.0.1:8000".into()), harness.job().epoch);
    Gateway { url, answered: epoch, gave_token: epoch, ..Gateway::default() }
}

fn listen(harness: &mut Harness) {
    harness.report_gateway(serving(harness));
    harness.advance(1.5);
}

fn started(nodes: usize, keys: &str) -> Harness {
    let mut harness = Harness::new(nodes, &format!("serve = {{}}\n{keys}"));
    listen(&mut harness);
    harness
}

fn gateway(harness: &mut Harness) -> &mut Process {
    let processes = harness.nodes.iter_mut().flat_map(|node| &mut node.processes);
    let gateways = processes.filter(|(slot, _)| slot.part == Part::Gateway);
    gateways.max_by_key(|(slot, _)| slot.launch).unwrap().1
}

/// Passes time in which no gateway can start on these nodes.
fn refuse_gateways(harness: &mut Harness, nodes: &[usize], seconds: u32) {
    for _ in 0..seconds * 10 {
        for node in nodes {
            let processes = harness.nodes[*node].processes.iter_mut();
            for (_, process) in processes.filter(|(slot, _)| slot.part == Part::Gateway) {
                let exit = process.exit.get_or_insert(exit(Ending::Code(1), false));
                exit.last_lines = vec!["cannot read the API keys".into()];
            }
        }
        harness.advance(0.1);
    }
}

#[test]
fn a_gateway_that_dies_or_freezes_is_replaced_and_leaves_an_incident_but_no_restart() {
    let faults: [(fn(&mut Process), _); 3] = [
        (|it| it.exit = Some(exit(Ending::Signal(9), false)), "was killed by SIGKILL"),
        (|it| it.exit = Some(exit(Ending::Code(101), false)), "exited with code 101"),
        (|it| it.stopped = Some(Stopped { pid: 1, age: Duration::ZERO }), "was frozen for"),
    ];
    let mut harness = started(1, "restart.budget = 0\ntimeouts.silent = '2s'");
    for (count, (strike, words)) in (1..).zip(faults) {
        let pid = harness.job().gateway_pid;
        strike(gateway(&mut harness));
        harness.advance(2.5);
        let incident = harness.last_incident();
        assert_eq!((incident.kind, incident.culprits[0].pid), (Kind::GatewayFailed, pid));
        assert!(incident.evidence[0].contains(words) && incident.recovered_at.is_none());
        assert!(harness.job().gateway_pid > pid);

        listen(&mut harness);
        assert_eq!((harness.blames().len(), harness.recovered()), (count, count));
        assert!(harness.last_incident().outage() >= Some(Duration::from_secs(2)));
        assert_eq!((harness.job().state, harness.job().epoch), (JobState::Running, Epoch(1)));
    }
}

#[test]
fn gateways_that_cannot_start_are_one_incident_under_any_controller_and_move_no_engine() {
    let mut harness = started(2, "");
    gateway(&mut harness).exit = Some(exit(Ending::Signal(9), false));
    refuse_gateways(&mut harness, &[0], 60);
    harness.start_controller();
    refuse_gateways(&mut harness, &[0], 60);
    assert_eq!(harness.job().state, JobState::Waiting);
    assert!(harness.job().reason.unwrap().contains("its gateway cannot start"));
    let evidence = &harness.last_incident().evidence;
    assert_eq!((evidence.len(), &*evidence[3]), (4, "| cannot read the API keys"));

    harness.advance(5.5);
    listen(&mut harness);
    assert_eq!((harness.blames(), harness.recovered()), (vec![(Kind::GatewayFailed, vec![])], 1));
    assert_eq!((harness.job().state, harness.job().epoch), (JobState::Running, Epoch(1)));
}

#[test]
fn a_gateway_that_is_lost_with_its_machine_has_no_incident_of_its_own() {
    let mut harness = started(2, "nodes = 2");
    harness.kill_controller();
    harness.reboot(0);
    harness.unheard.insert(1);
    harness.start_controller();
    harness.heal();
    harness.report(1);
    harness.advance(1.0);
    assert_eq!(harness.blames(), [(Kind::NodeLost, vec![0])]);
}

#[test]
fn a_replacement_that_never_listens_is_replaced_in_turn() {
    let mut harness = started(1, "");
    gateway(&mut harness).exit = Some(exit(Ending::Signal(9), false));
    harness.advance(59.0);
    let hung = harness.job().gateway_pid;
    harness.advance(2.0);
    assert!(harness.job().gateway_pid > hung);
    assert!(harness.last_incident().evidence[1].contains("did not listen"));
}

#[test]
fn a_job_tries_each_node_once_if_its_gateway_cannot_start_after_a_move() {
    for (size, ring) in [(1, "n2"), (2, "n1 n2")] {
        let mut harness = started(3, &format!("nodes = {size}\ntimeouts.startup = '30s'"));
        harness.command(Command::Drain(name(0)));
        refuse_gateways(&mut harness, &[1, 2], 100);
        assert_eq!((&*harness.ring(), harness.job().epoch), (ring, Epoch(3)));
        assert_eq!(harness.blames(), [(Kind::GatewayFailed, vec![])]);

        harness.advance(5.5);
        listen(&mut harness);
        assert_eq!((harness.job().state, harness.recovered()), (JobState::Running, 1));
    }
}

#[test]
fn a_stall_that_a_dead_gateway_reported_restarts_nothing() {
    let mut harness = started(1, "timeouts.collective = '5s'");
    let stall = Stall { epoch: Epoch(1), age: Duration::from_secs(6), ..Stall::default() };
    harness.report_gateway(Gateway { stall: Some(stall), ..serving(&harness) });
    gateway(&mut harness).exit = Some(exit(Ending::Signal(9), false));
    harness.advance(10.0);
    assert_eq!(harness.job().epoch, Epoch(1));
}

#[test]
fn a_corrupt_engine_is_restarted_and_only_real_answers_refill_the_budget() {
    for (has_served, faults, state) in [(false, 3, JobState::Failed), (true, 5, JobState::Running)]
    {
        let mut harness = started(1, "restart.budget = 2");
        for _ in 0..faults {
            let corruption =
                Corruption { epoch: harness.job().epoch, has_served, ..Corruption::default() };
            harness.report_gateway(Gateway { corruption: Some(corruption), ..serving(&harness) });
            harness.advance(2.0);
            listen(&mut harness);
        }
        assert_eq!(harness.blames(), vec![(Kind::EngineCorrupt, vec![0]); faults]);
        assert_eq!(harness.job().state, state);
    }
}

#[test]
fn the_first_healthy_answers_are_kept_for_later_gateways() {
    let mut harness = started(1, "");
    for answer in [" 4, 5", " 4"] {
        let healthy_answers = [("1, 2, 3,".into(), answer.into())].into();
        harness.report_gateway(Gateway { healthy_answers, ..serving(&harness) });
        harness.start_controller();
        assert_eq!(harness.cluster.healthy_answers(RUN).unwrap()["1, 2, 3,"], " 4, 5");
    }
}
