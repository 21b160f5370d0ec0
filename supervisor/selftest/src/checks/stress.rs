//! The checks of the Rust SDK, for which the stress worker verifies every result.

use std::collections::BTreeSet;
use std::time::Duration;

use ringkeeper_client::job::{JobBuilder, LoadedJob};
use ringkeeper_client::{Failure, POLL};
use ringkeeper_drill::report::{Entry, Problem};
use ringkeeper_drill::{Config, Drill, Event, Extent, Fault, Schedule, Submitted, Submitter};
use ringkeeper_fabric::gpu;
use ringkeeper_host::Home;
use ringkeeper_proto::env;
use ringkeeper_terminal::print::{millis, or_dash};
use tokio::time::sleep;

use super::HANG_TIMEOUT;
use crate::node::STRESS_WORKER;
use crate::report::{NotPassed, Outcome, require};
use crate::testbed::Size;
use crate::trial::Trial;

const FAULTS: [Fault; 4] = [Fault::Kill, Fault::Freeze, Fault::Stuck, Fault::Mismatch];
const SILENT_TIMEOUT: Duration = Duration::from_secs(3);
const GAP: Duration = Duration::from_millis(200);
const SLACK: Duration = Duration::from_secs(2);
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(30);
/// A GPU whose used memory grows by more than this in every recovery is leaking communicators.
const MAX_GROWTH_MIB: u64 = 32;

fn job(trial: &Trial, arguments: &[&str]) -> JobBuilder {
    let program = trial.testbed.program(STRESS_WORKER);
    trial
        .job(Size::Whole, &[&[&program, "--device", "cuda"], arguments].concat())
        .set("env.RINGKEEPER_TRANSPORT", "nccl")
        .set(&format!("env.{}", env::CHECKPOINT_STORE), "")
}

pub async fn sums(trial: &Trial<'_>, lengths: &[u32]) -> Outcome {
    let lengths: Vec<_> = lengths.iter().map(u32::to_string).collect();
    for length in &lengths {
        trial.complete(job(trial, &["--elements", length, "--steps", "3", "--pace", "0s"])).await?;
    }
    Ok(format!("every kind of collective is right on {} elements", lengths.join(" and ")))
}

/// Drills the stress worker. Its survivors must keep their processes, and free what they abort.
pub async fn drill(trial: &Trial<'_>) -> Outcome {
    let (client, options) = (&trial.testbed.client, trial.testbed.options);
    let job = job(trial, &["--faults", "faults"])
        // RAS may list healthy ranks beside a frozen one, which a drill takes for a wrong blame.
        .set("nccl.ras", false)
        .set("restart.budget", FAULTS.len() as i64)
        .set_duration("timeouts.silent", SILENT_TIMEOUT)
        .set_duration("timeouts.collective", HANG_TIMEOUT);
    let job = trial.load(&job)?;
    let config = Config {
        spec: job.spec().clone(),
        client: client.clone(),
        was_running: false,
        gap: GAP,
        slack: options.scale(SLACK),
        patience: Some(options.scale(RECOVERY_TIMEOUT)),
    };
    let schedule = Schedule::new(FAULTS.into(), Extent::Once, None);
    let mut drill = Drill::with_submitter(client.home(), config, InTrial(trial, job), schedule);

    let (mut memory, mut processes, mut scored) = (Vec::new(), BTreeSet::new(), Vec::new());
    let observe = |event: Event| match event {
        Event::Injecting(_) => memory.extend(used_mib()),
        // The file is kept current, since the check's deadline may end the drill.
        Event::Scored(entry) => {
            scored.push(serde_json::json!(entry));
            trial.attach_json("drill.json", &scored);
        }
        Event::Starting => {}
    };
    let ran = tokio::select! {
        ran = drill.run(observe) => ran,
        failure = list_processes(trial, &mut processes) => return Err(failure.into()),
    };
    let report = drill.finish().await;
    ran.map_err(|error| NotPassed::Failed(error.to_string()))?;

    let mut lines: Vec<_> = report.faults.iter().map(describe).collect();
    lines.extend(report.problems.iter().map(describe_problem));
    if !memory.is_empty() {
        lines.push(format!("MiB of GPU memory in use before each fault: {memory:?}"));
    }
    let summary = lines.join("\n");
    require!(report.passed && report.summary.passed == FAULTS.len(), "{summary}");
    let replaced = processes.len().saturating_sub(trial.testbed.layout(Size::Whole).ranks());
    require!(replaced <= FAULTS.len(), "survivors were replaced too\n{summary}");
    let leaks = memory.len() > 1 && memory.array_windows().all(|[a, b]| *b > a + MAX_GROWTH_MIB);
    require!(!leaks, "each recovery leaks GPU memory\n{summary}");
    Ok(summary)
}

/// Notes every process of the trial's run, and returns only if that run cannot be followed.
async fn list_processes(trial: &Trial<'_>, processes: &mut BTreeSet<(u32, u32)>) -> Failure {
    let run = loop {
        match trial.latest_run() {
            Some(run) => break run,
            None => sleep(POLL).await,
        }
    };
    let mut updates = trial.testbed.client.follow(run);
    loop {
        match updates.until(|_| true).await {
            Ok(job) => processes.extend(job.ranks.iter().filter_map(|it| Some((it.rank, it.pid?)))),
            Err(failure) => return failure,
        }
    }
}

/// The memory in use on this machine's GPUs, where NVML reports it.
fn used_mib() -> Option<u64> {
    let readings = gpu::survey().ok()?.readings;
    readings.iter().filter_map(|it| Some(it.memory?.used >> 20)).reduce(|a, b| a + b)
}

fn describe(entry: &Entry) -> String {
    let mut problems: Vec<_> = entry.problems.iter().map(describe_problem).collect();
    problems.extend(entry.skipped.clone());
    let [named, running] =
        [entry.detected_ms, entry.recovered_ms].map(|it| or_dash(it.map(millis)));
    match problems.is_empty() {
        true => format!("{}: named after {named}, running again after {running}", entry.fault),
        false => format!("{}: {}", entry.fault, problems.join("; ")),
    }
}

fn describe_problem(problem: &Problem) -> String {
    format!("{}: {}", problem.kind, problem.detail)
}

/// Submits the drilled job through the trial, which then keeps its record and stops it.
struct InTrial<'a>(&'a Trial<'a>, LoadedJob);

impl Submitter for InTrial<'_> {
    async fn submit(&self, _: &Home) -> Result<Submitted, Failure> {
        Ok(Submitted { receipt: self.0.submit(&self.1).await?, etcd: Vec::new() })
    }
}
