//! Carries out one plan, and writes down what follows. It judges nothing.

use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use ringkeeper_client::HasState;
use ringkeeper_core::spec::JobSpec;
use ringkeeper_core::{JobState, NodeState, RESTART_PROGRESS_MARGIN};
use ringkeeper_host::Home;
use ringkeeper_proto::fault::FaultRequest;
use ringkeeper_proto::fault::fault_event::Kind as FaultEvent;
use ringkeeper_proto::millis;

use crate::Fault;
use crate::inject::processes::RunProcesses;
use crate::inject::unix_millis;
use crate::injector::{FaultTask, Injector};
use crate::observe::{JobView, Observer, traffic};
use crate::plan::{Comeback, Hold, Plan, PlannedInjection};
use crate::score::{find_match, is_moot};
use crate::trial_record::{ExpectedVerdict, JobResult, ObservedIncident, Trial};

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

/// An injection that has taken effect.
struct Injected {
    planned: PlannedInjection,
    task: FaultTask,
    at: Duration,
}

impl TrialRunner<'_> {
    /// Injects the fault, and records what follows until the job has recovered. The error says why
    /// the fault could not be injected.
    pub async fn run(&self, fault: Fault, plan: Plan) -> Result<Trial, String> {
        let before = self.observer.read(|view| view.job.clone());
        let Plan { target, injections, tolerance } = plan;
        let injected_at = self.observer.now();
        let restart_patience = Duration::from_millis(before.patience_ms);
        let mut trial =
            Trial { fault, target, injected_at, restart_patience, tolerance, ..Trial::default() };
        let mut injected = self.inject(&mut trial, before.run, injections).await?;
        let holds: Vec<_> = injected.iter().map(|it| it.planned.hold).collect();

        let is_back = self.await_harmless_faults(&mut trial, &mut injected).await;
        if !trial.expected.is_empty() {
            self.await_verdicts(&mut trial).await;
        }
        let has_all_verdicts = self.observer.read(|view| has_all_verdicts(&trial, view));
        if trial.tolerance.restart && has_all_verdicts {
            let limit = restart_patience + self.lateness(&trial);
            let is_waiting = |it: &JobView| it.observed.incidents.iter().any(|it| it.is_awaited());
            self.observer.until(limit, |view| !is_waiting(view)).await;
        }
        if holds.contains(&Hold::UntilRecovered) && has_all_verdicts {
            self.observer.until(self.patience, has_recovered).await;
        } else if trial.tolerance.restart && has_all_verdicts {
            let has_replanned = |it: &JobView| it.job.is(JobState::Waiting) || has_recovered(it);
            self.observer.until(REPLAN_TIMEOUT, has_replanned).await;
        }
        drop(injected);
        self.injector.await_undone().await;
        let lasted = self.observer.now() - trial.injected_at;
        if holds.contains(&Hold::WithinPatience) && lasted + CLEARING_TIME > restart_patience {
            self.excuse_restart(&mut trial, TOO_BUSY.into());
        }

        if !is_back && trial.inconclusive.is_none() {
            trial.result = JobResult::Hung("what was taken away did not come back".into());
        } else if let Err(missing) = self.await_recovery(&mut trial).await {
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
        trial.final_pids = pids;
        Ok(trial)
    }

    /// How long a verdict is waited for once it is due.
    fn lateness(&self, trial: &Trial) -> Duration {
        trial.tolerance.delay + self.slack + LATE_VERDICT_TIMEOUT
    }

    /// How long a node holds its fault unless the drill cancels it sooner.
    fn deadline(&self, planned: &PlannedInjection, trial: &Trial) -> Duration {
        let within = planned.expected.as_ref().map(|verdict| verdict.within).unwrap_or_default();
        let until_restart = within.max(trial.restart_patience) + self.lateness(trial);
        match planned.hold {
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
    ) -> Result<Vec<Injected>, String> {
        let together = (injections.len() > 1).then(|| SystemTime::now() + START_DELAY);
        let asked_at = trial.injected_at;
        let starts = injections.iter().map(async |planned| {
            let request = FaultRequest {
                run,
                not_before_ms: together.map_or(0, |start| unix_millis(start + planned.delay)),
                duration_ms: millis(self.deadline(planned, trial)),
                injection: Some(planned.injection.clone()),
            };
            let mut task = self.injector.start(&planned.node, request);
            let hits_leader = planned.comeback == Some(Comeback::Leader);
            match task.next(trial.tolerance.delay).await {
                Ok(FaultEvent::Injected(it)) => {
                    Ok((task, self.observer.place(it.at_ms, asked_at), it.host))
                }
                // Events pass through the leader. One that stays away must fail the fault, not skip it.
                Err(_) if hits_leader && !self.observer.read(has_working_leader) => {
                    Ok((task, asked_at, String::new()))
                }
                Ok(FaultEvent::Refused(reason)) | Err(reason) => Err(reason),
                Ok(_) => Err("its time was up before it could be injected".into()),
            }
        });
        let mut injected = Vec::new();
        for (start, mut planned) in join_all(starts).await.into_iter().zip(injections) {
            match start {
                Err(reason) => trial.inconclusive = Some(reason),
                Ok((task, at, host)) => {
                    let fill_in = |mut verdict: ExpectedVerdict| {
                        verdict.at = at;
                        verdict.culprits.iter_mut().for_each(|it| it.host.clone_from(&host));
                        verdict
                    };
                    trial.expected.extend(planned.expected.take().map(fill_in));
                    trial.permitted.extend(planned.permitted.take().map(fill_in));
                    trial.hits.extend(planned.label.take().map(|it| (it, planned.node.clone())));
                    if injected.is_empty() {
                        (trial.injected_at, trial.target.host) = (at, host);
                    }
                    injected.push(Injected { planned, task, at });
                }
            }
        }
        match &mut injected[..] {
            [] => return Err(trial.inconclusive.take().unwrap_or_default()),
            [only] if trial.fault == Fault::DuringRecovery => {
                self.await_second_kill(trial, &mut only.task).await
            }
            _ => {}
        }
        Ok(injected)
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

    /// Waits until the faults that should restart nothing are over, and any verdict on them is due.
    /// It returns whether all that they took away has come back.
    async fn await_harmless_faults(&self, trial: &mut Trial, injected: &mut [Injected]) -> bool {
        let mut last_start = None;
        for fault in injected {
            let Some(duration) = fault.planned.hold.duration() else { continue };
            let over_at = self.await_end(trial, fault, duration).await;
            let comeback = fault.planned.comeback.as_ref();
            let is_back =
                |view: &JobView| comeback.is_none_or(|it| has_come_back(it, over_at, view));
            if !self.observer.until(self.patience, is_back).await {
                return false;
            }
            trial.restored_at = Some(self.observer.change(|view, now| {
                view.progress.first_since.take_if(|_| trial.expected.is_empty());
                now
            }));
            // A new daemon starts its timers afresh.
            let is_new_start = matches!(comeback, Some(Comeback::Leader | Comeback::Node { .. }));
            last_start =
                last_start.max(trial.restored_at.filter(|_| is_new_start).or(Some(fault.at)));
        }
        if let Some(start) = last_start {
            let due = start + self.spec.timeouts.silent + Duration::from_millis(200);
            self.observer.sleep_until(due).await;
        }
        true
    }

    /// Waits until a node has undone a fault that it holds for `duration`, and says when it did.
    async fn await_end(
        &self,
        trial: &mut Trial,
        fault: &mut Injected,
        duration: Duration,
    ) -> Duration {
        let term = |view: &JobView| Some(view.status.as_ref()?.0.controller.as_ref()?.term);
        let old_term = self.observer.read(term);
        let has_faltered = |view: &JobView| !has_working_leader(view) || term(view) != old_term;
        if trial.fault == Fault::EtcdDown && !self.observer.until(duration, has_faltered).await {
            trial.inconclusive = Some("the controller never missed etcd".into());
        }
        let (over_at, mut overrun) = match fault.task.next(duration + trial.tolerance.delay).await {
            Ok(FaultEvent::UndoneAtMs(at)) => (self.observer.place(at, fault.at), None),
            Ok(FaultEvent::Refused(reason)) => (self.observer.now(), Some(reason)),
            _ => (self.observer.now(), None),
        };
        if fault.planned.longest_pause.is_some_and(|longest| over_at - fault.at > longest) {
            overrun = Some(TOO_BUSY.into());
            trial.tolerance.broken_streams |=
                matches!(fault.planned.comeback, Some(Comeback::Gateway { .. }));
        }
        if let Some(reason) = overrun {
            self.excuse_restart(trial, reason);
        }
        over_at
    }

    /// Notes that a fault lasted too long to be harmless, so that a restart would be right.
    fn excuse_restart(&self, trial: &mut Trial, reason: String) {
        trial.inconclusive = Some(reason);
        (trial.tolerance.restart, trial.tolerance.any_kind) = (true, true);
        trial.tolerance.suspects =
            self.observer.read(|it| it.job.ranks.iter().map(|it| it.node.clone()).collect());
    }

    async fn await_verdicts(&self, trial: &mut Trial) {
        let due = trial.expected.iter().map(|it| it.at + it.within).max().unwrap_or_default();
        let limit = (due + self.lateness(trial)).saturating_sub(self.observer.now());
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
            if !is_unproven || !self.await_survival(now).await? {
                return Ok(());
            }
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
    /// counts as running long before it has read its checkpoint. Returns whether it has turned out
    /// to have counters, and so can be held to making progress.
    async fn await_survival(&self, since: Duration) -> Result<bool, String> {
        let epoch = self.observer.read(|view| view.job.epoch);
        let has_failed = |view: &JobView| {
            let mut verdicts = view.observed.incidents.iter().filter(|it| it.is_verdict());
            verdicts.any(|it| it.incident.epoch >= epoch)
        };
        let is_settled = |view: &JobView| {
            has_failed(view) || view.progress.last > Some(since) || view.collectives.is_some()
        };
        self.observer.until(RESTART_PROGRESS_MARGIN, is_settled).await;
        match self.observer.read(has_failed) {
            true => Err("the job failed again before it had made any progress".into()),
            false => Ok(self.observer.read(|view| view.collectives.is_some())),
        }
    }
}

/// Whether the drill would see it if the job made progress.
pub(crate) fn sees_progress(home: &Home, view: &JobView) -> bool {
    view.progress.last.is_some()
        && (view.job.url.is_none() || traffic::gateway(home, view).is_some())
}

fn has_all_verdicts(trial: &Trial, view: &JobView) -> bool {
    let (incidents, pids) = (&view.observed.incidents, view.pids());
    let is_settled =
        |it| find_match(it, incidents).is_some() || is_moot(it, trial, incidents, &pids);
    trial.expected.iter().all(is_settled)
}

/// Whether the job runs, in an epoch that no verdict has ended.
fn has_recovered(view: &JobView) -> bool {
    let mut verdicts = view.observed.incidents.iter().filter(|it| it.is_verdict());
    view.is_running() && verdicts.all(|it| it.incident.epoch < view.job.epoch)
}

/// Whether what a fault took away until `over_at` is back.
fn has_come_back(comeback: &Comeback, over_at: Duration, view: &JobView) -> bool {
    let status = view.status.as_ref().filter(|it| it.1 > over_at).map(|it| &it.0);
    match comeback {
        Comeback::Leader => status.is_some() && has_working_leader(view),
        Comeback::Node { name, killed } => {
            let node = status.and_then(|it| it.nodes.iter().find(|node| node.name == *name));
            node.is_some_and(|it| {
                Some(it.pid) != *killed && !it.is(NodeState::Lost) && !it.is(NodeState::Unreachable)
            })
        }
        Comeback::Gateway { killed } => view.job.gateway_pid.is_some_and(|it| Some(it) != *killed),
        Comeback::Saves => view.saved_at > Some(over_at),
    }
}

fn has_working_leader(view: &JobView) -> bool {
    let controller = view.status.as_ref().and_then(|it| it.0.controller.as_ref());
    controller.is_some_and(|it| it.store_error.is_none())
}
