//! What parking saves and costs on real vLLM and SGLang, beside the same engine restarted cold.
//!
//! `scripts/bench restart`, or `cargo bench --bench restart -- --rounds 1 --engine vllm`

use std::fs;
use std::time::{Duration, Instant};

use clap::Parser;
use ringkeeper_host::process::Stat;
use ringkeeper_integration::llm::engines::{Engine, model};
use ringkeeper_integration::llm::{Server, Stream, spares, stream_from};
use ringkeeper_integration::process::{freeze, kill, thaw};
use ringkeeper_integration::table::{self, Row, median};
use ringkeeper_integration::wait_within;

/// The reciting model continues this with numbers, for longer than any measurement.
const PROMPT: &str = "[100, 102, 104, 106, 108, 110, 112,";
const THROUGHPUT_TOKENS: u32 = 24;
const THROUGHPUT_PAIRS: usize = 6;
const RESTART_TIMEOUT: Duration = Duration::from_mins(10);

#[derive(Parser)]
struct Options {
    /// How many times each measurement is made.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=20))]
    rounds: u32,
    /// Measure only this engine.
    #[arg(long, value_parser = ["vllm", "sglang"])]
    engine: Option<String>,
    /// Passed by cargo.
    #[arg(long, hide = true)]
    bench: bool,
}

/// One round on an engine that restarts warm.
struct WarmRound {
    spare_gib: f64,
    spare_cpu_percent: f64,
    throughput_lost_percent: f64,
    pause: f64,
    second_pause: f64,
}

fn main() {
    let Options { rounds, engine: only, .. } = Options::parse();
    let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
    println!("One rank on a CPU, one stream, {profile} profile\n");
    let engines = [Engine::Vllm, Engine::Sglang].into_iter();
    for engine in engines.filter(|it| only.as_ref().is_none_or(|only| only == it.name())) {
        compare(engine, rounds);
    }
}

fn compare(engine: Engine, rounds: u32) {
    let server = engine.start_without_spare();
    let cold: Vec<_> = (0..rounds).map(|_| pause_after_kill(&server, &open(&server))).collect();
    let cold_phases = last_phases(&server, 0);
    stop(server);
    let server = engine.start(1);
    let warm: Vec<_> = (0..rounds).map(|_| warm_round(&server)).collect();
    let warm_phases = last_phases(&server, 1);
    stop(server);

    let usual = median(cold.clone());
    let row = |name: &str, unit, target, sample: &dyn Fn(&WarmRound) -> f64| {
        let (name, samples) = (format!("{}: {name}", engine.name()), warm.iter().map(sample));
        Row { name, unit, samples: samples.collect(), target }.print();
    };
    table::print_heading();
    row("pause after a kill, warm over cold", "x", 0.25, &|it| it.pause / usual);
    row("pause after a second kill at once, over cold", "x", 1.0, &|it| it.second_pause / usual);
    row("memory that only the spare holds", "GiB", 1.0, &|it| it.spare_gib);
    row("processor time of the parked spare", "%", 2.0, &|it| it.spare_cpu_percent);
    row("throughput lost to the parked spare", "%", 2.0, &|it| it.throughput_lost_percent);
    let pauses = |of: fn(&WarmRound) -> f64| warm.iter().map(of).collect::<Vec<_>>();
    println!("\nPauses in seconds: cold {cold:.1?}, warm {:.1?}", pauses(|it| it.pause));
    println!("After a second kill: {:.1?}", pauses(|it| it.second_pause));
    println!("The last cold start: {cold_phases}\nThe last warm start: {warm_phases}\n");
}

fn warm_round(server: &Server) -> WarmRound {
    let spare = spares::await_parked(server).pop_first().expect("the job has a rank");
    let cpu_ticks = || Stat::of(spare).expect("the spare lives").cpu_ticks;
    let (ticks_before, began) = (cpu_ticks(), Instant::now());
    let throughput_lost_percent = throughput_lost(server, spare);
    // A tick is a hundredth of a second.
    let spare_cpu_percent = (cpu_ticks() - ticks_before) as f64 / began.elapsed().as_secs_f64();
    let spare_gib = private_gib(spare);

    let stream = open(server);
    let pause = pause_after_kill(server, &stream);
    let job = server.job();
    assert_eq!((job.pids(), job.warnings), (vec![spare], Vec::new()), "the restart is warm");
    // The next spare has only just begun its imports.
    let second_pause = pause_after_kill(server, &stream);
    WarmRound { spare_gib, spare_cpu_percent, throughput_lost_percent, pause, second_pause }
}

fn open(server: &Server) -> Stream {
    let stream = stream_from(&server.url, model().to_str().expect("UTF-8"), PROMPT, 500);
    stream.await_more(4);
    stream
}

/// Kills the engine's first process, and returns the stream's longest pause in seconds.
fn pause_after_kill(server: &Server, stream: &Stream) -> f64 {
    let (job, killed) = (server.job(), Instant::now());
    kill(job.pids()[0]);
    // This polls the stream and not the status, which would take a core from the start.
    let has_paused = || (stream.longest_pause(killed) > Duration::from_secs(1)).then_some(());
    wait_within(RESTART_TIMEOUT, "the stream to go on", has_paused);
    assert_eq!(server.job().epoch, job.epoch + 1);
    stream.longest_pause(killed).as_secs_f64()
}

/// Times answers in turn with the spare parked and with it stopped, so that it cannot run at all.
/// Two engines differ by more than the target, so the cold one cannot serve for this.
fn throughput_lost(server: &Server, spare: u32) -> f64 {
    let time_answer = || {
        let (model, began) = (model(), Instant::now());
        let model = model.to_str().expect("UTF-8");
        stream_from(&server.url, model, PROMPT, THROUGHPUT_TOKENS).await_end();
        began.elapsed().as_secs_f64()
    };
    time_answer();
    let losses = (0..THROUGHPUT_PAIRS).map(|_| {
        freeze(spare);
        let alone = time_answer();
        thaw(spare);
        100.0 * (1.0 - alone / time_answer())
    });
    median(losses.collect())
}

/// The pages that no other process maps. The libraries are shared with the running engine.
fn private_gib(pid: u32) -> f64 {
    let totals = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).expect("it lives");
    let private = totals.lines().filter(|line| line.starts_with("Private_"));
    let kib = private.filter_map(|line| line.split_whitespace().nth(1)?.parse::<f64>().ok());
    kib.sum::<f64>() / f64::from(1 << 20)
}

/// The phases of the restart that came `back` faults before the last.
fn last_phases(server: &Server, back: usize) -> String {
    let fault = server.lab.faults().into_iter().nth_back(back).expect("it has had faults");
    let phases = fault.phases.iter().map(|it| format!("{} {} ms", it.name, it.ms));
    phases.collect::<Vec<_>>().join(", ")
}

fn stop(server: Server) {
    assert_eq!(server.lab.run(["down"]).code, Some(0));
}
