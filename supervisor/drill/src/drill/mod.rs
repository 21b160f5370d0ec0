//! One drill: starts the job, lets it settle, runs a trial, and again until the schedule is done.

mod cleanup;

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use ringkeeper_client::{Client, Failure, HasState};
use ringkeeper_core::spec::{JobSpec, Template};
use ringkeeper_core::{Kind, MAX_ALIKE_ATTEMPTS, RESTART_PROGRESS_MARGIN};
use ringkeeper_host::Home;
use ringkeeper_proto::operator::Status;

use crate::drilled_job::{DrilledJob, Submitted, Submitter};
use crate::injector::Injector;
use crate::observe::{JobView, Observer, is_local, traffic};
use crate::plan::Planner;
use crate::report::{Entry, Report, ReportBuilder};
use crate::score::{Rules, score_undisturbed};
use crate::trial::{TrialRunner, sees_progress};
use crate::trial_record::{JobResult, Trial};
use crate::{Fault, Schedule};

/// A job that shows no step, or no checkpoint, by then is taken to report none.
const FIRST_STEP_TIMEOUT: Duration = Duration::from_secs(3);
const SAVES_TIMEOUT: Duration = Duration::from_secs(5);
const MIN_PATIENCE: Duration = Duration::from_secs(60);
/// The drill's clock and the controller's see a run's start at slightly different times.
const CLOCK_MARGIN: Duration = Duration::from_secs(1);

/// The job that a drill disturbs, and the limits that the drill holds it to.
pub struct Config {
    /// The job.
    pub spec: JobSpec,
    /// The client with which the drill asks for the status and stops the job. It may be one that
    /// starts the controller, since only stopping the job would do so.
    pub client: Client,
    /// Whether the job was running before the drill. If so it is left running, and is not started
    /// again once it has ended.
    pub was_running: bool,
    /// How long the job is left alone before each fault.
    pub gap: Duration,
    /// How long after its timeout a verdict may come.
    pub slack: Duration,
    /// How long a recovery may take before it is a hang. The default follows from the job's start.
    pub patience: Option<Duration>,
}

/// Why a drill could not go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The job or its flags were refused as bad input.
    #[error("{0}")]
    Refused(String),
    /// The home of this node's machine holds the file that bans drills.
    #[error(
        "the node {0} forbids drills\n\
         No fault was injected. To allow them, remove the file no-drills from its home."
    )]
    Forbidden(String),
    /// The job did not come to run, or to answer requests.
    #[error("the job cannot be drilled: {0}")]
    NeverRan(String),
    /// Nothing returns this. It is kept for programs that name it.
    #[error("cannot run `supervisor up`: {0}")]
    Io(#[from] io::Error),
}

/// What a drill is doing, for a display of its progress.
pub enum Event<'a> {
    /// The job is being started.
    Starting,
    /// This fault is being injected.
    Injecting(Fault),
    /// A fault has been scored or skipped.
    Scored(&'a Entry),
}

/// A drill of one job, which `S` submits.
pub struct Drill<'a, S = crate::compat::Options> {
    home: &'a Home,
    config: Config,
    submitter: S,
    schedule: Schedule,
    observer: Observer,
    injector: Injector,
    report: ReportBuilder,
    job: Option<DrilledJob>,
    /// The URLs of the cluster's etcd.
    etcd: Vec<String>,
    /// The nodes of other machines that have had a rank.
    remote_nodes: BTreeSet<String>,
    /// Where the job ran before the first fault.
    first_place: Option<String>,
    /// The number of ranks that the job started with.
    full_size: usize,
    /// The restarts that the drill has caused since the budget of a job without steps refilled.
    restarts: u32,
    /// How long an attempt must run to outlive those that the drill has ended.
    time_to_outlive: Duration,
    /// How many collectives the attempt that the drill ended last had finished.
    last_collectives: u64,
}

impl<'a, S: Submitter> Drill<'a, S> {
    /// Prepares a drill. Nothing starts before [`Self::run`].
    pub fn with_submitter(
        home: &'a Home,
        config: Config,
        submitter: S,
        schedule: Schedule,
    ) -> Self {
        Self {
            home,
            config,
            submitter,
            observer: Observer::new(),
            injector: Injector::new(home),
            report: ReportBuilder::new(schedule.seed, SystemTime::now()),
            schedule,
            job: None,
            etcd: Vec::new(),
            remote_nodes: BTreeSet::new(),
            first_place: None,
            full_size: 0,
            restarts: 0,
            time_to_outlive: Duration::ZERO,
            last_collectives: 0,
        }
    }

    /// Injects and scores each fault of the schedule. Dropping this future undoes the fault in
    /// progress. Call [`Self::finish`] in any case.
    pub async fn run(&mut self, mut tell: impl FnMut(Event)) -> Result<(), Error> {
        tell(Event::Starting);
        self.start().await?;
        let mut is_lost = false;
        while let Some((fault, mut rng)) =
            self.schedule.next(self.report.elapsed(self.observer.now()))
        {
            if is_lost || !self.settle(fault).await {
                if self.config.was_running {
                    tell(Event::Scored(self.report.skip(fault, "the job no longer runs".into())));
                    self.schedule.rule_out(fault);
                    continue;
                }
                tell(Event::Starting);
                self.stop().await;
                self.start().await?;
                self.settle(fault).await;
            }
            let status = self.status().await?;
            tell(Event::Injecting(fault));
            let trial = self.try_fault(fault, &mut rng, &status).await;
            is_lost = trial.as_ref().is_ok_and(|trial| trial.result != JobResult::Continued);
            let (slack, restart_budget) = (self.config.slack, self.config.spec.restart_budget);
            tell(Event::Scored(match trial {
                Ok(trial) => self.report.add(&trial, Rules { slack, restart_budget }),
                Err(reason) => {
                    // Once a storm has hit one process, a refusal speaks only of its own victim.
                    if self.report.hits.is_empty() {
                        self.schedule.rule_out(fault);
                    }
                    self.report.skip(fault, reason)
                }
            }));
            self.reinstate(&status).await;
            self.observer
                .read(|view| self.report.resource_usage.sample(self.home, &status, &view.job));
        }
        self.report.is_complete = true;
        Ok(())
    }

    /// Stops the job unless it was running before the drill, looks for orphans, and makes the
    /// report.
    pub async fn finish(mut self) -> Report {
        let end = self.observer.now();
        self.stop().await;
        self.note_place();
        self.observer.read(|view| self.report.into_report(&self.config.spec, view, end))
    }

    /// Submits the job, and waits until it runs and has shown its first progress.
    async fn start(&mut self) -> Result<(), Error> {
        let (spec, observer) = (&self.config.spec, &self.observer);
        let (began, serves) = (observer.now(), spec.serve.is_some());
        let refuse = |failure: Failure| match failure.is_bad_input() {
            true => Error::Refused(failure.to_string()),
            false => Error::NeverRan(failure.to_string()),
        };
        let Submitted { receipt, etcd } = self.submitter.submit(self.home).await.map_err(refuse)?;
        let job = DrilledJob::watch(&self.config, receipt, observer).await;
        let output = job.output.clone();
        (self.job, self.etcd) = (Some(job), etcd);
        self.status().await?;
        let runs =
            observer.until(spec.timeouts.startup, |it| it.is_followed && it.is_running()).await;
        output.lock().await.scan().await;
        if !runs {
            let job = observer.read(|view| view.job.clone());
            let mut problem = format!("it is {}: {}", job.state, job.reason());
            if job.has_ended() {
                let printed = output.lock().await.last_lines.make_contiguous().join("\n");
                problem = format!("it ended before the first fault: {}\n{printed}", job.reason());
                self.job = None;
            }
            return Err(Error::NeverRan(problem));
        }
        if !self.config.was_running {
            self.report.slowest_start = self.report.slowest_start.max(Some(observer.now() - began));
        }
        // Incidents and output from before this point are not the drill's to judge.
        self.full_size = observer.change(|view, now| {
            view.take_observations();
            view.progress.undisturbed_since = Some(now);
            view.job.ranks.len()
        });
        (self.restarts, self.time_to_outlive) = (0, Duration::ZERO);
        self.first_place = Some(observer.read(JobView::place));

        if !serves {
            // A script with the hook is there to count collectives, once its imports are done.
            let has_hook = spec.command.get(1).and_then(Template::literal) == Some("hook")
                || spec.command.iter().any(|word| word.contains("supervisor hook"));
            let has_progressed = |view: &JobView| view.progress.last > Some(began);
            let can_progress = |view: &JobView| has_progressed(view) || view.collectives.is_some();
            if (has_hook || observer.until(FIRST_STEP_TIMEOUT, can_progress).await)
                && observer.until(MIN_PATIENCE, has_progressed).await
            {
                let start = observer.now() - began;
                self.report.slowest_start = self.report.slowest_start.map(|it| it.max(start));
            }
        } else if observer
            .until(FIRST_STEP_TIMEOUT, |it| traffic::gateway(self.home, it).is_some())
            .await
        {
            let patience = self.patience();
            self.job.iter_mut().for_each(|it| it.drive_traffic(self.home, spec));
            let is_warm =
                |view: &JobView| view.answers.iter().all(|it| *it >= traffic::WARMUP_ANSWERS);
            if !observer.until(patience, is_warm).await {
                let error =
                    observer.read(|view| view.last_stream_error.clone()).unwrap_or_default();
                return Err(Error::NeverRan(format!("it answers no request. {error}")));
            }
        }
        self.report.began.get_or_insert(observer.now());
        Ok(())
    }

    /// Waits until the job has made up for the last fault, and says whether it runs.
    async fn settle(&mut self, next: Fault) -> bool {
        let (observer, patience) = (&self.observer, self.patience());
        // An elastic job grows back. Only steps past the highest so far refill a restart budget.
        let (best, is_visible) = observer.read(|it| (it.best_step, sees_progress(self.home, it)));
        let is_whole = |view: &JobView| view.is_running() && view.job.ranks.len() >= self.full_size;
        observer.until(patience, is_whole).await;
        if is_visible {
            observer.until(patience, |view| view.step.is_none_or(|step| step > best)).await;
            // A job that only counts collectives stops if too many attempts end at a like count.
            if observer.read(|view| view.progress.counts_collectives)
                && self.restarts + 2 > MAX_ALIKE_ATTEMPTS
            {
                let unlike = Some(2 * self.last_collectives);
                let limit = patience + 2 * self.time_to_outlive;
                observer.until(limit, |view| view.collectives > unlike).await;
                self.restarts = 0;
            }
        } else if self.restarts > 0 && self.restarts + 2 > self.config.spec.restart_budget {
            // A job that shows no progress refills its budget by outliving the attempts before.
            let since = observer.read(|it| it.running_since).unwrap_or_default();
            let lifetime = self.time_to_outlive + RESTART_PROGRESS_MARGIN;
            let lifetime = lifetime.min(self.config.spec.timeouts.startup) + CLOCK_MARGIN;
            observer.sleep_until(since + lifetime).await;
            self.restarts = 0;
        }
        if matches!(next, Fault::StoreDown | Fault::CorruptCheckpoint) && is_visible {
            observer.until(SAVES_TIMEOUT, |view| view.saves_every.is_some()).await;
        }
        observer.sleep_until(observer.now() + self.config.gap).await;
        observer.until(patience, JobView::is_running).await
    }

    /// Plans a fault and runs its trial. The error says why the fault is skipped.
    async fn try_fault(
        &mut self,
        fault: Fault,
        rng: &mut Rng,
        status: &Status,
    ) -> Result<Trial, String> {
        self.score_undisturbed_time();
        let Self { home, observer, injector, etcd, config: Config { spec, slack, .. }, .. } =
            &*self;
        let (plan, running_since, job) = observer.read(|view| {
            let (sees_progress, saves_every) = (sees_progress(home, view), view.saves_every);
            let planner =
                Planner { spec, job: &view.job, status, etcd, sees_progress, saves_every };
            let plan = match self.schedule.is_storm {
                true => planner.plan_storm(fault, rng),
                false => planner.plan(fault, rng),
            };
            (plan, view.running_since, view.job.clone())
        });
        let (plan, collectives) = (plan?, observer.read(|view| view.collectives));
        observer.change(|view, _| view.progress.undisturbed_since = None);
        let (slack, patience) = (*slack, self.patience());
        let runner = TrialRunner { home, spec, observer, injector, slack, patience };
        let trial = runner.run(fault, plan).await;
        if !trial.as_ref().is_ok_and(|trial| trial.result != JobResult::Continued) {
            observer.change(|view, now| {
                view.progress.undisturbed_since = view.progress.last.or(Some(now))
            });
        }
        let nodes = job.ranks.into_iter().map(|rank| rank.node);
        self.remote_nodes.extend(nodes.filter(|node| !is_local(self.home, node)));
        let trial = trial?;
        if trial.restarted {
            let lifetime = trial.injected_at.saturating_sub(running_since.unwrap_or_default());
            self.time_to_outlive = self.time_to_outlive.max(lifetime);
            self.last_collectives = collectives.unwrap_or(0);
            self.restarts += trial.expected.len().max(1) as u32;
        }
        Ok(trial)
    }

    /// Scores the time since the last trial.
    fn score_undisturbed_time(&mut self) {
        let observed = self.observer.change(|view, _| view.take_observations());
        self.report.problems.extend(score_undisturbed(&observed));
        let jitter = observed.incidents.iter().filter(|it| it.incident.is(Kind::Jitter));
        let longest = jitter.map(|it| Duration::from_millis(it.incident.detected_after_ms)).max();
        self.report.longest_jitter = self.report.longest_jitter.max(longest);
    }

    /// Waits for a fresh status, and fails if a node now forbids drills.
    async fn status(&self) -> Result<Status, Error> {
        let now = self.observer.now();
        self.observer
            .until(self.patience(), |view| view.status.as_ref().is_some_and(|it| it.1 >= now))
            .await;
        let status = self.observer.read(|view| view.status.clone()).unwrap_or_default().0;
        match status.nodes.iter().find(|node| node.forbids_drills) {
            Some(node) => Err(Error::Forbidden(node.name.clone())),
            None => Ok(status),
        }
    }

    /// How long a recovery may take before it is a hang.
    fn patience(&self) -> Duration {
        let timeouts = &self.config.spec.timeouts;
        let from_start = self.report.slowest_start.map(|start| (5 * start).max(MIN_PATIENCE));
        self.config.patience.or(from_start).unwrap_or(timeouts.startup)
    }
}
