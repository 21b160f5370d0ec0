//! Who is blamed for a hang, given counters as NCCL's events and the hook really leave them.

use std::time::Duration;

use ringkeeper_core::signal::CounterKind::{self, OtherWaits, Receives, Sends};
use ringkeeper_core::signal::{CounterSource, Counters, Gateway, Process, Stall};
use ringkeeper_core::{Epoch, Kind, OfflineWatchdog, PeerHealth, RankHealth};

use crate::harness::{Harness, RUN};

const TIMEOUTS: &str = "timeouts = { collective = '4s', busy = '12s' }";
const COLLECTIVE: u64 = 4;
const BUSY: u64 = 12;

/// The plugin's counts of all-reduces, on a GPU that has reached all that is enqueued.
fn sums(communicator: u64, entered: u64, finished: u64) -> Counters {
    let (source, enqueued, synchronizing) = (CounterSource::Plugin, entered, Some(entered));
    Counters { communicator, source, enqueued, entered, synchronizing, finished, ..<_>::default() }
}

fn broadcasts(entered: u64, finished: u64) -> Counters {
    Counters { synchronizing: Some(0), ..sums(0, entered, finished) }
}

fn messages(kind: CounterKind, pair: u64, entered: u64, finished: u64) -> Counters {
    Counters { kind, communicator: pair, ..broadcasts(entered, finished) }
}

fn by_hook(counters: Counters) -> Counters {
    let communicator = counters.communicator + 1000;
    Counters { communicator, source: CounterSource::Hook, synchronizing: Some(0), ..counters }
}

struct Hang {
    harness: Harness,
    ranks: u32,
    has_request: bool,
}

impl Hang {
    fn new<const RANKS: usize>(counters: [&[Counters]; RANKS]) -> Self {
        Self::of_job("", counters)
    }

    fn in_server<const RANKS: usize>(has_request: bool, counters: [&[Counters]; RANKS]) -> Self {
        let mut hang = Self::of_job("[serve]", counters);
        hang.harness.report_gateway(Gateway { answered: Epoch(1), ..Gateway::default() });
        Self { has_request, ..hang }
    }

    fn of_job<const RANKS: usize>(more: &str, counters: [&[Counters]; RANKS]) -> Self {
        let mut harness = Harness::new(1, &format!("ranks_per_node = {RANKS}\n{TIMEOUTS}\n{more}"));
        for (rank, counters) in (0..).zip(counters) {
            harness.rank(rank).counters = counters.to_vec();
        }
        Self { harness, ranks: RANKS as u32, has_request: false }
    }

    /// The first verdict and its second, while each rank does `activity`.
    fn verdict_while(mut self, activity: fn(&mut Process)) -> Option<(Kind, Vec<u32>, u64)> {
        (1..=2 * BUSY).find_map(|second| {
            (0..self.ranks).for_each(|rank| activity(self.harness.rank(rank)));
            self.harness.advance(1.0);
            if self.has_request {
                let age = Duration::from_secs(second);
                let stall = Some(Stall { epoch: Epoch(1), age, ..Stall::default() });
                self.harness.report_gateway(Gateway { stall, ..Gateway::default() });
            }
            self.harness.blames().pop().map(|(kind, ranks)| (kind, ranks, second))
        })
    }

    fn verdict(self) -> Option<(Kind, Vec<u32>, u64)> {
        self.verdict_while(|_| {})
    }
}

fn spinning(process: &mut Process) {
    process.idle = Duration::ZERO;
}

fn compiling(process: &mut Process) {
    (process.idle, process.long_work_age) = (Duration::ZERO, Some(Duration::ZERO));
}

fn drawing_power(process: &mut Process) {
    process.gpu_idle = Some(Duration::ZERO);
}

fn stuck(rank: u32, second: u64) -> Option<(Kind, Vec<u32>, u64)> {
    Some((Kind::RankStuck, vec![rank], second))
}

fn stalled(second: u64) -> Option<(Kind, Vec<u32>, u64)> {
    Some((Kind::JobStalled, vec![], second))
}

#[test]
fn an_all_reduce_that_a_rank_has_not_entered_is_a_wait_though_nccl_calls_it_finished() {
    let hang = || Hang::new([&[sums(0, 9, 9)], &[sums(0, 5, 5)], &[sums(0, 6, 6)]]);
    assert_eq!(hang().verdict(), stuck(1, COLLECTIVE));
    assert_eq!(hang().verdict_while(spinning), stuck(1, BUSY));
}

#[test]
fn a_broadcast_or_a_send_may_finish_without_its_receiver() {
    assert_eq!(Hang::new([&[broadcasts(6, 6)], &[broadcasts(5, 5)]]).verdict(), None);
    let ends = [messages(Sends, 1, 6, 6), messages(Receives, 1, 5, 5)];
    assert_eq!(Hang::new([&ends[..1], &ends[1..]]).verdict(), None);
    assert_eq!(
        Hang::new([&[broadcasts(6, 5)], &[broadcasts(5, 5)]]).verdict(),
        stuck(1, COLLECTIVE)
    );
}

#[test]
fn an_idle_job_waits_for_nobody_also_with_an_older_node() {
    let older = Counters { entered: 5, finished: 5, ..Counters::default() };
    assert_eq!(Hang::new([&[sums(0, 5, 5)], &[older]]).verdict(), None);
}

#[test]
fn when_the_network_hangs_the_rank_that_synchronizes_is_not_blamed() {
    // Rank 0 has no transfers of its own, and stopped enqueueing to read a result. On the second
    // communicator, within the node, rank 1 has enqueued more than it.
    let hang = Hang::new([
        &[sums(0, 6, 6), sums(1, 20, 20)],
        &[sums(0, 9, 9), sums(1, 24, 24)],
        &[sums(0, 9, 5)],
    ]);
    assert_eq!(hang.verdict_while(spinning), stalled(COLLECTIVE));
}

#[test]
fn a_rank_that_waits_in_a_receive_is_not_blamed_for_the_all_reduce_that_it_misses() {
    let hang = |finished| {
        Hang::new([
            &[sums(0, 5, 5), messages(Sends, 2, 4, 4)],
            &[sums(0, 6, 5), messages(Sends, 3, 5, 5)],
            &[sums(1, 4, 4), messages(Receives, 2, 5, finished)],
            &[sums(1, 5, 4), messages(Receives, 3, 5, 5)],
        ])
    };
    assert_eq!(hang(4).verdict(), stuck(0, COLLECTIVE));
    assert_eq!(hang(5).verdict(), stuck(0, COLLECTIVE), "NCCL reports the receive's end early");
}

#[test]
fn in_a_pure_pipeline_the_stage_that_has_not_sent_is_blamed_and_a_lost_message_blames_nobody() {
    let hang = |sent| {
        Hang::new([
            &[messages(Sends, 1, sent, sent)],
            &[messages(Receives, 1, 5, 4), messages(Sends, 2, 4, 4)],
            &[messages(Receives, 2, 5, 4)],
        ])
    };
    assert_eq!(hang(4).verdict(), stuck(0, COLLECTIVE));
    assert_eq!(hang(5).verdict(), stalled(COLLECTIVE));
}

#[test]
fn a_receive_that_is_posted_early_blames_nobody_while_the_job_moves() {
    let hang = Hang::new([
        &[sums(0, 1, 1), messages(Sends, 1, 4, 4)],
        &[sums(0, 1, 1), messages(Receives, 1, 5, 4)],
    ]);
    assert_eq!(hang.verdict_while(|process| process.counters[0].age = Duration::ZERO), None);
}

#[test]
fn a_collective_in_the_background_is_no_fault_while_the_job_makes_progress() {
    let saving =
        |late| Hang::new([&[sums(0, 9, 9), sums(1, 6, 5)], &[sums(0, 9, 9), sums(1, late, 5)]]);
    let finishing = |it: &mut Process| it.counters[0] = sums(0, 9, 9);
    let stepping = |it: &mut Process| {
        (it.step, it.step_age, it.first_progress_age) =
            (Some(1), Duration::ZERO, Some(Duration::ZERO));
    };
    for (late, verdict) in [(5, stuck(1, COLLECTIVE)), (6, stalled(COLLECTIVE))] {
        assert_eq!(saving(late).verdict_while(finishing), None);
        assert_eq!(saving(late).verdict_while(stepping), None);
        assert_eq!(saving(late).verdict(), verdict);
    }
}

#[test]
fn the_progress_of_another_worker_or_an_untimed_step_hides_no_wait() {
    let other = Counters { pid: 2, ..sums(0, 9, 9) };
    let hang = || Hang::new([&[other.clone(), sums(1, 6, 5)], &[other.clone(), sums(1, 5, 5)]]);
    let finishing = |it: &mut Process| it.counters[0].finished_age = Duration::ZERO;
    assert_eq!(hang().verdict_while(finishing), stuck(1, COLLECTIVE));
    let on_an_older_node = |it: &mut Process| (it.step, it.step_age) = (Some(1), Duration::ZERO);
    assert_eq!(hang().verdict_while(on_an_older_node), stuck(1, COLLECTIVE));
}

#[test]
fn a_node_with_no_controller_leaves_a_collective_in_the_background_alone() {
    let secs = Duration::from_secs;
    let watchdog = OfflineWatchdog { run: RUN, silent: secs(3), patience: secs(60), peers: vec![] };
    let is_ended = |finished_age| {
        let rank = RankHealth { waited: secs(90), finished_age, ..RankHealth::default() };
        watchdog.judge(secs(90), &[rank], |_| PeerHealth::default()).is_some()
    };
    assert_eq!([Some(secs(5)), Some(secs(90))].map(is_ended), [false, true]);
}

#[test]
fn a_servers_stage_may_wait_for_a_message_until_there_is_a_request() {
    let ends = [messages(Sends, 1, 4, 4), messages(Receives, 1, 5, 4)];
    let hang = |has_request| Hang::in_server(has_request, [&ends[..1], &ends[1..]]);
    assert_eq!(hang(false).verdict(), None);
    assert_eq!(hang(true).verdict(), stuck(0, COLLECTIVE));
}

#[test]
fn a_servers_idle_time_does_not_count_against_its_next_request() {
    let known = [messages(Sends, 1, 4, 4), messages(Receives, 1, 5, 4)];
    let unknown = [messages(OtherWaits, 1, 4, 4), messages(OtherWaits, 2, 5, 4)].map(by_hook);
    for ends in [known, unknown] {
        let mut hang = Hang::in_server(true, [&ends[..1], &ends[1..]]);
        hang.harness.advance(2.0 * BUSY as f64);
        assert_eq!(hang.verdict(), stuck(0, COLLECTIVE));
    }
}

#[test]
fn a_rank_may_be_busy_while_its_receive_is_open_or_its_collective_is_enqueued() {
    let open_receive = [messages(Receives, 1, 5, 4)];
    assert_eq!(Hang::new([&open_receive]).verdict_while(spinning), stalled(COLLECTIVE));
    assert_eq!(Hang::new([&open_receive]).verdict_while(compiling), stalled(BUSY));
    let hang = Hang::new([&[sums(0, 6, 5)], &[Counters { enqueued: 6, ..sums(0, 5, 5) }]]);
    assert_eq!(hang.verdict_while(compiling), stuck(1, BUSY));
}

#[test]
fn when_no_peer_is_known_the_only_rank_that_waits_for_nothing_is_blamed() {
    let hang = |finished: [u64; 3]| {
        let slot = |rank: usize| by_hook(messages(OtherWaits, rank as u64, 5, finished[rank]));
        Hang::new([&[slot(0)], &[slot(1)], &[slot(2)]])
    };
    assert_eq!(hang([4, 5, 4]).verdict(), stuck(1, COLLECTIVE));
    assert_eq!(hang([4, 5, 4]).verdict_while(spinning), stuck(1, BUSY));
    assert_eq!(hang([4, 4, 4]).verdict(), stalled(COLLECTIVE));
    assert_eq!(hang([4, 5, 5]).verdict(), stalled(COLLECTIVE));
}

#[test]
fn a_stuck_gpu_is_judged_by_its_power_while_its_host_spins_and_the_hook_shows_a_wait() {
    let (behind, hook) = (Counters { enqueued: 6, ..sums(0, 5, 5) }, by_hook(sums(0, 6, 5)));
    let hang = || Hang::new([&[sums(0, 6, 5), hook.clone()], &[behind.clone(), hook.clone()]]);
    assert_eq!(hang().verdict_while(spinning), stuck(1, COLLECTIVE));
    assert_eq!(hang().verdict_while(drawing_power), stuck(1, BUSY));
}

#[test]
fn the_hook_still_excuses_a_rank_whose_wait_the_plugin_cannot_see() {
    let hang = Hang::new([
        &[sums(0, 6, 6), by_hook(sums(0, 6, 5))],
        &[sums(0, 9, 9), by_hook(sums(0, 9, 8))],
    ]);
    assert_eq!(hang.verdict(), stalled(COLLECTIVE));
}

#[test]
fn a_ranks_stuck_worker_is_not_excused_by_its_workers_that_wait() {
    let worker = |pid, entered| Counters { pid, ..sums(0, entered, 5) };
    let hang = Hang::new([&[worker(1, 6), worker(2, 6)], &[worker(1, 6), worker(2, 5)]]);
    assert_eq!(hang.verdict_while(spinning), stuck(1, COLLECTIVE));
}

#[test]
fn the_plugin_names_a_servers_culprit_no_later_than_the_stall_would_end_it() {
    for (activity, second) in [(spinning as fn(&mut Process), COLLECTIVE), (compiling, BUSY)] {
        let without = Hang::in_server(true, [&[], &[]]);
        assert_eq!(without.verdict_while(activity), stalled(second));
        let with = Hang::in_server(true, [&[sums(0, 6, 6)], &[sums(0, 5, 5)]]);
        assert_eq!(with.verdict_while(activity), stuck(1, second));
    }
}

#[test]
fn all_ranks_are_told_to_show_the_plugin_their_broadcasts() {
    let value = |job: &str| {
        let launch = Harness::new(1, job).launches(0).remove(0);
        launch.env.get("NCCL_ALLGATHERV_ENABLE").cloned()
    };
    assert_eq!(value("").as_deref(), Some("0"));
    assert_eq!(value("env.NCCL_ALLGATHERV_ENABLE = '1'").as_deref(), Some("1"));
    assert_eq!(value("nccl.plugin = false"), None);
}
