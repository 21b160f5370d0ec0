//! What the plugin and the counter page add to a collective on the host.
//!
//! It calls the built plugin as NCCL does, with every event of a collective on one thread. What NCCL
//! and the GPU spend on producing those events is for `supervisor selftest` to measure.

#[path = "../../stand-ins/nccl/src/profiler.rs"]
mod profiler;

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use profiler::{Call, Handle, MessageCall, Profiler};
use ringkeeper_integration::program;
use ringkeeper_page::{DataType, Function, Reader, Signature, Writer};

const ROUNDS: u64 = 1001;
/// The calls in a round, which are few enough that most rounds are not descheduled.
const CALLS: u64 = 1000;
const TARGET_NS: f64 = 200.0;
const MAX_CHANNELS_IN_TARGET: u8 = 8;
const NCCL_VERSION: i32 = 23007;

fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let page = folder.path().join("page");
    ringkeeper_page::create_at(&page)?;
    // SAFETY: there is no other thread.
    unsafe { std::env::set_var("RINGKEEPER_PAGE", &page) };
    let reader = Reader::open(&page)?;
    let counted_all =
        || reader.snapshot().counters.iter().map(|it| it.finished).sum::<u64>() == ROUNDS * CALLS;

    println!("Host time for each collective, median of {ROUNDS} rounds; target {TARGET_NS} ns\n");
    let mut all_met = true;
    let mut report = |name: &str, nanoseconds: f64, has_target: bool| {
        let is_met = nanoseconds <= TARGET_NS;
        let verdict = match (has_target, is_met) {
            (false, _) => "",
            (true, true) => "met",
            (true, false) => "MISSED",
        };
        println!("{name:>26} {nanoseconds:7.1} ns  {verdict}");
        all_met &= is_met || !has_target;
    };

    let mut slot = Writer::open(&page)?.claim_slot(1).context("an empty page has a slot")?;
    let signature = Signature::new(Function::AllReduce, DataType::BF16, 4096);
    let nanoseconds = median_nanoseconds(|| {
        slot.enter(black_box(signature));
        slot.finish(black_box(signature));
    });
    ensure!(counted_all(), "the page missed a collective");
    report("the SDK's page", nanoseconds, true);
    drop(slot);

    let path = program("libringkeeper_nccl_plugin.so");
    let load = || Profiler::load(&path, NCCL_VERSION, 1, None, [0, 2]).context("no plugin");
    let (count, data_type) = (4096, c"ncclBfloat16");
    for (place, directions) in [("in a node", &[][..]), ("across nodes", &[false, true])] {
        for channels in [1, 2, 4, 8, 32] {
            let plugin = load()?;
            let call =
                Call { sequence: 0, function: c"AllReduce", count, data_type, root: 0, channels };
            let enqueue = |group| plugin.collective_enqueued(group, &call);
            let nanoseconds = measure(&plugin, channels, directions, enqueue);
            ensure!(counted_all(), "the plugin missed a collective");
            let name = format!("{place}, channels: {channels}");
            report(&name, nanoseconds, channels <= MAX_CHANNELS_IN_TARGET);
            plugin.finalize();
        }
    }

    let plugin = load()?;
    let call = MessageCall { function: c"Send", count, data_type, peer: 1, channels: 2 };
    let nanoseconds = measure(&plugin, 2, &[true], |group| plugin.message_enqueued(group, &call));
    ensure!(counted_all(), "the plugin missed a message");
    report("a send, channels: 2", nanoseconds, true);
    ensure!(all_met, "a target was missed");
    Ok(())
}

/// Times all events of one operation. On each channel it has a transfer for each of `directions`,
/// which is true for a send.
fn measure(
    plugin: &Profiler,
    channels: u8,
    directions: &[bool],
    enqueue: impl Fn(Handle) -> Handle,
) -> f64 {
    let transfers =
        (0..channels).flat_map(|channel| directions.iter().map(move |it| (channel, *it)));
    let mut transfers: Vec<_> = transfers.map(|transfer| (transfer, 0)).collect();
    let mut kernels: Vec<_> = (0..channels).map(|channel| (channel, 0)).collect();
    median_nanoseconds(|| {
        let group = plugin.group_started();
        let task = enqueue(group);
        plugin.stop(group);
        for ((channel, is_send), handle) in &mut transfers {
            *handle = plugin.transfer_started(task, *channel, 1, *is_send);
        }
        for (channel, handle) in &mut kernels {
            *handle = plugin.channel_started(task, *channel);
        }
        kernels.iter().for_each(|(_, handle)| plugin.channel_stopped(*handle));
        transfers.iter().for_each(|(_, handle)| plugin.transfer_stopped(*handle));
    })
}

fn median_nanoseconds(mut collective: impl FnMut()) -> f64 {
    let round = |_| {
        let started = Instant::now();
        (0..CALLS).for_each(|_| collective());
        started.elapsed()
    };
    let mut rounds: Vec<_> = (0..ROUNDS).map(round).collect();
    rounds.sort();
    rounds[rounds.len() / 2].as_secs_f64() * 1e9 / CALLS as f64
}
