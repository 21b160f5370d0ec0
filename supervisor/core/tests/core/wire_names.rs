//! The names that are stored and sent stay those of the release.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use ringkeeper_core::signal::{Checkpoint, Ending, Sdk, Stopped};
use ringkeeper_core::spec::SYSTEM_JOB_PREFIX;
use ringkeeper_core::{
    Command, Incident, IncidentOutcome, Input, IntoEnumIterator, JobState, Kind, NodeState, Now,
    RankState, WallTime,
};
use ringkeeper_proto::env;
use serde::Serialize;

use crate::harness::{Harness, RUN};

/// Every variant's name, once it is known to parse back and to be what serde writes.
fn names<T: IntoEnumIterator + Display + FromStr + Serialize + PartialEq>() -> String {
    let name = |variant: T| {
        let name = variant.to_string();
        assert_eq!(serde_json::to_value(&variant).unwrap(), name);
        assert!(name.parse().ok() == Some(variant));
        name
    };
    T::iter().map(name).collect::<Vec<_>>().join(" ")
}

#[test]
fn the_names_are_those_of_the_release() {
    assert_eq!(names::<JobState>(), "starting running recovering waiting succeeded failed stopped");
    assert_eq!(names::<NodeState>(), "ready spare draining drained quarantined unreachable lost");
    assert_eq!(names::<RankState>(), "starting running waiting late silent exited unknown");
    assert_eq!(names::<IncidentOutcome>(), "cleared tolerated restarted stopped waiting");
    assert_eq!(
        names::<Kind>(),
        "rank-exited rank-frozen rank-stuck mismatch node-lost link-down gpu-fault \
         memory-pressure job-stalled start-failed unreachable straggler jitter \
         engine-corrupt gateway-failed"
    );
}

#[test]
fn an_incident_stored_without_an_outcome_gets_the_right_one_when_it_is_loaded() {
    let after = |job: &str, fault: fn(&mut Harness)| {
        let mut harness = Harness::new(3, &format!("nodes = 3\n{job}"));
        fault(&mut harness);
        harness.advance(4.0);
        harness.last_incident().clone()
    };
    let crash = |harness: &mut Harness| harness.exit(1, Ending::Signal(9));
    let pause = |harness: &mut Harness| {
        harness.rank(1).stopped = Some(Stopped { pid: 1, age: Duration::ZERO });
        harness.advance(1.0);
        harness.rank(1).stopped = None;
    };
    let incidents = [
        (after("", pause), IncidentOutcome::Cleared),
        (after("", |harness| harness.unheard.extend([2])), IncidentOutcome::Tolerated),
        (after("", crash), IncidentOutcome::Restarted),
        (after("restart.budget = 0", crash), IncidentOutcome::Stopped),
    ];
    for (incident, outcome) in incidents {
        assert_eq!(incident.outcome, outcome);
        let mut stored = serde_json::to_value(&incident).unwrap();
        stored.as_object_mut().unwrap().remove("outcome").unwrap();
        assert_eq!(serde_json::from_str::<Incident>(&stored.to_string()).unwrap(), incident);

        // A stored outcome stands, whatever the sentence says.
        let reworded = Incident { action: "other words".into(), ..incident };
        let stored = serde_json::to_string(&reworded).unwrap();
        assert_eq!(serde_json::from_str::<Incident>(&stored).unwrap(), reworded);
    }
}

/// The core must not depend on the generated code of `ringkeeper_proto`, so it spells these itself.
#[test]
fn ranks_get_the_variables_that_the_sdk_reads() {
    let mut harness = Harness::new(1, "");
    let checkpoint = Some(Checkpoint { step: 1, at: WallTime(0) });
    harness.rank(0).sdk = Some(Sdk { checkpoint, ..Sdk::default() });
    harness.advance(0.1);
    let given = harness.launches(0).remove(0).env;
    let ours: Vec<_> = given.keys().filter(|name| name.starts_with("RINGKEEPER_")).collect();
    assert_eq!(ours, [env::CHECKPOINT_STEP, env::CHECKPOINT_STORE, env::COLLECTIVE_TIMEOUT]);
    for name in [env::RANK, env::WORLD_SIZE, env::LOCAL_WORLD_SIZE] {
        assert!(given.contains_key(name), "{name}");
    }
    assert_eq!(SYSTEM_JOB_PREFIX, ringkeeper_proto::SYSTEM_JOB_PREFIX);
}

#[test]
fn a_job_is_stored_under_the_field_names_of_format_1() {
    let mut harness = Harness::new(1, "");
    let hold = Input::Command(Command::Hold(RUN, Duration::from_secs(1)));
    let commit = harness.cluster.step(Now::default(), hold).unwrap();
    let job = serde_json::to_value(&commit.jobs[0]).unwrap();
    let assert_has = |object: &serde_json::Value, names: &str| {
        for name in names.split(' ') {
            assert!(object.get(name).is_some(), "{name}");
        }
    };
    assert_has(
        &job,
        "checkpoint cooperative cuts epoch gateway hold homes largest open origin phase plan \
         prepared run spec streak url",
    );
    assert_has(
        &job["plan"],
        "engine_port head_address head_port proven roster seats stage unhooked",
    );
}
