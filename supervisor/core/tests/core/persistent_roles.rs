//! Roles that outlive the restarts of the others.

use ringkeeper_core::signal::{Ending, Gateway, Stall};
use ringkeeper_core::spec::{FileContext, JobFile};
use ringkeeper_core::{Ability, Command, Epoch, JobState, NodeSoftware};

use crate::harness::{Harness, name};

const ENGINE: &str =
    "[[role]]\nname = 'engine'\ncommand = ['engine', '{head_port}', '{endpoints.weights}']";

fn job(keys: &str, weights: &str) -> String {
    format!("{keys}\n[[role]]\nname = 'weights'\npersist = true\n{weights}\n{ENGINE}")
}

/// Ranks 0 and 1 are engines, and ranks 2 and 3 their daemons. The third node is idle.
fn started(keys: &str, weights: &str) -> Harness {
    Harness::new(3, &job(&format!("nodes = 2\n{keys}"), weights))
}

fn commands(harness: &Harness, node: usize) -> Vec<Vec<String>> {
    harness.launches(node).into_iter().map(|it| it.command).collect()
}

/// The ranks that have the same process after `fault` as before.
fn kept(harness: &mut Harness, fault: impl FnOnce(&mut Harness)) -> Vec<usize> {
    let pids = |it: &Harness| Vec::from_iter(it.job().ranks.iter().map(|it| it.pid.unwrap()));
    let before = pids(harness);
    fault(harness);
    harness.advance(6.0);
    let after = pids(harness);
    (0..4).filter(|rank| before[*rank] == after[*rank]).collect()
}

#[test]
fn a_daemon_keeps_its_process_and_port_through_any_number_of_engines() {
    let mut harness = started("", "command = ['daemon', '{port}']");
    let before = commands(&harness, 0);
    for _ in 0..3 {
        assert_eq!(kept(&mut harness, |it| it.exit(1, Ending::Signal(9))), [2, 3]);
    }
    let after = commands(&harness, 0);
    assert_eq!((&after[1], &after[0][2]), (&before[1], &before[0][2]));
    assert_eq!(harness.job().state, JobState::Running);
    assert!(
        harness.last_incident().action.starts_with("restart every rank, but keep ranks 2 and 3")
    );
}

#[test]
fn a_daemon_is_replaced_for_its_own_fault_or_its_nodes_and_a_group_goes_with_it() {
    let faults: [fn(&mut Harness); 4] = [
        |it| it.exit(3, Ending::Signal(9)),
        |it| it.freeze(3),
        |it| it.power_off(1),
        |it| it.command(Command::Drain(name(1))),
    ];
    for fault in faults {
        assert_eq!(kept(&mut started("", "command = ['daemon']"), fault), [2]);
        assert_eq!(kept(&mut started("", "command = ['daemon']\ngroup = true"), fault), [0; 0]);
    }
}

#[test]
fn a_worker_outlives_a_head_that_exits_but_not_one_that_falls_silent() {
    let is_kept = |fault: fn(&mut Harness)| {
        let mut harness = started("", "command = ['daemon']\non = 'workers'");
        let before = harness.rank(2).pid;
        fault(&mut harness);
        harness.advance(6.0);
        assert_eq!((harness.job().state, harness.job().epoch), (JobState::Running, Epoch(2)));
        harness.rank(2).pid == before
    };
    assert!(is_kept(|it| it.exit(0, Ending::Signal(9))));
    assert!(!is_kept(|it| it.power_off(0)));
    assert!(!is_kept(|it| it.reboot(0)));
}

#[test]
fn every_engine_is_ended_and_none_starts_until_the_new_daemon_is_ready() {
    let mut harness = started("", "command = ['daemon']\nready = 'port'");
    (harness.rank(2).listens, harness.rank(3).listens) = (true, true);
    harness.advance(1.0);
    harness.exit(3, Ending::Signal(9));
    harness.advance(5.0);
    assert_eq!([commands(&harness, 0), commands(&harness, 1)], [[["daemon"]]; 2]);
    harness.rank(3).listens = true;
    harness.advance(1.0);
    assert_eq!(harness.job().state, JobState::Running);
}

#[test]
fn daemons_that_meet_at_the_head_are_a_group_with_a_port_of_its_own() {
    let mut harness = started("", "command = ['daemon', '{head_port}']");
    let port = |harness: &Harness, node, launch: usize| commands(harness, node)[launch][1].clone();
    let group_port = port(&harness, 0, 1);
    assert_eq!(port(&harness, 1, 1), group_port);
    for _ in 0..3 {
        assert_ne!(port(&harness, 0, 0), group_port);
        assert_eq!(kept(&mut harness, |it| it.exit(0, Ending::Signal(9))), [2, 3]);
    }
    assert_eq!(kept(&mut harness, |it| it.exit(2, Ending::Signal(9))), [0; 0]);
}

#[test]
fn a_hang_that_a_restart_did_not_cure_replaces_the_daemons_too() {
    let mut harness = started("serve = {}\ntimeouts.collective = '1s'", "command = ['daemon']");
    let hang = |harness: &mut Harness| {
        let Epoch(epoch) = harness.job().epoch;
        let stall = Stall { epoch: Epoch(epoch), age: harness.now, evidence: Vec::new() };
        let news = Gateway { answered: Epoch(epoch), stall: Some(stall), ..Gateway::default() };
        harness.report_gateway(news);
    };
    assert_eq!(kept(&mut harness, hang), [2, 3]);
    assert_eq!(kept(&mut harness, hang), [0; 0]);
}

#[test]
fn a_node_that_cannot_ask_over_http_is_refused_by_name() {
    let mut harness = Harness::new(1, &job("", "command = ['daemon']\nready = 'http'"));
    let reason = harness.job().reason.unwrap();
    assert!(
        reason.contains("n0 runs Ringkeeper") && reason.contains("ready = \"http\""),
        "{reason}"
    );

    let software = NodeSoftware { version: None, abilities: [Ability::HttpReadiness].into() };
    harness.cluster.set_software(name(0), software);
    harness.advance(1.0);
    assert_eq!(harness.launches(0)[0].awaited_path.as_deref(), Some("/health"));
}

#[test]
fn a_role_is_left_out_while_its_variable_is_empty() {
    let roles = |value: &str| {
        let text = "vars.cache = ''\n[[role]]\nname = 'a'\nwhen = '{vars.cache}'\ncommand = ['a']\n\
                    [[role]]\nname = 'b'\ncommand = ['b']";
        let context =
            FileContext { vars: [("cache".into(), value.into())].into(), ..FileContext::default() };
        JobFile::parse(text, &context).unwrap().spec.roles.len()
    };
    assert_eq!((roles(""), roles("on")), (1, 2));
}

#[test]
fn keys_that_cannot_work_are_refused() {
    let alone = |keys| format!("[[role]]\nname = 'a'\ncommand = ['a']\n{keys}");
    for (text, expected) in [
        (alone("persist = true"), "is the last to start, so it cannot persist"),
        (alone("group = true"), "is only for a persistent role"),
        (alone("ready_path = '/up'"), "is only for a role that is asked over HTTP"),
        (alone("ready = 'http'\nready_path = 'up'"), "must be the path of a URL"),
        (alone("ready = 'http'\nready_path = '/a b'"), "must be the path of a URL"),
        (alone("when = false"), "must be a variable"),
        (job("", "command = ['a', '{engine_port}']"), "which a restart changes"),
        (job("", "command = ['a']\nenv.A = '{endpoints.engine}'"), "which a restart changes"),
    ] {
        let error = JobFile::parse(&text, &FileContext::default()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
