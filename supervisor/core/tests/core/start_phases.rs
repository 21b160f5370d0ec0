//! The phases of an engine's start, the estimate, and starts that hang.

use std::time::Duration;

use ringkeeper_core::StartPhase::{self, Compile, FirstToken, Graphs, Imports, Weights};
use ringkeeper_core::signal::{Ending, Gateway, Process};
use ringkeeper_core::spec::{FileContext, JobFile};
use ringkeeper_core::{Command, JobState, Kind, Origin, Part, PhaseTime, RunId};

use crate::harness::{Harness, RUN, exit};

fn job(engine: &str, rest: &str) -> String {
    format!(
        "name = 'chat'\nnodes = 2\n{rest}\n[serve]\nlisten = '127.0.0.1:0'\nengine = '{engine}'"
    )
}

/// Has rank 0 enter each phase in turn, and stay in it for so many seconds.
fn pass_through(harness: &mut Harness, phases: &[(StartPhase, f64)]) {
    for (phase, seconds) in phases {
        let head = harness.rank(0);
        head.start.marks.push((*phase, head.age));
        harness.advance(*seconds);
    }
}

fn answer(harness: &mut Harness) {
    let epoch = harness.job().epoch;
    harness.report_gateway(Gateway { answered: epoch, gave_token: epoch, ..Gateway::default() });
    harness.advance(0.1);
    assert_eq!(harness.job().state, JobState::Running);
}

/// A job whose first start has taken 30 seconds.
fn started(rest: &str) -> Harness {
    let mut harness = Harness::new(2, &job("vllm", rest));
    harness.advance(9.0);
    pass_through(&mut harness, &[(Weights, 18.0), (FirstToken, 2.0)]);
    answer(&mut harness);
    harness
}

fn crash(harness: &mut Harness) {
    let epoch = harness.job().epoch;
    harness.exit(0, Ending::Signal(9));
    while harness.job().epoch == epoch || harness.job().ranks[0].pid.is_none() {
        harness.advance(0.1);
    }
}

fn seconds(phases: &[PhaseTime]) -> Vec<(String, u64)> {
    phases.iter().map(|it| (it.phase.to_string(), it.took.as_secs_f64().round() as u64)).collect()
}

#[track_caller]
fn assert_phases(phases: &[PhaseTime], expected: &[(&str, u64)]) {
    let expected: Vec<_> = expected.iter().map(|(name, took)| (name.to_string(), *took)).collect();
    assert_eq!(seconds(phases), expected);
}

/// Lets the ranks do nothing for so many seconds, except for what `work` says of rank 1.
fn wait(harness: &mut Harness, seconds: u32, work: impl Fn(&mut Process)) {
    for _ in 0..seconds {
        (0..2).for_each(|rank| harness.rank(rank).start.inactive_for += Duration::from_secs(1));
        work(harness.rank(1));
        harness.advance(1.0);
    }
}

fn failed_starts(harness: &Harness) -> usize {
    harness.blames().iter().filter(|(kind, _)| *kind == Kind::StartFailed).count()
}

#[test]
fn an_incident_has_the_phases_of_the_start_that_ended_it() {
    let mut harness = started("");
    crash(&mut harness);
    harness.advance(3.0);
    let visits = [(Weights, 4.0), (Compile, 5.0), (Graphs, 1.0), (Compile, 2.0), (Graphs, 5.0)];
    pass_through(&mut harness, &visits);
    pass_through(&mut harness, &[(FirstToken, 1.0)]);
    answer(&mut harness);
    let expected =
        [("imports", 3), ("weights", 4), ("compile", 7), ("graphs", 6), ("first-token", 1)];
    let phases = &harness.last_incident().phases;
    assert_eq!(phases[0].phase, StartPhase::Launch);
    assert_phases(&phases[1..], &expected);
    assert_eq!(harness.job().last_start, *phases);
}

#[test]
fn an_engine_without_imports_or_without_known_lines_is_given_no_phase_that_it_lacks() {
    let mut harness = Harness::new(2, &job("llama-cpp", ""));
    assert_eq!(harness.job().start, None);
    pass_through(&mut harness, &[(Weights, 4.0), (FirstToken, 1.0)]);
    answer(&mut harness);
    assert_phases(&harness.job().last_start, &[("launch", 0), ("weights", 5), ("first-token", 1)]);

    let mut harness = Harness::new(2, &job("vllm", ""));
    harness.advance(6.0);
    answer(&mut harness);
    assert_phases(&harness.job().last_start, &[("launch", 0), ("start", 7)]);
}

#[test]
fn the_estimate_is_what_the_last_start_took_from_this_phase_on() {
    let progress = |harness: &Harness| {
        let start = harness.job().start?;
        Some((start.phase, start.estimate.map(|it| it.as_secs_f64().round() as u64)))
    };
    assert_eq!(progress(&Harness::new(2, &job("vllm", ""))), Some((Imports, None)));
    let mut harness = started("");
    assert_eq!(progress(&harness), None);
    crash(&mut harness);
    assert_eq!(progress(&harness), Some((Imports, Some(30))));
    pass_through(&mut harness, &[(Weights, 1.0)]);
    assert_eq!(progress(&harness), Some((Weights, Some(20))));
}

#[test]
fn a_new_run_expects_a_cold_start_of_the_same_command_and_nothing_of_another() {
    let inherited = |was_warm: bool, command: &str| {
        let mut harness = started("");
        crash(&mut harness);
        harness.rank(0).started_warm = was_warm;
        pass_through(&mut harness, &[(Weights, 5.0)]);
        answer(&mut harness);
        harness.command(Command::Stop { run: RUN, reason: String::new() });
        harness.advance(1.0);
        let text = format!("command = ['{command}']\n{}", job("vllm", ""));
        let spec = JobFile::parse(&text, &FileContext::default()).unwrap().spec;
        harness.cluster.submit(spec, Origin::default()).unwrap();
        harness.advance(1.0);
        let phases = harness.cluster.job_status(RunId(2)).unwrap().last_start;
        seconds(&phases).into_iter().find(|(name, _)| name == "weights").map(|(_, took)| took)
    };
    assert_eq!(inherited(false, "x"), Some(5));
    assert_eq!(inherited(true, "x"), Some(18));
    assert_eq!(inherited(false, "another"), None);
}

#[test]
fn a_start_that_is_overdue_and_does_nothing_fails_and_the_next_gets_twice_as_long() {
    let mut harness = started("");
    crash(&mut harness);
    pass_through(&mut harness, &[(Weights, 0.1)]);
    wait(&mut harness, 88, |_| {});
    assert_eq!(failed_starts(&harness), 0);
    wait(&mut harness, 3, |_| {});
    assert_eq!(failed_starts(&harness), 1);
    let evidence = &harness.last_incident().evidence[0];
    assert!(evidence.contains("hangs in the phase `weights`"), "{evidence}");

    wait(&mut harness, 175, |_| {});
    assert_eq!(failed_starts(&harness), 1);
    wait(&mut harness, 15, |_| {});
    assert_eq!(failed_starts(&harness), 2);
}

#[test]
fn a_slow_start_does_not_fail_early_while_any_rank_works_or_if_it_is_the_first() {
    let signs: [fn(&mut Process); 3] = [
        |it| it.start.inactive_for = Duration::ZERO,
        |it| it.idle = Duration::ZERO,
        |it| it.gpu_idle = Some(Duration::ZERO),
    ];
    for work in signs {
        let mut harness = started("");
        crash(&mut harness);
        wait(&mut harness, 300, work);
        assert_eq!(failed_starts(&harness), 0);
        // The work may pause for as long as `timeouts.collective`.
        let pause =
            |it: &mut Process| it.gpu_idle = it.gpu_idle.map(|it| it + Duration::from_secs(1));
        wait(&mut harness, 58, pause);
        assert_eq!(failed_starts(&harness), 0);
        wait(&mut harness, 4, pause);
        assert_eq!(failed_starts(&harness), 1);
    }
    let mut harness = Harness::new(2, &job("vllm", ""));
    wait(&mut harness, 300, |_| {});
    assert_eq!(failed_starts(&harness), 0);
}

#[test]
fn an_engine_is_not_blamed_for_idling_while_no_gateway_can_ask_it() {
    let mut harness = started("");
    crash(&mut harness);
    for _ in 0..30 {
        let processes = harness.nodes[0].processes.iter_mut();
        for (_, gateway) in processes.filter(|(slot, _)| slot.part == Part::Gateway) {
            gateway.exit.get_or_insert(exit(Ending::Signal(9), false));
        }
        wait(&mut harness, 5, |_| {});
    }
    assert_eq!(failed_starts(&harness), 0);
    wait(&mut harness, 60, |_| {});
    assert_eq!(failed_starts(&harness), 1);
}

#[test]
fn only_a_restart_that_has_not_failed_before_is_offline() {
    let offline = |harness: &Harness| {
        let rank = harness.launches(1).into_iter().find(|it| it.slot.part != Part::Gateway);
        rank.unwrap().env.get("HF_HUB_OFFLINE").cloned()
    };
    assert_eq!(offline(&Harness::new(2, &job("vllm", "restart.offline = true"))), None);
    let mut harness = started("restart.offline = true");
    crash(&mut harness);
    assert_eq!(offline(&harness).as_deref(), Some("1"));
    harness.advance(1.0);
    crash(&mut harness);
    assert_eq!(offline(&harness), None);

    assert_eq!(offline(&started("")), None);
    let overridden = started("restart.offline = true\nenv.HF_HUB_OFFLINE = '0'");
    assert_eq!(offline(&overridden).as_deref(), Some("0"));
}

#[test]
fn a_restart_on_another_node_may_download() {
    let mut harness = Harness::new(3, &job("vllm", "restart.offline = true"));
    answer(&mut harness);
    harness.power_off(1);
    harness.advance(10.0);
    assert_eq!(harness.ring(), "n0 n2");
    assert!(harness.launches(2).iter().all(|it| !it.env.contains_key("HF_HUB_OFFLINE")));
    answer(&mut harness);
    assert_eq!(harness.launches(2)[0].env["HF_HUB_OFFLINE"], "1");
}
