//! One drill: starts the job, lets it settle, runs a trial, and again until the schedule is done.

mod aftermath;

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use ringkeeper_core::spec::JobSpec;
use ringkeeper_host::Home;
use ringkeeper_proto::operator::Status;

use crate::dispatch::Dispatcher;
use crate::plan::Scene;
use crate::record::{Fate, Trial};
use crate::report::{Entry, Findings, Report};
use crate::score::{Rules, score_calm};
use crate::subject::{Subject, Up};
use crate::trial::{Umpire, sees_progress};
use crate::watch::{Lookout, View, traffic};
use crate::{FORBIDDING_FILE, Fault, Schedule};

/// A job that shows no step, or no checkpoint, by then is taken to report none.
const FIRST_STEP_WITHIN: Duration = Duration::from_secs(3);
const SAVES_WITHIN: Duration = Duration::from_secs(5);
const LEAST_PATIENCE: Duration = Duration::from_secs(60);
/// Running this much longer than the attempt before refills a restart budget.
const OUTLIVE_BY: Duration = Duration::from_secs(11);

pub struct Options {
    pub spec: JobSpec,
    pub up: Up,
    /// It was running before the drill, and is left running.
    pub is_borrowed: bool,
    /// This machine's name in the cluster, and the cluster's etcd.
    pub machine: String,
    pub etcd: Vec<String>,
    /// How long the job is left alone before each fault.
    pub gap: Duration,
    pub slack: Duration,
    pub patience: Option<Duration>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Refused(String),
    #[error(
        "the node {0} forbids drills\n\
         No fault was injected. To allow them, remove the file {FORBIDDING_FILE} from its home."
    )]
    Forbidden(String),
    #[error("the job cannot be drilled: {0}")]
    NeverRan(String),
    #[error("cannot run `supervisor up`: {0}")]
    Io(#[from] io::Error),
}

pub enum Event<'a> {
    Starting,
    Injecting(Fault),
    Scored(&'a Entry),
}

pub struct Drill<'a> {
    home: &'a Home,
    options: Options,
    schedule: Schedule,
    lookout: Lookout,
    subject: Option<Subject>,
    findings: Findings,
    /// Every node that has had a rank.
    nodes: BTreeSet<String>,
    full_size: usize,
    /// Restarts that a job which shows no progress has been charged, and how long it last lived.
    streak: (u32, Duration),
}

impl<'a> Drill<'a> {
    pub fn new(home: &'a Home, options: Options, schedule: Schedule) -> Self {
        let (lookout, findings) = (Lookout::new(), Findings::new(schedule.seed, SystemTime::now()));
        let (subject, nodes, full_size, streak) = Default::default();
        Self { home, options, schedule, lookout, subject, findings, nodes, full_size, streak }
    }

    /// Dropping this undoes the fault in progress. Call [`Self::finish`] in any case.
    pub async fn run(&mut self, mut tell: impl FnMut(Event)) -> Result<(), Error> {
        tell(Event::Starting);
        self.start().await?;
        let mut is_lost = false;
        while let Some((fault, mut dice)) =
            self.schedule.next(self.findings.elapsed(self.lookout.now()))
        {
            if is_lost || !self.settle(fault).await {
                if self.options.is_borrowed {
                    tell(Event::Scored(self.findings.skip(fault, "the job no longer runs".into())));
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
            let trial = self.try_fault(fault, &mut dice, &status).await;
            is_lost = trial.as_ref().is_ok_and(|trial| trial.fate != Fate::WentOn);
            let (slack, restart_budget) = (self.options.slack, self.options.spec.restart_budget);
            tell(Event::Scored(match trial {
                Ok(trial) => self.findings.add(&trial, Rules { slack, restart_budget }),
                Err(reason) => {
                    self.schedule.rule_out(fault);
                    self.findings.skip(fault, reason)
                }
            }));
            self.reinstate(&status).await;
            self.lookout.read(|view| self.findings.footprint.sample(self.home, &status, &view.job));
        }
        self.findings.is_complete = true;
        Ok(())
    }

    /// Stops the job unless it is borrowed.
    pub async fn finish(mut self) -> Report {
        let end = self.lookout.now();
        self.stop().await;
        self.lookout.read(|view| self.findings.into_report(&self.options.spec, view, end))
    }

    async fn start(&mut self) -> Result<(), Error> {
        let (Options { spec, up, .. }, lookout) = (&self.options, &self.lookout);
        let (began, serves) = (lookout.now(), spec.serve.is_some());
        self.subject = Some(Subject::start(self.home, up, spec, lookout).await?);
        self.status().await?;
        if !lookout.until(spec.timeouts.startup, |it| it.is_followed && it.is_running()).await {
            let job = lookout.read(|view| view.job.clone());
            return Err(match self.subject.take_if(|_| job.has_ended()) {
                Some(subject) => subject.autopsy().await,
                None => Error::NeverRan(format!("it is {}: {}", job.state, job.reason())),
            });
        }
        if !self.options.is_borrowed {
            self.findings.slowest_start =
                self.findings.slowest_start.max(Some(lookout.now() - began));
        }
        // What went before is history, and not the drill's to judge.
        self.full_size = lookout.change(|view, now| {
            view.take_observations();
            view.pulse.calm_since = Some(now);
            view.job.ranks.len()
        });
        self.streak = Default::default();

        if !serves {
            lookout.until(FIRST_STEP_WITHIN, |view| view.pulse.last > Some(began)).await;
        } else if lookout
            .until(FIRST_STEP_WITHIN, |it| traffic::gateway(self.home, it).is_some())
            .await
        {
            let patience = self.patience();
            self.subject.iter_mut().for_each(|it| it.drive_traffic(self.home, spec, lookout));
            let has_rehearsed =
                |view: &View| view.answers.iter().all(|it| *it >= traffic::REHEARSALS);
            if !lookout.until(patience, has_rehearsed).await {
                let error = lookout.read(|view| view.last_stream_error.clone()).unwrap_or_default();
                return Err(Error::NeverRan(format!("it answers no request. {error}")));
            }
        }
        self.findings.began.get_or_insert(lookout.now());
        Ok(())
    }

    /// Waits until the job has made up for the last fault, and says whether it runs.
    async fn settle(&mut self, next: Fault) -> bool {
        let (lookout, patience) = (&self.lookout, self.patience());
        // An elastic job grows back. Only steps past the highest so far refill a restart budget.
        let (best, is_blind) =
            lookout.read(|it| (it.best_step, !sees_progress(self.dispatcher(), it)));
        let is_whole = |view: &View| view.is_running() && view.job.ranks.len() >= self.full_size;
        lookout.until(patience, is_whole).await;
        lookout.until(patience, |view| is_blind || view.step.is_none_or(|step| step > best)).await;
        if is_blind && self.streak.0 > 0 && self.streak.0 + 2 > self.options.spec.restart_budget {
            let due = lookout.read(|it| it.running_since).unwrap_or_default()
                + self.streak.1
                + OUTLIVE_BY;
            lookout.until(due.saturating_sub(lookout.now()), |_| false).await;
            self.streak.0 = 0;
        }
        if matches!(next, Fault::StoreDown | Fault::CorruptCheckpoint) && !is_blind {
            lookout.until(SAVES_WITHIN, |view| view.saves_every.is_some()).await;
        }
        lookout.until(self.options.gap, |_| false).await;
        lookout.until(patience, View::is_running).await
    }

    async fn try_fault(
        &mut self,
        fault: Fault,
        dice: &mut Rng,
        status: &Status,
    ) -> Result<Trial, String> {
        self.judge_calm();
        let (lookout, dispatcher, patience) = (&self.lookout, self.dispatcher(), self.patience());
        let Options { spec, etcd, slack, .. } = &self.options;
        let (plan, running_since, job) = lookout.read(|view| {
            let (sees_progress, saves_every) = (sees_progress(dispatcher, view), view.saves_every);
            let scene = Scene { spec, job: &view.job, status, etcd, sees_progress, saves_every };
            (scene.plan(fault, dice), view.running_since, view.job.clone())
        });
        let plan = plan?;
        lookout.change(|view, _| view.pulse.calm_since = None);
        let trial = Umpire { spec, lookout, dispatcher, slack: *slack, patience }
            .conduct(fault, plan)
            .await;
        if !trial.as_ref().is_ok_and(|trial| trial.fate != Fate::WentOn) {
            lookout.change(|view, now| view.pulse.calm_since = view.pulse.last.or(Some(now)));
        }
        self.nodes.extend(job.ranks.into_iter().map(|rank| rank.node));
        let trial = trial?;
        if trial.restarted {
            let lived = trial.injected_at.saturating_sub(running_since.unwrap_or_default());
            self.streak = (self.streak.0 + trial.blows.len() as u32, lived);
        }
        Ok(trial)
    }

    /// Judges the time since the last trial.
    fn judge_calm(&mut self) {
        let observed = self.lookout.change(|view, _| view.take_observations());
        self.findings.problems.extend(score_calm(&observed));
        let jitter = observed.sightings.iter().filter(|it| it.incident.kind == "jitter");
        let longest = jitter.map(|it| Duration::from_millis(it.incident.detected_after_ms)).max();
        self.findings.longest_jitter = self.findings.longest_jitter.max(longest);
    }

    /// A fresh one, from a cluster that still allows drills.
    async fn status(&self) -> Result<Status, Error> {
        let now = self.lookout.now();
        self.lookout
            .until(self.patience(), |view| view.status.as_ref().is_some_and(|it| it.1 >= now))
            .await;
        let status = self.lookout.read(|view| view.status.clone()).unwrap_or_default().0;
        match status.nodes.iter().find(|node| node.forbids_drills) {
            Some(node) => Err(Error::Forbidden(node.name.clone())),
            None => Ok(status),
        }
    }

    fn patience(&self) -> Duration {
        let timeouts = &self.options.spec.timeouts;
        let from_start = self.findings.slowest_start.map(|start| (5 * start).max(LEAST_PATIENCE));
        self.options.patience.or(from_start).unwrap_or(timeouts.startup)
    }

    fn dispatcher(&self) -> Dispatcher<'_> {
        Dispatcher {
            home: self.home,
            program: &self.options.up.program,
            machine: &self.options.machine,
        }
    }
}
