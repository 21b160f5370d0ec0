//! Carries out one plan, and writes down what follows. It judges nothing.

use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use ringkeeper_client::HasState;
use ringkeeper_core::spec::JobSpec;
use ringkeeper_core::{JobState, RESTART_PROGRESS_MARGIN};
use ringkeeper_host::Home;
use ringkeeper_proto::fault::FaultRequest;
use ringkeeper_proto::fault::fault_event::Kind as FaultEvent;
use ringkeeper_proto::millis;

use crate::Fault;
use crate::inject::processes::RunProcesses;
use crate::inject::unix_millis;
use crate::injector::{FaultTask, Injector};
use crate::observe::{JobView, Observer, traffic};
use crate::plan::{Hold, Plan, PlannedInjection};
use crate::score::find_match;
use crate::trial_record::{JobResult, ObservedIncident, Trial};

/// A verdict that is late is still waited for this long, to tell it from a missing one.
const LATE_VERDICT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the supervisor is given to find that it can only wait, or to start elsewhere.
const REPLAN_TIMEOUT: Duration = Duration::from_secs(2);
/// How long tasks that are to inject together are given to start.
const START_DELAY: Duration = Duration::from_secs(1);

/// How long the supervisor may take to see that a fault has cleared.
const CLEARING_TIME: Duration = Duration::from_secs(1);
const TOO_BUSY: &str = "this machine is too busy to keep a pause short";

/// Runs the trial of one fault.
pub(crate) struct TrialRunner<'a> {
    pub home: &'a Home,
    pub spec: &'a JobSpec,
    pub observer: &'a Observer,
    pub injector: &'a Injector,
    pub slack: Duration,
    /// How long a recovery may take before it is a hang.
    pub patience: Duration,
}

impl TrialRunner<'_> {
    /// Injects the fault, and records what follows until the job has recovered. The error says why
    /// the fault could not be injected.
    pub async fn run(&self, fault: Fault, plan: Plan) -> Result<Trial, String> {
        let before = self.observer.read(|view| view.job.clone());
        let Plan { target, injections, hold, tolerance } = plan;
        let injected_at = self.observer.now();
        let restart_patience = Duration::from_millis(before.patience_ms);
        let mut trial =
            Trial { fault, target, injected_at, restart_patience, tolerance, ..Trial::default() };
        let duration = self.deadline(hold, &injections, restart_patience);
        let mut tasks = self.inject(&mut trial, before.run, injections, duration).await?;

        if let Hold::For(_) = hold {
            self.await_harmless_fault(&mut trial, &mut tasks[0], duration).await;
        } else {
            self.await_verdicts(&mut trial).await;
        }
        let has_all_verdicts = self.observer.read(|view| has_all_verdicts(&trial, view));
        if trial.tolerance.restart && has_all_verdicts {
            let limit = restart_patience + self.slack + LATE_VERDICT_TIMEOUT;
            let is_waiting = |it: &JobView| it.observed.incidents.iter().any(|it| it.is_awaited());
            self.observer.until(limit, |view| !is_waiting(view)).await;
        }
        if hold == Hold::UntilRecovered && has_all_verdicts {
            self.observer.until(self.patience, has_recovered).await;
        } else if trial.tolerance.restart && has_all_verdicts {
            let has_replanned = |it: &JobView| it.job.is(JobState::Waiting) || has_recovered(it);
            self.observer.until(REPLAN_TIMEOUT, has_replanned).await;
        }
        drop(tasks);
        self.injector.await_undone().await;
        let lasted = self.observer.now() - trial.injected_at;
        if hold == Hold::WithinPatience && lasted + CLEARING_TIME > restart_patience {
            self.excuse_restart(&mut trial, TOO_BUSY.into());
        }

        if let Err(missing) = self.await_recovery(&mut trial).await {
            trial.result = JobResult::Hung(missing);
        }
        let (after, pids) = self.observer.change(|view, now| {
            (trial.seen_at, trial.closed_at) = (view.first_trouble, now);
            trial.observed = view.take_observations();
            (view.job.clone(), view.pids())
        });
        trial.restarted = after.epoch != before.epoch;
        if after.is(JobState::Succeeded) {
            trial.result = JobResult::Continued;
            if !trial.observed.incidents.iter().any(ObservedIncident::is_verdict) {
                trial.expected.clear();
                trial.inconclusive = Some("the job finished before the fault could tell".into());
            }
        } else if after.has_ended() {
            trial.result = JobResult::Ended(after.reason.unwrap_or(after.state));
        }
        // Of a job that hangs, it is not known which processes should be there.
        if !matches!(trial.result, JobResult::Hung(_)) {
            let processes = RunProcesses { home: self.home, run: before.run };
            trial.orphans = processes.lasting_orphans(&pids).await;
        }
        Ok(trial)
    }

    /// How long the nodes hold the fault unless the drill cancels it sooner.
    fn deadline(&self, hold: Hold, injections: &[PlannedInjection], wait: Duration) -> Duration {
        let expected = injections.iter().filter_map(|it| it.expected.as_ref());
        let within = expected.map(|verdict| verdict.within).max().unwrap_or_default();
        let until_restart = within.max(wait) + self.slack + LATE_VERDICT_TIMEOUT;
        match hold {
            Hold::For(duration) => duration,
            Hold::UntilBlamed | Hold::WithinPatience => until_restart + REPLAN_TIMEOUT,
            Hold::UntilRecovered => until_restart + self.patience,
        }
    }

    /// Starts a task for each injection, and returns those that took effect. There is at least one.
    async fn inject(
        &self,
        trial: &mut Trial,
        run: u64,
        injections: Vec<PlannedInjection>,
        duration: Duration,
    ) -> Result<Vec<FaultTask>, String> {
        let together = (injections.len() > 1).then(|| SystemTime::now() + START_DELAY);
        let (not_before_ms, duration_ms) = (together.map_or(0, unix_millis), millis(duration));
        let (asked_at, kills_leader) = (trial.injected_at, trial.fault == Fault::KillController);
        let starts = injections.iter().map(async |planned| {
            let injection = Some(planned.injection.clone());
            let request = FaultRequest { run, not_before_ms, duration_ms, injection };
            let mut task = self.injector.start(&planned.node, request);
            match task.next(Duration::ZERO).await {
                Ok(FaultEvent::Injected(it)) => {
                    Ok((task, self.observer.place(it.at_ms, asked_at), it.host))
                }
                // Events pass through the leader. One that stays away must fail the fault, not skip it.
                Err(_) if kills_leader && !self.observer.read(has_working_leader) => {
                    Ok((task, asked_at, String::new()))
                }
                Ok(FaultEvent::Refused(reason)) | Err(reason) => Err(reason),
                Ok(_) => Err("its time was up before it could be injected".into()),
            }
        });
        let mut tasks = Vec::new();
        for (start, planned) in join_all(starts).await.into_iter().zip(injections) {
            match start {
                Err(reason) => trial.inconclusive = Some(reason),
                Ok((task, at, host)) => {
                    trial.expected.extend(planned.expected.map(|mut verdict| {
                        verdict.at = at;
                        verdict.culprits.iter_mut().for_each(|it| it.host.clone_from(&host));
                        verdict
                    }));
                    if tasks.is_empty() {
                        (trial.injected_at, trial.target.host) = (at, host);
                    }
                    tasks.push(task);
                }
            }
        }
        match &mut tasks[..] {
            [] => return Err(trial.inconclusive.take().unwrap_or_default()),
            [only] if trial.fault == Fault::DuringRecovery => {
                self.await_second_kill(trial, only).await
            }
            _ => {}
        }
        Ok(tasks)
    }

    async fn await_second_kill(&self, trial: &mut Trial, task: &mut FaultTask) {
        let event = tokio::select! {
            event = task.next(self.patience) => event.ok(),
            () = self.observer.sleep_until(Duration::MAX) => None,
        };
        match event {
            Some(FaultEvent::Injected(second)) => {
                let mut verdict = trial.expected[0].clone();
                verdict.at = self.observer.place(second.at_ms, trial.injected_at);
                verdict.culprits[0].pid = second.pid;
                trial.expected.push(verdict);
            }
            Some(FaultEvent::Refused(reason)) => trial.inconclusive = Some(reason),
            _ => trial.inconclusive = Some("no replacement was seen to strike".into()),
        }
    }

    /// Waits until a fault that should restart nothing is over, and any verdict on it is due.
    async fn await_harmless_fault(
        &self,
        trial: &mut Trial,
        task: &mut FaultTask,
        duration: Duration,
    ) {
        let term = |view: &JobView| Some(view.status.as_ref()?.0.controller.as_ref()?.term);
        let old_term = self.observer.read(term);
        let has_faltered = |view: &JobView| !has_working_leader(view) || term(view) != old_term;
        if trial.fault == Fault::EtcdDown && !self.observer.until(duration, has_faltered).await {
            trial.inconclusive = Some("the controller never missed etcd".into());
        }
        let (over_at, mut overrun) = match task.next(duration).await {
            Ok(FaultEvent::UndoneAtMs(at)) => (self.observer.place(at, trial.injected_at), None),
            Ok(FaultEvent::Refused(reason)) => (self.observer.now(), Some(reason)),
            _ => (self.observer.now(), None),
        };
        let shortest = self.spec.timeouts.silent.min(self.spec.timeouts.collective);
        if trial.fault == Fault::Pause && over_at - trial.injected_at > shortest * 3 / 4 {
            overrun = Some(TOO_BUSY.into());
        }
        if let Some(reason) = overrun {
            self.excuse_restart(trial, reason);
        }

        let has_healed = |view: &JobView| match trial.fault {
            Fault::KillController | Fault::EtcdDown => {
                has_working_leader(view) && view.status.as_ref().is_some_and(|it| it.1 > over_at)
            }
            Fault::KillGateway => {
                view.job.gateway_pid.is_some_and(|it| Some(it) != trial.target.pid)
            }
            Fault::StoreDown => view.saved_at > Some(over_at),
            _ => true,
        };
        if self.observer.until(self.patience, has_healed).await {
            trial.restored_at = Some(self.observer.change(|view, now| {
                view.progress.first_since = None;
                now
            }));
        }
        // A new controller starts its timers afresh.
        let is_new_start = matches!(trial.fault, Fault::KillController | Fault::EtcdDown);
        let since = trial.restored_at.filter(|_| is_new_start).unwrap_or(trial.injected_at);
        let due = since + self.spec.timeouts.silent + Duration::from_millis(200);
        self.observer.sleep_until(due).await;
    }

    /// Notes that a fault lasted too long to be harmless, so that a restart would be right.
    fn excuse_restart(&self, trial: &mut Trial, reason: String) {
        trial.inconclusive = Some(reason);
        trial.tolerance.restart = true;
        trial.tolerance.suspects =
            self.observer.read(|it| it.job.ranks.iter().map(|it| it.node.clone()).collect());
    }

    async fn await_verdicts(&self, trial: &mut Trial) {
        let due = trial.expected.iter().map(|it| it.at + it.within).max().unwrap_or_default();
        let limit = (due + self.slack + LATE_VERDICT_TIMEOUT).saturating_sub(self.observer.now());
        // Once a wrong verdict has brought the job back, the right one will not come.
        let is_settled = |view: &JobView| {
            let verdicts = view.observed.incidents.iter().filter(|it| it.is_verdict());
            has_all_verdicts(trial, view)
                || verdicts.count() >= trial.expected.len() && has_recovered(view)
        };
        if !self.observer.until(limit, is_settled).await
            && matches!(trial.fault, Fault::LinkCut | Fault::OneWayCut | Fault::WrongInterface)
            && self.observer.read(|view| view.progress.last > Some(due))
        {
            trial.expected.clear();
            trial.inconclusive =
                Some("the job went on through the cut, so it does not talk over TCP".into());
        }
    }

    /// Waits until the job runs and makes progress. The error says what did not come.
    async fn await_recovery(&self, trial: &mut Trial) -> Result<(), String> {
        let expect = async |what: &str, holds: &dyn Fn(&JobView) -> bool| {
            let has_come = self.observer.until(self.patience, holds).await;
            let state =
                self.observer.read(|it| it.job.reason.clone().unwrap_or(it.job.state.clone()));
            let waited = humantime::format_duration(Duration::from_secs(self.patience.as_secs()));
            has_come.then_some(()).ok_or(format!("{what} within {waited} (status: {state})"))
        };
        if trial.expected.is_empty() && trial.restored_at.is_none() && trial.inconclusive.is_none()
        {
            return Err("what was taken away did not come back".into());
        }
        expect("the job did not run again", &has_recovered).await?;
        let (now, answers) = (self.observer.now(), self.observer.read(|view| view.answers));
        let back_at =
            self.observer.read(|view| view.running_since).filter(|it| *it > trial.injected_at);
        trial.restored_at = back_at.or(trial.restored_at).or(Some(now));
        if back_at.is_none() && !trial.expected.is_empty() {
            self.observer.change(|view, _| view.progress.first_since = None);
        }
        if !self.observer.read(|view| sees_progress(self.home, view)) {
            trial.running_at = trial.restored_at;
            // A server runs only once its engine has answered.
            let is_unproven =
                back_at.is_some() && trial.tolerance.restart && self.spec.serve.is_none();
            return if is_unproven { self.await_survival(now).await } else { Ok(()) };
        }
        expect("the job made no progress", &|view| view.progress.last > Some(now)).await?;
        trial.running_at = self.observer.read(|view| view.progress.first_since);
        // Only a whole answer can be compared.
        let are_whole = |view: &JobView| {
            answers.iter().zip(view.answers).all(|(old, new)| *old == 0 || new > *old)
        };
        expect("an open answer did not end", &are_whole).await
    }

    /// Waits until a job that has shown no progress shows some, or has stayed up for a while. It
    /// counts as running long before it has read its checkpoint.
    async fn await_survival(&self, since: Duration) -> Result<(), String> {
        let epoch = self.observer.read(|view| view.job.epoch);
        let has_failed = |view: &JobView| {
            let mut verdicts = view.observed.incidents.iter().filter(|it| it.is_verdict());
            verdicts.any(|it| it.incident.epoch >= epoch)
        };
        let is_settled = |view: &JobView| has_failed(view) || view.progress.last > Some(since);
        self.observer.until(RESTART_PROGRESS_MARGIN, is_settled).await;
        match self.observer.read(has_failed) {
            true => Err("the job failed again before it had made any progress".into()),
            false => Ok(()),
        }
    }
}

/// Whether the drill would see it if the job made progress.
pub(crate) fn sees_progress(home: &Home, view: &JobView) -> bool {
    view.progress.last.is_some()
        && (view.job.url.is_none() || traffic::gateway(home, view).is_some())
}

fn has_all_verdicts(trial: &Trial, view: &JobView) -> bool {
    trial.expected.iter().all(|verdict| find_match(verdict, &view.observed.incidents).is_some())
}

/// Whether the job runs, in an epoch that no verdict has ended.
fn has_recovered(view: &JobView) -> bool {
    let mut verdicts = view.observed.incidents.iter().filter(|it| it.is_verdict());
    view.is_running() && verdicts.all(|it| it.incident.epoch < view.job.epoch)
}

fn has_working_leader(view: &JobView) -> bool {
    let controller = view.status.as_ref().and_then(|it| it.0.controller.as_ref());
    controller.is_some_and(|it| it.store_error.is_none())
}
