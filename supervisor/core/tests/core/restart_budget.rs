//! A job that always fails stops, and one that gets further each time does not.

use std::time::Duration;

use ringkeeper_core::signal::{Counters, Ending, Gateway};
use ringkeeper_core::spec::{FileContext, JobFile};
use ringkeeper_core::{Command, Epoch, JobState};

use crate::harness::{Harness, name};

const ERROR: Ending = Ending::Code(1);
const KILL: Ending = Ending::Signal(9);
const CRASH: Ending = Ending::Signal(11);
const UNLIMITED: &str = "restart.budget = 'unlimited'\nserve = {}";

/// Ends an attempt, and returns how long it took until the next had started or the job had failed.
fn fail(harness: &mut Harness, how: Ending) -> Duration {
    let failed_at = harness.now;
    harness.exit(0, how);
    harness.advance(0.1);
    while harness.job().state != JobState::Failed && harness.job().ranks[0].pid.is_none() {
        harness.advance(0.1);
    }
    harness.now - failed_at
}

/// The restarts after which a job stops, if it does within 50. Each attempt does `work`, which is
/// given the attempt's number, and then ends.
fn stops_after(job: &str, how: Ending, work: impl Fn(&mut Harness, u64)) -> Option<u64> {
    let mut harness = Harness::new(1, job);
    (0..50).find(|attempt| {
        harness.advance(0.5);
        work(&mut harness, *attempt);
        fail(&mut harness, how.clone());
        harness.job().state == JobState::Failed
    })
}

fn finish_collectives(harness: &mut Harness, count: u64) {
    harness.rank(0).counters =
        vec![Counters { entered: count, finished: count, ..Counters::default() }];
    harness.advance(0.1);
}

#[test]
fn the_first_restart_is_immediate_and_the_rest_back_off() {
    let mut harness = Harness::new(1, "restart.budget = 9");
    let waits = [(); 9].map(|()| fail(&mut harness, ERROR).as_millis() / 500 * 500);
    assert_eq!(waits, [0, 500, 1000, 2000, 4000, 8000, 16_000, 30_000, 30_000]);
}

#[test]
fn a_job_that_always_fails_stops_whatever_its_start_times() {
    let in_turn = |seconds: [f64; 2]| {
        move |harness: &mut Harness, attempt: u64| harness.advance(seconds[attempt as usize % 2])
    };
    assert_eq!(stops_after("", ERROR, in_turn([1.0, 12.0])), Some(5));
    assert_eq!(stops_after("", CRASH, in_turn([1.0, 12.0])), Some(5));
    assert_eq!(stops_after("", ERROR, in_turn([300.0, 100.0])), Some(5));
    assert_eq!(stops_after("", KILL, in_turn([12.0, 1.0])), Some(5));
    assert_eq!(stops_after("", KILL, in_turn([300.0, 100.0])), Some(5));
    assert_eq!(stops_after("", KILL, in_turn([70.0, 120.0])), Some(6));
}

#[test]
fn a_job_that_shows_no_progress_gets_further_by_outliving_any_start() {
    let run = |harness: &mut Harness, _| harness.advance(120.0);
    assert_eq!(stops_after("timeouts.startup = '2m'", ERROR, run), None);
}

#[test]
fn time_is_no_progress_for_a_job_that_has_shown_some() {
    let once = |harness: &mut Harness, attempt| match attempt {
        0 => finish_collectives(harness, 100),
        _ => harness.advance(20.0 * attempt as f64),
    };
    assert_eq!(stops_after("", KILL, once), Some(5));
}

#[test]
fn steps_count_only_past_the_highest_so_far() {
    let reach = |step: fn(u64) -> u64| {
        move |harness: &mut Harness, attempt| {
            harness.rank(0).step = Some(step(attempt));
            finish_collectives(harness, 100);
        }
    };
    assert_eq!(stops_after("", KILL, reach(|_| 50)), Some(5));
    assert_eq!(stops_after("", ERROR, reach(|attempt| 50 + attempt)), None);
}

#[test]
fn a_job_that_finishes_collectives_between_its_faults_goes_on() {
    let twice_as_far_at_times = |harness: &mut Harness, attempt: u64| {
        finish_collectives(harness, if attempt.is_multiple_of(10) { 200 } else { 100 });
    };
    assert_eq!(stops_after("", KILL, twice_as_far_at_times), None);
    assert_eq!(stops_after("", ERROR, |it, attempt| finish_collectives(it, 1 + attempt)), None);

    // The counters are gone before the exit if the script closes its group.
    let work_and_close = |harness: &mut Harness, attempt| {
        finish_collectives(harness, [900, 40, 300][attempt as usize % 3]);
        harness.rank(0).counters.clear();
    };
    assert_eq!(stops_after("", ERROR, work_and_close), None);
}

#[test]
fn a_job_that_always_fails_at_the_same_collective_stops() {
    assert_eq!(stops_after("", ERROR, |it, _| finish_collectives(it, 1)), Some(5));
    assert_eq!(stops_after("", KILL, |it, _| finish_collectives(it, 1)), Some(15));
    let bad_batch = |it: &mut Harness, attempt| finish_collectives(it, 1234 - attempt % 2);
    assert_eq!(stops_after("", ERROR, bad_batch), Some(15));
    assert_eq!(stops_after("", CRASH, bad_batch), Some(15));
    assert_eq!(stops_after("", KILL, bad_batch), Some(35));
}

#[test]
fn a_job_that_works_for_long_before_each_failure_goes_on() {
    let fail_late = |collectives| {
        stops_after("timeouts.startup = '20s'", ERROR, |harness, _| {
            harness.advance(20.0);
            finish_collectives(harness, collectives);
        })
    };
    assert_eq!((fail_late(1234), fail_late(1)), (None, Some(5)));
}

#[test]
fn an_unlimited_budget_keeps_a_server_that_has_once_answered_retrying() {
    let mut harness = Harness::new(1, UNLIMITED);
    harness.report_gateway(Gateway { answered: Epoch(1), ..Gateway::default() });
    let waits = [(); 20].map(|()| fail(&mut harness, ERROR).as_secs());
    assert_eq!(waits[19], 30);

    // Even a program that cannot be run may come back, as when Docker has been restarted.
    fail(&mut harness, Ending::NotStarted("Docker does not answer".into()));
    assert_eq!((harness.job().state, harness.blames().len()), (JobState::Recovering, 21));
}

#[test]
fn an_unlimited_budget_remembers_an_attempt_that_ended_with_no_fault() {
    let answer = |harness: &mut Harness| {
        harness.report_gateway(Gateway { answered: Epoch(1), ..Gateway::default() });
    };
    let jobs: [(_, fn(&mut Harness)); 2] =
        [(UNLIMITED, answer), ("restart.budget = 'unlimited'", |it| it.take_step(0))];
    for (job, get_going) in jobs {
        let mut harness = Harness::new(2, job);
        get_going(&mut harness);
        harness.advance(1.0);
        harness.command(Command::Drain(name(0)));
        harness.advance(2.0);
        assert_eq!((harness.ring(), harness.blames()), ("n1".into(), vec![]));
        for _ in 0..10 {
            fail(&mut harness, ERROR);
        }
        assert_ne!(harness.job().state, JobState::Failed, "{job}");
    }
}

#[test]
fn an_unlimited_budget_stops_a_server_that_has_never_answered() {
    let start = |harness: &mut Harness, attempt| finish_collectives(harness, 100 + attempt);
    assert_eq!(stops_after(UNLIMITED, ERROR, start), Some(5));
    assert_eq!(stops_after(UNLIMITED, Ending::NotStarted("no such image".into()), start), Some(0));
}

#[test]
fn a_wrong_budget_is_refused_with_both_of_its_forms() {
    let text = "command = ['x']\nrestart.budget = 'infinite'";
    let error = JobFile::parse(text, &FileContext::default()).unwrap_err().to_string();
    assert!(error.contains(r#"a whole number from 0 to 1000000, or "unlimited""#), "{error}");
}
