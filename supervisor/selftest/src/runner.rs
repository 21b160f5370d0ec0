//! Runs the checks in their stages, each within its deadline, and goes on after a failure.

use std::fs;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use ringkeeper_client::Failure;
use ringkeeper_client::bundle::Redactor;
use ringkeeper_core::Short;
use ringkeeper_host::Home;
use ringkeeper_host::process::text_variables;
use ringkeeper_machine::Settings;
use ringkeeper_monitor::MonitoringSettings;
use serde_json::json;
use tokio::time::{Instant, timeout};

use crate::catalog::{Check, MACHINE, Need, STAGES};
use crate::node::Inventory;
use crate::report::NotPassed::{Failed, Skipped};
use crate::report::{CheckResult, Outcome, Report, Status};
use crate::testbed::Testbed;
use crate::trial::Trial;
use crate::{check_names, checks};

const TIME_LIMIT: Duration = Duration::from_mins(8);
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// The limit for each step after a check: saying why it was late, closing it, and closing the nodes.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
const DAEMON_LOG_LINES: usize = 2000;

/// What the user has asked of a selftest.
#[derive(Clone, Debug)]
pub struct Options {
    /// The checks to run after the first, which always runs. Empty means all.
    pub only: Vec<String>,
    /// Whether to use this machine alone, though it is in a cluster.
    pub here: bool,
    /// The variables to add to every rank's, on every node.
    pub env: Vec<(String, String)>,
    /// The Python interpreter that has PyTorch.
    pub python: String,
    /// The factor by which every deadline grows.
    pub time_scale: u32,
    /// Whether PyTorch uses gloo on the CPU, which tries its checks where it has no GPU.
    pub uses_gloo: bool,
}

impl Options {
    pub(crate) fn scale(&self, time: Duration) -> Duration {
        time * self.time_scale
    }

    fn selects(&self, name: &str) -> bool {
        name == MACHINE || self.only.is_empty() || self.only.iter().any(|it| it == name)
    }
}

/// One selftest.
pub struct Selftest<'a> {
    testbed: Testbed<'a>,
    redactor: Redactor,
    began: Instant,
    results: Vec<CheckResult>,
}

impl<'a> Selftest<'a> {
    /// Prepares a selftest. Nothing starts before [`Self::run`].
    pub async fn new(home: &'a Home, options: &'a Options) -> Result<Self, Failure> {
        let (began, mut redactor) = (Instant::now(), Redactor::new());
        let given = options.env.iter().map(|(name, value)| format!("{name}={value}"));
        redactor.learn(&json!([text_variables(), given.collect::<Vec<_>>()]));
        let password = Settings::load(home)?.etcd.and_then(|it| it.password);
        let monitoring = MonitoringSettings::load(home).unwrap_or_default();
        monitoring.secrets().chain(password).for_each(|secret| redactor.add(&secret));
        Ok(Self { testbed: Testbed::new(home, options).await?, redactor, began, results: vec![] })
    }

    /// Runs the selected checks, and `tell`s each result as it comes. Call [`Self::finish`] also if
    /// this future is dropped.
    pub async fn run(&mut self, mut tell: impl FnMut(&CheckResult)) {
        let options = self.testbed.options;
        let mut first = self.start().await;
        first.redact(&self.redactor);
        tell(self.results.push_mut(first));

        let cutoff = self.began + options.scale(TIME_LIMIT - 4 * CLOSE_TIMEOUT);
        for stage in STAGES {
            let not_passed = self.results.iter().filter(|it| it.status != Status::Passed);
            let not_passed: Vec<_> = not_passed.map(|it| it.name).collect();
            let selected = stage.checks.iter().filter(|check| options.selects(check.name));
            let trials = selected.map(|check| run_check(&self.testbed, check, &not_passed, cutoff));
            let mut results = stream::iter(trials).buffer_unordered(stage.concurrency);
            while let Some(mut result) = results.next().await {
                result.redact(&self.redactor);
                tell(self.results.push_mut(result));
            }
        }
    }

    /// Cleans up, and makes the report. Checks that have no result count as skipped.
    pub async fn finish(mut self) -> Report {
        let options = self.testbed.options;
        let _ = timeout(options.scale(CLOSE_TIMEOUT), self.testbed.close()).await;
        let logs = self.daemon_logs();
        let result_of = |name| {
            let found = self.results.extract_if(.., |it| it.name == name).next();
            let cut_short = || Err(Skipped("the selftest was interrupted".into()));
            found.unwrap_or_else(|| CheckResult::new(name, cut_short(), Duration::ZERO))
        };
        let selected = check_names().filter(|name| options.selects(name));
        let mut checks: Vec<_> = selected.map(result_of).collect();
        checks[0].files.extend(logs);
        Report::new(checks, self.began.elapsed())
    }

    /// The first check, which brings up the testbed.
    async fn start(&mut self) -> CheckResult {
        let options = self.testbed.options;
        let limit = options.scale(START_TIMEOUT);
        let outcome = match timeout(limit, self.testbed.start(options.scale(TIME_LIMIT))).await {
            Ok(Ok(())) => checks::machine(&self.testbed),
            Ok(Err(failure)) => Err(failure.into()),
            Err(_) => Err(Failed(format!("a node or its driver was silent for {}", Short(limit)))),
        };
        let mut result = CheckResult::new(MACHINE, outcome, self.began.elapsed());
        result.files.insert("nodes.json".into(), format!("{:#}", json!(self.testbed.nodes)));
        result
    }

    /// The ends of the logs of this machine's daemons.
    fn daemon_logs(&self) -> Vec<(String, String)> {
        let nodes = self.testbed.settings.nodes().into_iter().map(|node| format!("node-{node}"));
        let tail = |daemon: String| {
            let log = fs::read(self.testbed.client.home().daemon_log(&daemon)).unwrap_or_default();
            let log = String::from_utf8_lossy(&log);
            let start = log.rmatch_indices('\n').nth(DAEMON_LOG_LINES).map_or(0, |it| it.0 + 1);
            (format!("{daemon}.log"), self.redactor.clean(&log[start..]))
        };
        nodes.chain(["controller".into()]).map(tail).collect()
    }
}

async fn run_check(
    testbed: &Testbed<'_>,
    check: &Check,
    not_passed: &[&str],
    cutoff: Instant,
) -> CheckResult {
    let (began, trial) = (Instant::now(), Trial::new(testbed, check.name));
    let limit = testbed.options.scale(check.deadline).min(cutoff - began);
    let close_limit = testbed.options.scale(CLOSE_TIMEOUT);
    let attempt = async {
        applies(testbed, check, not_passed).await?;
        checks::run(&trial, check.procedure).await
    };
    let outcome = if limit.is_zero() {
        Err(Failed("it did not run, since earlier checks used up the time".into()))
    } else if let Ok(outcome) = timeout(limit, attempt).await {
        outcome
    } else {
        let state = async { Some(trial.record(trial.latest_run()?).await.ok()?.describe()) };
        let state = timeout(close_limit, state).await.ok().flatten().unwrap_or_default();
        Err(Failed(format!("it did not end within {}\n{state}", Short(limit)).trim().into()))
    };
    let unclosed = match timeout(close_limit, trial.close()).await {
        Ok(closed) => closed.err().map(|it| format!("its record is incomplete: {it}")),
        Err(_) => Some(format!("its job did not stop within {}", Short(close_limit))),
    };
    let mut result = CheckResult::new(check.name, outcome, began.elapsed());
    if let Some(problem) = unclosed {
        (result.status, result.detail) = (Status::Failed, format!("{}\n{problem}", result.detail));
    }
    CheckResult { files: trial.take_files(), ..result }
}

/// Skips the check unless all that it needs is there. A job or a ban may have come since the start.
async fn applies(testbed: &Testbed<'_>, check: &Check, not_passed: &[&str]) -> Outcome<()> {
    let skip_if = |obstacle: Option<String>| obstacle.map_or(Ok(()), |why| Err(Skipped(why)));
    skip_if(testbed.gpu_nodes().next().is_none().then(|| "no GPU".into()))?;
    for &need in check.needs {
        skip_if(match need {
            Need::Faults => testbed.drill_ban().await?.map(|node| format!("{node} forbids drills")),
            Need::After(name) => not_passed.contains(&name).then(|| format!("{name} did not pass")),
            _ => testbed.gpu_nodes().find_map(|(node, inventory)| {
                Some(format!("{}: {}", node.name, lacks(inventory, need)?.lines().next()?))
            }),
        })?;
    }
    skip_if(testbed.live_job().await?.map(|job| format!("it would disturb the job {job}")))
}

/// Why a node does not meet a need, if it does not.
fn lacks(inventory: &Inventory, need: Need) -> Option<String> {
    match need {
        Need::Nccl(least @ [major, minor, patch]) => match &inventory.nccl {
            Ok(version) => (version.split('.').flat_map(str::parse::<u32>).lt(least))
                .then(|| format!("NCCL {version} is older than {major}.{minor}.{patch}")),
            Err(error) => Some(error.clone()),
        },
        Need::Nvml => inventory.nvml.clone().err(),
        Need::Torch => inventory.torch.clone().err(),
        Need::PythonSdk => inventory.python_sdk.clone().err(),
        Need::Program(name) => (!inventory.programs.iter().any(|it| it == name))
            .then(|| format!("{name} is not installed")),
        Need::Faults | Need::After(_) => None,
    }
}
