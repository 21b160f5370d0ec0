//! An outage runs from the last progress before a fault to the first after it.

use std::time::Duration;

use ringkeeper_core::signal::{Counters, Ending, Gateway};
use ringkeeper_core::{Epoch, JobState};

use crate::harness::Harness;

/// A job that took a step 2 s ago.
fn stepping() -> Harness {
    let mut harness = Harness::new(1, "");
    harness.take_step(0);
    harness.advance(2.0);
    harness
}

fn outage(harness: &Harness, id: u64) -> Option<u64> {
    harness.incident(id).outage().map(|it| it.as_secs_f64().round() as u64)
}

#[test]
fn a_job_has_recovered_only_once_it_makes_progress() {
    let finish_a_collective = |harness: &mut Harness| {
        harness.rank(0).counters =
            vec![Counters { entered: 1, finished: 1, ..Counters::default() }];
    };
    let signs: [fn(&mut Harness); 2] = [|harness| harness.take_step(0), finish_a_collective];
    for make_progress in signs {
        let mut harness = stepping();
        assert!(harness.launches(0)[0].has_made_progress);
        harness.exit(0, Ending::Signal(9));
        harness.advance(30.0);
        assert_eq!((harness.job().state, harness.recovered()), (JobState::Running, 0));
        assert!(!harness.launches(0)[0].has_made_progress);

        make_progress(&mut harness);
        harness.advance(0.1);
        assert_eq!(outage(&harness, 1), Some(32));
    }
}

#[test]
fn a_fault_before_the_next_progress_belongs_to_the_same_outage() {
    let mut harness = stepping();
    for _ in 0..2 {
        harness.exit(0, Ending::Signal(9));
        harness.advance(5.0);
    }
    harness.take_step(0);
    harness.advance(0.1);
    assert_eq!([outage(&harness, 1), outage(&harness, 2)], [Some(12); 2]);
}

#[test]
fn an_outage_is_exact_although_no_controller_saw_either_end() {
    let mut harness = stepping();
    harness.kill_controller();
    harness.exit(0, Ending::Signal(9));
    harness.advance(40.0);
    harness.start_controller();
    harness.advance(1.0);
    harness.kill_controller();
    harness.advance(4.0);
    harness.take_step(0);
    harness.advance(60.0);
    harness.start_controller();
    assert_eq!(outage(&harness, 1), Some(47));
}

#[test]
fn a_power_cut_counts_from_when_the_node_last_saw_its_ranks() {
    let mut harness = Harness::new(1, "");
    harness.kill_controller();
    harness.advance(45.0);
    harness.nodes[0].last_seen_age = Some(Duration::from_secs(45));
    harness.reboot(0);
    harness.start_controller();
    harness.advance(1.0);
    assert_eq!(outage(&harness, 1), Some(45));
}

#[test]
fn a_server_recovers_with_a_token_unless_nobody_wants_one() {
    for (has_requests, expected) in [(true, 15), (false, 10)] {
        let mut harness = Harness::new(1, "serve = {}");
        let news = |answered, gave_token| Gateway {
            url: Some("http://127.0.0.1:8000".into()),
            answered: Epoch(answered),
            gave_token: Epoch(gave_token),
            has_requests,
            ..Gateway::default()
        };
        harness.report_gateway(news(1, 1));
        harness.take_step(0);
        harness.advance(100.0);
        harness.exit(0, Ending::Signal(9));
        harness.advance(10.0);
        harness.report_gateway(news(2, 1));
        harness.advance(5.0);
        harness.report_gateway(news(2, 2));
        assert_eq!(outage(&harness, 1), Some(expected));
    }
}

#[test]
fn a_program_that_shows_no_progress_must_outlive_the_attempt_that_failed() {
    let mut harness = Harness::new(1, "");
    for _ in 0..3 {
        harness.advance(8.0);
        harness.exit(0, Ending::Code(1));
    }
    harness.advance(15.0);
    assert_eq!((harness.blames().len(), harness.recovered()), (3, 0));
    harness.advance(5.0);
    assert_eq!(harness.recovered(), 3);

    // One that was killed gives no reason for doubt.
    harness.exit(0, Ending::Signal(9));
    harness.advance(1.0);
    assert_eq!(harness.recovered(), 4);
}
