//! A training job that has made progress and then does nothing has stalled. No other job has.

use std::time::Duration;

use ringkeeper_core::signal::{CounterKind, CounterSource, Counters, Ending, Process};
use ringkeeper_core::spec::{FileContext, JobFile};
use ringkeeper_core::{Command, Epoch, JobState, Kind, StartPhase};

use crate::harness::{Harness, RUN};

const IDLE: &str = "timeouts = { idle = '20s', busy = '50s' }";
const SHORT_WAITS: &str = "timeouts.collective = '3s'\ntimeouts.busy = '6s'";
const BOTH: &[u32] = &[0, 1];

fn count(harness: &mut Harness, rank: u32, entered: u64, finished: u64) {
    let (source, process) = (CounterSource::Hook, harness.rank(rank));
    process.counters = vec![Counters { source, entered, finished, ..Counters::default() }];
    process.first_progress_age.get_or_insert_default();
}

/// Two ranks that have just finished a collective.
fn training(keys: &str) -> Harness {
    let mut harness = Harness::new(2, &format!("nodes = 2\n{keys}"));
    BOTH.iter().for_each(|rank| count(&mut harness, *rank, 9, 9));
    harness
}

/// Two ranks of an engine that has just started, with no gateway.
fn engine() -> Harness {
    let mut harness = training(SHORT_WAITS);
    BOTH.iter().for_each(|rank| harness.rank(*rank).counters[0].source = CounterSource::Plugin);
    harness.rank(0).start.marks = vec![(StartPhase::FirstToken, Duration::ZERO)];
    harness
}

/// The second of the first verdict, if one comes within 70 s while rank 0 does `activity` and nothing else.
fn stalls_after(mut harness: Harness, activity: fn(&mut Process)) -> Option<u64> {
    (1..=70).find(|_| {
        for _ in 0..2 {
            activity(harness.rank(0));
            harness.rest(BOTH, 0.5);
        }
        !harness.blames().is_empty()
    })
}

#[test]
fn ranks_that_all_do_nothing_are_restarted_with_their_stacks() {
    let mut harness = training(IDLE);
    harness.rank(0).notes = vec!["in read".into()];
    harness.rank(1).notes = vec!["in stat".into()];
    harness.rest(BOTH, 19.9);
    assert_eq!((harness.blames(), harness.job().warnings), (vec![], vec![]));
    harness.rest(BOTH, 0.1);
    assert_eq!(
        (harness.blames(), harness.job().epoch),
        (vec![(Kind::JobStalled, vec![])], Epoch(2))
    );
    let evidence = &harness.last_incident().evidence;
    assert!(evidence[0].starts_with("for 20.0 s (`timeouts.idle`) no rank has"), "{evidence:?}");
    assert_eq!(evidence[1..], ["from rank 0:", "| in read", "from rank 1:", "| in stat"]);
}

#[test]
fn the_timeout_follows_the_longest_wait_for_a_rank_unless_it_is_set() {
    for (keys, expected) in [
        (SHORT_WAITS, Some(6)),
        ("timeouts = { collective = '30s', busy = '6s' }", Some(30)),
        ("timeouts = { collective = '3s', busy = '6s', idle = 'off' }", None),
    ] {
        assert_eq!(stalls_after(training(keys), |_| {}), expected, "{keys}");
    }
    let text = "command = ['x']\ntimeouts.idle = 0";
    let error = JobFile::parse(text, &FileContext::default()).unwrap_err().to_string();
    assert!(error.contains(r#"`timeouts.idle` must be "off", or a duration"#), "{error}");
}

#[test]
fn any_sign_of_life_in_any_rank_keeps_the_job_running() {
    let signs: [fn(&mut Process); 4] = [
        |it| it.start.inactive_for = Duration::ZERO,
        |it| it.gpu_idle = Some(Duration::ZERO),
        |it| it.counters[0].finished_age = Duration::ZERO,
        |it| (it.heartbeat_age, it.long_work_age) = (Some(Duration::ZERO), Some(Duration::ZERO)),
    ];
    assert_eq!(signs.map(|sign| stalls_after(training(IDLE), sign)), [None; 4]);
}

#[test]
fn a_file_system_that_never_answers_is_no_work_though_a_save_gets_the_busy_timeout() {
    let waits_for_a_disk = |it: &mut Process| it.idle = Duration::ZERO;
    assert_eq!(stalls_after(training(IDLE), waits_for_a_disk), Some(20));
    let saves = |it: &mut Process| it.long_work_age = Some(Duration::ZERO);
    assert_eq!(stalls_after(training(IDLE), saves), Some(50));
}

#[test]
fn a_job_that_never_showed_progress_or_waits_for_requests_is_left_alone() {
    assert_eq!(stalls_after(Harness::new(2, &format!("nodes = 2\n{IDLE}")), |_| {}), None);
    assert_eq!(stalls_after(training(&format!("intent = 'inference'\n{IDLE}")), |_| {}), None);
    assert_eq!(stalls_after(engine(), |_| {}), None);
}

#[test]
fn a_trainer_that_has_started_an_engine_is_watched() {
    assert_eq!(stalls_after(engine(), |it| it.counters[0].source = CounterSource::Hook), Some(6));
    assert_eq!(stalls_after(engine(), |it| it.step = Some(1)), Some(6));
}

#[test]
fn neither_a_hold_nor_a_node_that_is_not_heard_counts_as_idle_time() {
    let mut held = training(IDLE);
    held.command(Command::Hold(RUN, Duration::from_secs(30)));
    assert_eq!(stalls_after(held, |_| {}), Some(50));

    let mut harness = training(IDLE);
    harness.rank(1).start.inactive_for = Duration::from_secs(30);
    harness.advance(0.1);
    harness.unheard.insert(1);
    harness.rest(&[0], 100.0);
    assert_eq!(harness.blames(), [(Kind::Unreachable, vec![1])]);
}

#[test]
fn a_hang_right_after_a_restart_is_seen() {
    let mut harness = training(IDLE);
    harness.exit(1, Ending::Signal(9));
    harness.advance(1.0);
    harness.rest(BOTH, 20.0);
    assert_eq!(harness.blames()[1..], [(Kind::JobStalled, vec![])]);
}

#[test]
fn a_rank_that_its_idle_peer_waits_for_is_named() {
    let mut harness = training(IDLE);
    count(&mut harness, 0, 10, 9);
    harness.rest(BOTH, 20.0);
    assert_eq!(harness.blames(), [(Kind::RankStuck, vec![1])]);
}

#[test]
fn a_rank_that_never_exits_after_its_peers_is_named_and_tried_once_more() {
    let mut harness = training(IDLE);
    for _ in 0..2 {
        harness.exit(0, Ending::SUCCESS);
        harness.rest(&[1], 20.0);
        harness.advance(2.0);
    }
    assert_eq!(harness.blames(), [(Kind::JobStalled, vec![1]), (Kind::JobStalled, vec![1])]);
    assert_eq!(harness.job().state, JobState::Failed);
}

#[test]
fn a_rank_that_has_closed_its_groups_gets_a_minute_unless_the_timeout_is_set() {
    for (idle, expected) in [("", 60), ("timeouts.idle = '6s'", 6)] {
        let mut harness = training(&format!("{SHORT_WAITS}\n{idle}"));
        harness.exit(1, Ending::SUCCESS);
        harness.rank(0).counters[0].kind = CounterKind::OtherWaits;
        assert_eq!(stalls_after(harness, |_| {}), Some(expected));
    }
}

#[test]
fn ranks_that_are_busy_without_progress_are_warned_of_until_they_make_some() {
    let mut harness = training(IDLE);
    harness.advance(19.9);
    assert!(!harness.job().lacks_progress);
    harness.advance(0.2);
    let warning = "the ranks have been busy for over 20.0 s without progress (`timeouts.idle`)";
    assert_eq!(harness.job().warnings, [warning]);

    harness.start_controller();
    harness.advance(1.0);
    assert!(harness.job().lacks_progress);
    BOTH.iter().for_each(|rank| count(&mut harness, *rank, 10, 10));
    harness.advance(0.1);
    assert_eq!((harness.job().warnings, harness.blames()), (vec![], vec![]));
}
