//! A rank that leaves its peers is blamed, and not the peers that fail for want of it.

use ringkeeper_core::Kind;
use ringkeeper_core::signal::{CounterKind, CounterSource, Counters, Diagnosis, Ending};

use crate::harness::Harness;

const HUNG_UP: &str = "RuntimeError: [gloo/transport/tcp/pair.cc:544] Connection closed by peer";

/// Three ranks with the hook, which have finished some collectives.
fn training() -> Harness {
    let mut harness = Harness::new(1, "ranks_per_node = 3");
    for rank in 0..3 {
        let group =
            Counters { source: CounterSource::Hook, entered: 9, finished: 9, ..<_>::default() };
        let (kind, communicator) = (CounterKind::OtherWaits, 1 + u64::from(rank));
        let others = Counters { source: CounterSource::Hook, kind, communicator, ..<_>::default() };
        harness.rank(rank).counters = vec![others, group];
        harness.rank(rank).first_progress_age.get_or_insert_default();
    }
    harness
}

fn close_groups(harness: &mut Harness, rank: u32, handling: Option<&str>) {
    harness.rank(rank).counters.truncate(1);
    harness.rank(rank).notes.extend(handling.map(|it| format!("is handling an exception: {it}")));
}

fn lose_a_peer(harness: &mut Harness, rank: u32, error: &str) {
    harness.exit(rank, Ending::Code(1));
    harness.rank(rank).diagnosis =
        Diagnosis { errors: vec![error.into()], lost_a_peer: true, ..Diagnosis::default() };
}

/// The ranks that the one incident blames once it is final, and its evidence.
fn outcome(mut harness: Harness) -> (Vec<u32>, String) {
    harness.advance(5.0);
    let [(Kind::RankExited, ranks)] = &harness.blames()[..] else {
        panic!("{:?}", harness.blames())
    };
    (ranks.clone(), harness.last_incident().evidence.join("\n"))
}

#[test]
fn a_rank_that_exits_early_with_code_0_is_blamed_for_its_peers_errors() {
    let mut harness = training();
    harness.exit(1, Ending::SUCCESS);
    harness.advance(1.0);
    [0, 2].into_iter().for_each(|rank| lose_a_peer(&mut harness, rank, HUNG_UP));
    let (ranks, evidence) = outcome(harness);
    assert_eq!(ranks, [1]);
    assert!(evidence.contains("exited with code 0 while it was still needed"), "{evidence}");
    assert!(evidence.contains(&format!("rank 0: {HUNG_UP}")), "{evidence}");
}

#[test]
fn a_rank_that_finished_is_not_blamed_for_a_much_later_error_or_a_failed_upload() {
    for (later, error, culprit) in [
        (100.0, HUNG_UP, 0),
        (1.0, "ConnectionResetError: [Errno 104] Connection reset by peer", 0),
        (1.0, "OSError: error sending request: Connection reset by peer (os error 104)", 0),
        (1.0, "curl: (56) Recv failure: Connection reset by peer", 0),
        (1.0, "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection reset by peer", 2),
    ] {
        let mut harness = training();
        [1, 2].into_iter().for_each(|rank| harness.exit(rank, Ending::SUCCESS));
        harness.advance(later);
        lose_a_peer(&mut harness, 0, error);
        assert_eq!(outcome(harness).0, [culprit], "{error}");
    }
}

#[test]
fn a_rank_that_raises_and_cleans_up_slowly_is_blamed_with_its_exception() {
    let error = "ValueError: the real bug";
    for is_printed in [false, true] {
        let mut harness = training();
        lose_a_peer(&mut harness, 0, HUNG_UP);
        close_groups(&mut harness, 1, Some(HUNG_UP));
        if is_printed {
            harness.rank(2).diagnosis =
                Diagnosis { errors: vec![error.into()], has_own_error: true, ..<_>::default() };
        } else {
            close_groups(&mut harness, 2, Some(error));
        }
        let (ranks, evidence) = outcome(harness);
        assert_eq!(ranks, [2]);
        assert!(evidence.contains(&format!("root error: {error}")), "{evidence}");
    }
}

#[test]
fn a_rank_that_leaves_early_and_is_slow_to_exit_is_blamed() {
    let mut harness = training();
    lose_a_peer(&mut harness, 0, HUNG_UP);
    close_groups(&mut harness, 1, Some(HUNG_UP));
    close_groups(&mut harness, 2, None);
    assert_eq!(outcome(harness).0, [2]);
}

#[test]
fn a_rank_that_trains_on_while_it_handles_an_exception_is_not_blamed() {
    let mut harness = training();
    harness.rank(1).notes = vec!["is handling an exception: FileNotFoundError: last.pt".into()];
    lose_a_peer(&mut harness, 0, HUNG_UP);
    assert_eq!(outcome(harness).0, [0]);
}

#[test]
fn a_rank_that_has_closed_its_groups_is_named_when_its_peers_wait_for_it() {
    let mut harness = training();
    close_groups(&mut harness, 1, None);
    harness.exit(1, Ending::SUCCESS);
    [0, 2].into_iter().for_each(|rank| harness.rank(rank).counters[1].entered += 1);
    harness.advance(60.0);
    assert_eq!(harness.blames(), [(Kind::RankStuck, vec![1])]);
}

#[test]
fn ranks_whose_groups_the_hook_cannot_read_have_not_closed_them() {
    let mut deadlock = training();
    for rank in 0..3 {
        let group = &mut deadlock.rank(rank).counters[1];
        (group.source, group.entered) = (CounterSource::Plugin, 10);
    }
    let mut awaits_messages = training();
    for rank in 0..3 {
        awaits_messages.rank(rank).counters.truncate(1);
        awaits_messages.rank(rank).counters[0].entered = 1;
    }
    for mut harness in [deadlock, awaits_messages] {
        harness.advance(61.0);
        assert_eq!(harness.blames(), [(Kind::JobStalled, vec![])]);
    }

    let mut harness = training();
    (0..3).for_each(|rank| harness.rank(rank).counters[1].source = CounterSource::Plugin);
    lose_a_peer(&mut harness, 2, HUNG_UP);
    assert_eq!(outcome(harness).0, [2]);
}

#[test]
fn a_rank_that_leaves_its_peers_for_another_collective_is_a_mismatch() {
    for (function, blame) in
        [("broadcast", (Kind::Mismatch, vec![1])), ("all_reduce", (Kind::JobStalled, vec![]))]
    {
        let mut harness = training();
        for (rank, function) in (0..).zip(["all_reduce", function, "all_reduce"]) {
            harness.rank(rank).counters[1].entered = 10;
            harness.rank(rank).notes = vec![
                "waits in collective 10 of gloo group 0".into(),
                "  9: gloo:all_reduce Float[1], finished".into(),
                format!("  10: gloo:{function} Float[{rank}], waiting"),
            ];
        }
        harness.advance(61.0);
        assert_eq!(harness.blames(), [blame]);
    }
}

#[test]
fn a_rank_that_hangs_while_it_handles_an_exception_has_that_shown_first() {
    let mut harness = training();
    harness.rank(1).notes = vec!["is handling an exception: ValueError: bad batch".into()];
    [0, 2].into_iter().for_each(|rank| harness.rank(rank).counters[1].entered += 1);
    harness.advance(61.0);
    assert_eq!(harness.blames(), [(Kind::RankStuck, vec![1])]);
    assert_eq!(harness.last_incident().evidence[1], "rank 1 is handling ValueError: bad batch");
}
