//! What each check does, and what it takes for a pass.

mod blame;
mod machine;
mod stress;

use std::time::Duration;

use ringkeeper_client::job::JobBuilder;
use ringkeeper_core::Kind;
use ringkeeper_terminal::print::millis;
use tokio::time::sleep;

pub use self::machine::machine;
use crate::node::{EXAMPLE_SERVER, TORCH_SCRIPT};
use crate::rank::{self, Scenario};
use crate::report::{NotPassed, Outcome, require};
use crate::testbed::Size;
use crate::trial::Trial;
use crate::{VICTIM, notes};

/// The `timeouts.collective` of a job that is made to hang.
const HANG_TIMEOUT: Duration = Duration::from_secs(5);
/// Its `timeouts.busy`. A verdict that takes this long has mistaken the victim for working.
const BUSY_TIMEOUT: Duration = Duration::from_secs(20);
/// How the hook begins a line that says that it is blind.
const HOOK_WARNING: &str = "ringkeeper: the Python hook";
const NOTES_POLL: Duration = Duration::from_millis(500);

/// How a check is carried out.
#[derive(Clone, Copy)]
pub enum Procedure {
    Doctor,
    FirstAllReduce,
    /// Our own ranks play the scenario, and judge it themselves.
    Completes(Scenario),
    Events,
    /// The supervisor must name the victim, and no other rank.
    Hang(Scenario),
    Parked,
    Ras,
    Tuner,
    Overhead,
    Kernel,
    /// The stress worker runs with buffers of each of these lengths.
    Sums(&'static [u32]),
    Drill,
    FirstTorch,
    TorchHang(Scenario, Watcher),
    TorchParked,
    /// Under the Python SDK the victim is killed, and the job must finish.
    Recovers(&'static str),
    /// The same, and every survivor must keep its process.
    InPlace(&'static str),
}

/// What sees the collectives of a PyTorch job.
#[derive(Clone, Copy, PartialEq)]
pub enum Watcher {
    Plugin,
    /// The Python hook and the plugin together, as under `supervisor run`.
    Hook,
}

pub async fn run(trial: &Trial<'_>, procedure: Procedure) -> Outcome {
    use Procedure::*;
    let verbose = |job: JobBuilder| job.set("env.NCCL_DEBUG", "INFO");
    let warm = |job: JobBuilder| job.set("restart.warm", true).set("restart.budget", 1);
    match procedure {
        Doctor => machine::doctor(trial).await,
        FirstAllReduce => trial.complete(verbose(own(trial, Scenario::AllReduce))).await?.result(),
        Completes(scenario) => trial.complete(own(trial, scenario)).await?.result(),
        Events => events(trial).await,
        Hang(scenario) => hang(trial, own(trial, scenario)).await,
        Parked => parked(trial, warm(own(trial, Scenario::Parked))).await,
        Ras => ras(trial).await,
        Tuner => tuner(trial, verbose(own(trial, Scenario::AllReduce))).await,
        Overhead => overhead(trial).await,
        Kernel => kernel(trial).await,
        Sums(lengths) => stress::sums(trial, lengths).await,
        Drill => stress::drill(trial).await,
        FirstTorch => {
            let job = torch(trial, Size::Whole, "versions", Watcher::Hook);
            trial.complete(verbose(job)).await?.result()
        }
        TorchHang(_, Watcher::Plugin) if trial.testbed.options.uses_gloo => {
            Err(NotPassed::Skipped("the plugin does not see gloo".into()))
        }
        TorchHang(scenario, watcher) => torch_hang(trial, scenario, watcher).await,
        TorchParked => {
            parked(trial, warm(torch(trial, Size::Whole, "parked", Watcher::Hook))).await
        }
        Recovers(scenario) => recovery(trial, scenario, false).await,
        InPlace(scenario) => recovery(trial, scenario, true).await,
    }
}

fn size(scenario: Scenario) -> Size {
    match scenario {
        Scenario::Xid => Size::One,
        Scenario::PipelineHang => Size::Four,
        _ => Size::Whole,
    }
}

/// A job of our own ranks.
fn own(trial: &Trial, scenario: Scenario) -> JobBuilder {
    let program = trial.testbed.program("supervisor");
    trial.job(size(scenario), &[&program, "selftest-rank", &scenario.to_string()])
}

/// A job of `torch_rank.py`.
fn torch(trial: &Trial, size: Size, scenario: &str, watcher: Watcher) -> JobBuilder {
    let (program, options) = (trial.testbed.program("supervisor"), trial.testbed.options);
    let script = format!("{}/{TORCH_SCRIPT}", trial.testbed.folder);
    let backend = if options.uses_gloo { "gloo" } else { "nccl" };
    let command = [&program, "hook", &options.python, &script, scenario, backend];
    let command = if watcher == Watcher::Hook { &command } else { &command[2..] };
    trial.job(size, command).set("env.OMP_NUM_THREADS", "1")
}

async fn hang(trial: &Trial<'_>, job: JobBuilder) -> Outcome {
    let busy = trial.testbed.options.scale(BUSY_TIMEOUT);
    let job = job.set_duration("timeouts.collective", HANG_TIMEOUT);
    let record = trial.run(job.set_duration("timeouts.busy", busy)).await?;
    let after = blame::judge(&record, Kind::RankStuck)?.detected_after_ms;
    let named = format!("rank {VICTIM} was named after {}", millis(after));
    require!(Duration::from_millis(after) < busy, "{named}, since it was taken to be working");
    Ok(named)
}

async fn torch_hang(trial: &Trial<'_>, scenario: Scenario, watcher: Watcher) -> Outcome {
    // The plugin's verdict would hide a blind hook, so the hook judges one hang alone.
    let is_hook_alone = watcher == Watcher::Hook && matches!(scenario, Scenario::StuckHost);
    let job = torch(trial, size(scenario), &scenario.to_string(), watcher);
    let named = hang(trial, job.set("nccl.plugin", !is_hook_alone)).await?;
    let output = trial.output(trial.latest_run().expect("the job has run")).await?;
    let warning = output.lines().find(|line| line.contains(HOOK_WARNING));
    require!(warning.is_none(), "{}", warning.unwrap_or_default());
    Ok(named)
}

async fn events(trial: &Trial<'_>) -> Outcome {
    let log = format!("{}{{rank}}.log", notes::EVENTS);
    let job = own(trial, Scenario::Events).set("env.RINGKEEPER_NCCL_EVENTS", log);
    let record = trial.complete(job).await?;
    let logs: Vec<_> = notes::starting_with(&record.notes, notes::EVENTS).collect();
    let logged = logs.iter().filter(|log| !log.is_empty()).count();
    let layout = trial.testbed.layout(Size::Whole);
    let ranks = layout.ranks();
    require!(logged == ranks, "NCCL gave the plugin events on {logged} of {ranks} ranks");
    let uses_network = layout.nodes > 1 || trial.testbed.shares_gpus(layout);
    for kind in ["Coll", "P2p", "KernelCh"].into_iter().chain(uses_network.then_some("ProxyOp")) {
        let is_logged = logs.iter().any(|log| log.contains(&format!(" {kind} ")));
        require!(is_logged, "NCCL gave the plugin no {kind} event");
    }
    let events: usize = logs.iter().map(|log| log.lines().count()).sum();
    Ok(format!("{events} events were logged; {}", record.result()?))
}

async fn parked(trial: &Trial<'_>, job: JobBuilder) -> Outcome {
    let record = trial.run(job).await?;
    blame::judge(&record, Kind::RankExited)?;
    require!(record.has_succeeded(), "{}", record.describe());
    record.result()
}

async fn recovery(trial: &Trial<'_>, scenario: &str, must_keep_survivors: bool) -> Outcome {
    let job = torch(trial, Size::Whole, scenario, Watcher::Hook).set("restart.budget", 5);
    let record = trial.run(job).await?;
    let incident = blame::judge(&record, Kind::RankExited)?;
    require!(record.has_succeeded(), "{}", record.describe());
    let launches = notes::starting_with(&record.notes, notes::LAUNCHES);
    let kept = launches.filter(|it| it.lines().count() == 1).count();
    let survivors = trial.testbed.layout(Size::Whole).ranks() - 1;
    let kept_them = format!("{kept} of {survivors} survivors kept their process");
    require!(kept == survivors || !must_keep_survivors, "only {kept_them}\n{}", record.describe());
    let after = incident.recovered_after_ms.map(|it| format!(" after {}", millis(it)));
    Ok(format!("it ran again{}, and {kept_them}", after.unwrap_or_default()))
}

/// The job stays frozen, so its end is not waited for.
async fn ras(trial: &Trial<'_>) -> Outcome {
    let run = trial.submit(&trial.load(&own(trial, Scenario::Ras))?).await?.run;
    loop {
        sleep(NOTES_POLL).await;
        let record = trial.record(run).await?;
        if record.job.has_ended() || record.notes.contains_key(notes::RESULT) {
            return record.result();
        }
    }
}

/// Left alone, NCCL takes a low-latency protocol for so small an all-reduce.
async fn tuner(trial: &Trial<'_>, job: JobBuilder) -> Outcome {
    let layout = trial.testbed.layout(Size::Whole);
    // To NCCL, each rank with a host id of its own is a node.
    let shapes = [(layout.ranks(), 1), (layout.nodes, layout.ranks_per_node)];
    let rules = shapes.map(|(nodes, ranks)| format!("{nodes}x{ranks} all-reduce tree/simple"));
    let job =
        job.set("performance.tuning", rules.join("; ")).set("env.NCCL_DEBUG_SUBSYS", "TUNING");
    let output = trial.output(trial.complete(job).await?.job.run).await?.to_lowercase();
    let choices = output.lines().filter_map(|line| line.split_once("bytes -> algo "));
    let choices: Vec<_> = choices.map(|(_, choice)| choice).collect();
    require!(!choices.is_empty(), "NCCL logged no choice of algorithm");
    let other = choices.iter().find(|choice| !choice.starts_with("tree proto simple"));
    require!(other.is_none(), "the rule says tree/simple, and NCCL took {}", other.unwrap_or(&""));
    Ok("NCCL took tree/simple, as the rule says".into())
}

/// The times are only reported, since ranks that share a GPU disturb each other's.
async fn overhead(trial: &Trial<'_>) -> Outcome {
    let measure = async |has_plugin: bool| -> Outcome<rank::Overhead> {
        let job = own(trial, Scenario::Overhead).set("nccl.plugin", has_plugin);
        let note = trial.complete(job).await?.notes.remove(rank::OVERHEAD_NOTE).unwrap_or_default();
        serde_json::from_str(&note)
            .map_err(|it| NotPassed::Failed(format!("no time was noted: {it}")))
    };
    let (off, on) = (measure(false).await?, measure(true).await?);
    require!(off.counted == 0, "the plugin counted collectives though it was switched off");
    require!(on.counted > 0, "the plugin counted nothing, so NCCL may not have loaded it");
    let (on, off) = (on.median_us, off.median_us);
    Ok(format!("enqueuing an all-reduce takes {on:.1} µs with the plugin, and {off:.1} µs without"))
}

async fn kernel(trial: &Trial<'_>) -> Outcome {
    let program = trial.testbed.program(EXAMPLE_SERVER);
    trial.complete(trial.job(Size::One, &[&program, "check-gpu"])).await?;
    Ok("the example server's PTX compiles, and multiplies as the CPU does".into())
}
