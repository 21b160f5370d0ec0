//! A fault that can clear is named at once, and restarts the job only once its patience runs out.

use std::time::Duration;

use ringkeeper_core::IncidentOutcome::{Cleared, Restarted, Stopped, Tolerated, Waiting};
use ringkeeper_core::signal::{Counters, Ending, Gateway, Stall};
use ringkeeper_core::spec::{FileContext, JobFile, JobSpec};
use ringkeeper_core::{
    Cluster, Command, Epoch, JobState, Kind, NodeState, Origin, StoredState, Submitted,
};

use crate::harness::{Harness, RUN, name};

type Inject = fn(&mut Harness);

const FAULTS: [(Kind, Inject); 3] = [
    (Kind::RankFrozen, |harness| harness.freeze(1)),
    (Kind::LinkDown, |harness| harness.cut.extend([(0, 1), (1, 0)])),
    (Kind::NodeLost, |harness| harness.power_off(1)),
];

fn patient(keys: &str) -> Harness {
    Harness::new(3, &format!("nodes = 3\nrestart.patience = '20s'\n{keys}"))
}

fn heal(harness: &mut Harness) {
    harness.heal();
    harness.rank(1).stopped = None;
}

fn state(harness: &Harness) -> (JobState, u64) {
    (harness.job().state, harness.job().epoch.0)
}

#[test]
fn a_fault_that_clears_is_named_in_time_and_restarts_nothing() {
    for (kind, inject) in FAULTS {
        let mut harness = patient("");
        // No number of such faults puts a node in quarantine.
        for id in 1..=4 {
            inject(&mut harness);
            harness.advance(3.2);
            assert_eq!((harness.incident(id).kind, harness.incident(id).outcome), (kind, Waiting));
            let reason = format!("incident {id}, {kind}, has up to 20.0 s to clear");
            assert_eq!(harness.job().reason, Some(reason));

            harness.advance(16.0);
            heal(&mut harness);
            harness.advance(1.0);
            assert_eq!(state(&harness), (JobState::Running, 1));
            assert_eq!(
                (harness.last_incident().id, harness.last_incident().outcome),
                (id, Cleared)
            );
            assert_eq!(harness.last_incident().outage().unwrap().as_secs(), 19);
        }
        assert_eq!(harness.cluster.node_statuses()[1].state, NodeState::Ready);
    }
}

#[test]
fn a_fault_that_lasts_restarts_the_job_under_the_same_incident() {
    for (kind, inject) in FAULTS {
        let mut harness = patient("");
        inject(&mut harness);
        harness.advance(19.8);
        assert_eq!(state(&harness), (JobState::Waiting, 1));
        harness.advance(0.3);
        let incident = harness.last_incident();
        assert_eq!((incident.id, incident.kind, incident.outcome), (1, kind, Restarted));
        assert_eq!((incident.detected_after.as_secs(), harness.job().epoch), (3, Epoch(2)));
    }
}

#[test]
fn auto_is_a_tenth_of_the_last_start_up_to_30_s_unless_the_timeout_is_set() {
    let after_starts = |keys: &str, starts: &[f64]| {
        let mut harness = Harness::new(1, keys);
        for (index, seconds) in starts.iter().enumerate() {
            if index > 0 {
                harness.exit(0, Ending::Signal(9));
                harness.advance(1.0);
            }
            harness.advance(*seconds);
            harness.take_step(0);
            harness.advance(0.1);
        }
        harness.kill_controller();
        harness.start_controller();
        harness.job().patience.as_secs()
    };
    assert_eq!(after_starts("", &[120.0]), 12);
    assert_eq!(after_starts("restart.patience = 'auto'", &[120.0, 50.0]), 5);
    assert_eq!(after_starts("", &[600.0]), 30);
    assert_eq!(after_starts("timeouts.silent = '3s'", &[120.0]), 0);
    assert_eq!(after_starts("timeouts.silent = '3s'\nrestart.patience = '7s'", &[120.0]), 7);
}

#[test]
fn a_servers_start_lasts_until_its_engine_answers() {
    let mut harness = Harness::new(1, "serve = {}");
    harness.advance(90.0);
    harness.report_gateway(Gateway { answered: Epoch(1), ..Gateway::default() });
    assert_eq!(harness.job().patience.as_secs(), 9);
}

#[test]
fn an_exit_or_a_reboot_ends_the_wait_at_once() {
    let mut harness = patient("");
    harness.freeze(1);
    harness.advance(5.0);
    harness.exit(2, Ending::Signal(9));
    harness.advance(0.1);
    assert_eq!(harness.blames(), [(Kind::RankFrozen, vec![1]), (Kind::RankExited, vec![2])]);
    assert_eq!((harness.incident(1).outcome, harness.job().epoch), (Restarted, Epoch(2)));

    // A rank that gives up on the frozen one is its victim.
    let mut harness = patient("");
    harness.freeze(1);
    harness.advance(5.0);
    harness.exit(2, Ending::Code(1));
    harness.advance(0.1);
    assert_eq!(
        (harness.blames(), harness.job().epoch),
        (vec![(Kind::RankFrozen, vec![1])], Epoch(2))
    );

    let mut harness = patient("");
    harness.power_off(1);
    harness.advance(5.0);
    harness.heal();
    harness.reboot(1);
    assert_eq!(harness.job().epoch, Epoch(2));
}

#[test]
fn the_time_of_a_fault_counts_toward_no_other_timeout() {
    let mut harness = patient("timeouts.collective = '5s'\nserve = {}");
    let stalled_for = |seconds| Gateway {
        answered: Epoch(1),
        stall: Some(Stall { epoch: Epoch(1), age: Duration::from_secs(seconds), evidence: vec![] }),
        ..Gateway::default()
    };
    harness.report_gateway(stalled_for(0));
    for (rank, entered) in (0..).zip([8, 7, 8]) {
        harness.rank(rank).counters =
            vec![Counters { entered, finished: 7, ..Counters::default() }];
    }
    harness.freeze(1);
    harness.advance(15.0);
    harness.report_gateway(stalled_for(15));
    heal(&mut harness);
    harness.advance(4.5);
    assert_eq!((harness.blames().len(), state(&harness)), (1, (JobState::Running, 1)));

    harness.advance(1.0);
    assert_eq!(harness.last_incident().kind, Kind::RankStuck);
}

#[test]
fn a_new_controller_carries_on_with_the_wait() {
    let waited = || {
        let mut harness = patient("");
        harness.freeze(1);
        harness.advance(5.0);
        harness.kill_controller();
        harness.advance(10.0);
        harness.start_controller();
        harness.advance(4.5);
        assert_eq!(state(&harness), (JobState::Waiting, 1));
        harness
    };
    let (mut cleared, mut lasted) = (waited(), waited());
    heal(&mut cleared);
    for (harness, outcome) in [(&mut cleared, Cleared), (&mut lasted, Restarted)] {
        harness.advance(1.5);
        assert_eq!((harness.last_incident().id, harness.last_incident().outcome), (1, outcome));
        assert_eq!(harness.job().state, JobState::Running);
    }
}

#[test]
fn a_rank_whose_node_stops_reporting_has_not_been_seen_to_thaw() {
    let mut harness = patient("");
    harness.freeze(1);
    harness.advance(18.0);
    harness.unheard.insert(1);
    harness.advance(2.1);
    assert_eq!((harness.last_incident().id, harness.last_incident().outcome), (1, Restarted));
}

#[test]
fn nodes_that_return_one_link_at_a_time_stay_one_incident() {
    let mut harness = patient("");
    (1..3).for_each(|node| harness.power_off(node));
    harness.advance(5.0);
    harness.cut.retain(|(from, to)| *from != 0 && *to != 0);
    for node in 1..3 {
        harness.unheard.remove(&node);
        harness.advance(0.2);
    }
    harness.heal();
    harness.advance(1.0);
    assert_eq!(harness.blames(), [(Kind::NodeLost, vec![1, 2])]);
    assert_eq!(harness.last_incident().outcome, Cleared);
}

#[test]
fn a_hold_does_not_prolong_the_outage_of_a_fault_that_clears() {
    let mut harness = patient("");
    harness.take_step(0);
    harness.freeze(1);
    harness.advance(5.0);
    harness.command(Command::Hold(RUN, Duration::from_secs(600)));
    heal(&mut harness);
    harness.advance(2.0);
    assert_eq!((harness.last_incident().outcome, harness.recovered()), (Cleared, 0));
    harness.take_step(0);
    harness.advance(0.1);
    assert_eq!(harness.last_incident().outage().unwrap().as_secs(), 7);
}

#[test]
fn a_node_with_no_controller_waits_as_long() {
    assert_eq!(patient("").cluster.orders(&name(1)).vigils[0].silent.as_secs(), 20);
}

#[test]
fn faults_that_overlap_are_each_named_and_share_one_deadline() {
    let mut harness = patient("");
    harness.freeze(1);
    harness.advance(10.0);
    harness.freeze(2);
    harness.advance(4.0);
    heal(&mut harness);
    harness.advance(6.1);
    assert_eq!(harness.blames(), [(Kind::RankFrozen, vec![1]), (Kind::RankFrozen, vec![2])]);
    assert_eq!(harness.job().epoch, Epoch(2));
}

#[test]
fn no_incident_is_left_waiting_when_the_job_ends() {
    let mut harness = patient("");
    harness.freeze(1);
    harness.advance(5.0);
    harness.command(Command::Stop { run: RUN, reason: String::new() });
    assert_eq!(harness.last_incident().outcome, Tolerated);

    let mut harness = patient("restart.budget = 0");
    harness.freeze(1);
    harness.advance(21.0);
    assert_eq!((harness.last_incident().outcome, harness.job().state), (Stopped, JobState::Failed));
}

#[test]
fn a_wrong_value_is_refused_and_a_job_stored_without_one_is_still_its_file() {
    let parse = |keys| JobFile::parse(&format!("command = ['x']\n{keys}"), &FileContext::default());
    let error = parse("restart.patience = 5").unwrap_err().to_string();
    assert!(error.contains(r#"`restart.patience` must be "auto", or a duration"#), "{error}");

    let (mut cluster, spec) = (Cluster::new(StoredState::default()), parse("").unwrap().spec);
    cluster.submit(JobSpec { patience: None, ..spec.clone() }, Origin::default()).unwrap();
    assert_eq!(cluster.submit(spec, Origin::default()), Ok(Submitted::Existing(RUN)));
}
