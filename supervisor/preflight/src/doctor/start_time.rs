//! Says where the last start of each engine went, and what would shorten the next.

use ringkeeper_client::Client;
use ringkeeper_core::StartPhase;
use ringkeeper_core::spec::{Engine, JobSpec};
use ringkeeper_fabric::checks::Check;
use ringkeeper_proto::env;
use ringkeeper_proto::operator::{Job, PhaseTime};
use ringkeeper_terminal::print;

const NAME: &str = "start-time";
/// A phase is worth shortening if it takes this long, and a tenth of the start.
const MIN_SLOW_MS: u64 = 5000;

/// Checks the newest run of `job`, or of every job that has not ended.
pub async fn check(client: &Client, job: Option<&JobSpec>) -> Vec<Check> {
    let Ok(status) = client.status(false).await else { return Vec::new() };
    let is_wanted = |it: &&Job| job.map_or(!it.has_ended(), |spec| spec.name == it.name);
    let status = status.live_or_recorded();
    let mut checks = Vec::new();
    for run in status.jobs.iter().filter(is_wanted).filter(|it| !it.last_start.is_empty()) {
        let described = client.describe(run.run).await.ok();
        let stored =
            described.and_then(|it| serde_json::from_str(&it.live_or_recorded().spec).ok());
        checks.extend(job.or(stored.as_ref()).map(|spec| judge(spec, &run.last_start)));
    }
    checks
}

fn judge(spec: &JobSpec, phases: &[PhaseTime]) -> Check {
    let total: u64 = phases.iter().map(|it| it.ms).sum();
    let (name, took) = (&spec.name, print::millis(total));
    let detail = format!("the last start of {name} took {took}: {}", print::phases(phases));

    let mut slow: Vec<_> =
        phases.iter().filter(|it| it.ms >= MIN_SLOW_MS.max(total / 10)).collect();
    slow.sort_by_key(|it| std::cmp::Reverse(it.ms));
    let advise = |it: &PhaseTime| {
        Some(format!("To shorten `{}`, {}.", it.name, remedy(spec, it.name.parse().ok()?)?))
    };
    match slow.into_iter().filter_map(advise).collect::<Vec<_>>() {
        advice if advice.is_empty() => Check::ok(NAME, detail),
        advice => Check::warning(NAME, detail, advice.join(" ")),
    }
}

/// What would shorten a phase, of what the job does not do yet.
fn remedy(spec: &JobSpec, phase: StartPhase) -> Option<&'static str> {
    use Engine::{LlamaCpp, Sglang, Vllm};
    let mentions =
        |text| spec.command.iter().any(|it| it.literal().is_some_and(|it| it.contains(text)));
    let picks_loader = spec.env.contains_key(env::FAST_LOAD) || mentions("--load-format");
    let keeps_weights = spec.roles.iter().any(|role| role.persists);
    Some(match (phase, spec.serve.as_ref()?.engine) {
        (StartPhase::Launch, _) if !spec.before_launch.is_empty() => {
            "do less in `before_launch`, which runs before every start"
        }
        (StartPhase::Imports, Vllm | Sglang) if !spec.restarts_warm => {
            "set `restart.warm = true`, which keeps a replacement that has done them"
        }
        (StartPhase::Weights, Vllm | Sglang) if !keeps_weights && !picks_loader => {
            "read them by direct I/O, with `env.RINGKEEPER_FAST_LOAD = 1` and \
             `container.io_uring = true`"
        }
        (StartPhase::Weights, Vllm | Sglang) if !keeps_weights => {
            "keep them in a weight daemon, as the template does once `weight_cache` is set"
        }
        (StartPhase::Weights, LlamaCpp) if !mentions("--direct-io") && !mentions("--load-mode") => {
            "try `--direct-io`, which newer builds call `--load-mode dio`"
        }
        (StartPhase::Compile, Vllm) if !mentions("--enforce-eager") => {
            "start once more, since a first start fills the caches; if it stays slow, \
             `--no-enable-flashinfer-autotune` or `--enforce-eager` trades throughput for it"
        }
        (StartPhase::Compile, Sglang) if !mentions("--disable-flashinfer-autotune") => {
            "start once more, since a first start fills the caches; if it stays slow, \
             `--disable-flashinfer-autotune` trades throughput for it"
        }
        (StartPhase::Graphs, Vllm) if !mentions("--max-cudagraph-capture-size") => {
            "set `--max-cudagraph-capture-size` to the most requests that run at once"
        }
        (StartPhase::Graphs, Sglang) if !mentions("--cuda-graph-max-bs") => {
            "set `--cuda-graph-max-bs-decode` to the most requests that run at once"
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use ringkeeper_core::spec::{FileContext, JobFile};

    use super::*;

    fn check(rest: &str, seconds: &[(&str, u64)]) -> Check {
        let job = format!(
            "name = 'chat'\ncommand = ['vllm', 'serve', 'm']\n{rest}
            [serve]\nlisten = '127.0.0.1:0'\nengine = 'vllm'"
        );
        let phase = |(name, s): &(&str, u64)| PhaseTime { name: name.to_string(), ms: s * 1000 };
        let phases: Vec<_> = seconds.iter().map(phase).collect();
        judge(&JobFile::parse(&job, &FileContext::default()).unwrap().spec, &phases)
    }

    #[test]
    fn the_slowest_phase_is_advised_on_first_and_a_short_one_not_at_all() {
        let check = check("", &[("imports", 30), ("weights", 70), ("graphs", 6)]);
        let detail =
            "the last start of chat took 106.0 s: imports 30.0 s, weights 70.0 s, graphs 6.0 s";
        assert_eq!(check.detail, detail);
        let advice = check.advice.unwrap();
        assert!(advice.starts_with("To shorten `weights`, read them by direct I/O"), "{advice}");
        assert!(advice.contains("`restart.warm = true`") && !advice.contains("graph"), "{advice}");
    }

    #[test]
    fn what_the_job_does_already_is_not_advised() {
        assert_eq!(check("restart.warm = true", &[("imports", 30), ("weights", 1)]).advice, None);
    }
}
