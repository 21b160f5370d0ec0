//! Seeded runs.

use ringkeeper_simulator::{Invariant, Sabotage, heartbeat_cost, replay, run_many};

#[test]
fn three_thousand_runs_break_no_promise_and_reach_every_kind_of_recovery() {
    let summary = run_many(0..3000, 5, None);
    assert!(summary.violations.is_empty(), "replay with --seed: {:#?}", summary.violations);

    let verdicts = [
        "rank-exited",
        "rank-frozen",
        "rank-stuck",
        "job-stalled",
        "node-lost",
        "link-down",
        "unreachable",
        "jitter",
    ];
    let moves = [
        "job shrank",
        "job grew",
        "rank started on a spare",
        "node ended its ranks alone",
        "node quarantined",
        "rank-frozen cleared",
        "link-down cleared",
        "node-lost cleared",
    ];
    for what in
        verdicts.map(|kind| format!("verdict {kind}")).into_iter().chain(moves.map(Into::into))
    {
        assert!(summary.coverage.contains_key(&what), "no run had {what:?}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..20 {
        assert_eq!(replay(seed), replay(seed));
        assert_ne!(replay(seed), replay(seed + 1));
    }
}

#[test]
fn each_sabotage_breaks_the_promise_that_it_should() {
    for (sabotage, invariant) in [
        (Sabotage::ActBeforeCommit, Invariant::CommitThenAct),
        (Sabotage::NoFence, Invariant::NumbersAreNeverReused),
        (Sabotage::ConstantIncarnation, Invariant::NoSlotStartsTwice),
        (Sabotage::NoWitnesses, Invariant::HarmlessFaultsRestartNothing),
        (Sabotage::SlowClock, Invariant::RightBlameInTime),
        (Sabotage::HastyLaunch, Invariant::NothingIsGivenTwice),
    ] {
        let violations = run_many(0..3000, 10, Some(sabotage)).violations;
        assert!(
            violations.values().any(|it| it.invariant == invariant),
            "{sabotage:?}: {violations:#?}"
        );
    }
}

#[test]
fn a_report_is_no_longer_in_a_larger_cluster() {
    assert!(heartbeat_cost::peers(256) <= heartbeat_cost::peers(8));
}
