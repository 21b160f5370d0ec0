//! Carries out one plan, and writes down what follows. It judges nothing.

use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use ringkeeper_core::spec::JobSpec;

use crate::Fault;
use crate::dispatch::{Dispatcher, Saboteur, is_here};
use crate::plan::{Hold, Plan, Strike};
use crate::record::{Fate, Observations, Sighting, Trial};
use crate::sabotage::processes::Run;
use crate::sabotage::{Order, Word};
use crate::score::answer;
use crate::watch::{Lookout, View, traffic};

/// A verdict that is late is still waited for this long, to tell it from none.
const OVERTIME: Duration = Duration::from_secs(10);
/// For the supervisor to find that it can only wait, or to start elsewhere.
const REPLAN_WITHIN: Duration = Duration::from_secs(2);
/// For saboteurs that are to strike together to get ready: here, and on other machines.
const FUSES: [Duration; 2] = [Duration::from_millis(300), Duration::from_millis(1500)];

pub(crate) struct Umpire<'a> {
    pub spec: &'a JobSpec,
    pub lookout: &'a Lookout,
    pub dispatcher: Dispatcher<'a>,
    pub slack: Duration,
    /// How long a recovery may take before it is a hang.
    pub patience: Duration,
}

impl Umpire<'_> {
    /// The error says why the fault could not be injected.
    pub async fn conduct(&self, fault: Fault, plan: Plan) -> Result<Trial, String> {
        let before = self.lookout.read(|view| view.job.clone());
        let Plan { target, strikes, hold, allowance } = plan;
        let mut trial = Trial {
            fault,
            target,
            injected_at: self.lookout.now(),
            blows: Vec::new(),
            allowance,
            observed: Observations::default(),
            seen_at: None,
            restored_at: None,
            running_at: None,
            closed_at: Duration::ZERO,
            restarted: false,
            fate: Fate::WentOn,
            orphans: Vec::new(),
            misfire: None,
        };
        let lasts = self.deadline(fault, hold, &strikes);
        let mut saboteurs = self.strike(&mut trial, before.run, strikes, lasts).await?;

        if let Hold::For(_) = hold {
            self.sit_out(&mut trial, std::mem::take(&mut saboteurs), lasts).await;
        } else {
            self.await_verdicts(&mut trial).await;
        }
        let is_answered = self.lookout.read(|view| is_answered(&trial, view));
        if hold == Hold::UntilRecovered && is_answered {
            self.lookout.until(self.patience, is_back).await;
        } else if trial.allowance.restart && is_answered {
            self.lookout.until(REPLAN_WITHIN, |it| it.job.state == "waiting" || is_back(it)).await;
        }
        join_all(saboteurs.into_iter().map(|saboteur| saboteur.recall(lasts))).await;

        trial.fate = self.await_recovery(&mut trial).await.err().map_or(Fate::WentOn, Fate::Hung);
        let (after, pids) = self.lookout.change(|view, now| {
            (trial.seen_at, trial.closed_at) = (view.first_trouble, now);
            trial.observed = view.take_observations();
            (view.job.clone(), view.pids())
        });
        trial.restarted = after.epoch != before.epoch;
        if after.state == "succeeded" {
            trial.fate = Fate::WentOn;
            if !trial.observed.sightings.iter().any(Sighting::is_verdict) {
                trial.blows.clear();
                trial.misfire = Some("the job finished before the fault could tell".into());
            }
        } else if after.has_ended() {
            trial.fate = Fate::Ended(after.reason.unwrap_or(after.state));
        }
        // Of a job that hangs, it is not known which processes should be there.
        if !matches!(trial.fate, Fate::Hung(_)) {
            trial.orphans =
                Run { home: self.dispatcher.home, number: before.run }.lasting_orphans(&pids).await;
        }
        Ok(trial)
    }

    /// After how long the saboteurs let go by themselves.
    fn deadline(&self, fault: Fault, hold: Hold, strikes: &[Strike]) -> Duration {
        let owed = strikes.iter().filter_map(|it| it.owed.as_ref());
        let within = owed.map(|blow| blow.within).max().unwrap_or_default();
        match hold {
            Hold::For(lasts) => lasts,
            // No recall reaches a saboteur through a node that it has stopped.
            _ if fault == Fault::LostNode => 2 * within + REPLAN_WITHIN,
            Hold::UntilBlamed => within + self.slack + OVERTIME + REPLAN_WITHIN,
            Hold::UntilRecovered => within + self.slack + OVERTIME + self.patience,
        }
    }

    /// Returns the saboteurs whose deeds have landed, of which there is at least one.
    async fn strike(
        &self,
        trial: &mut Trial,
        run: u64,
        strikes: Vec<Strike>,
        lasts: Duration,
    ) -> Result<Vec<Saboteur>, String> {
        let is_afar = strikes.iter().any(|it| !is_here(self.dispatcher.home, &it.node));
        let not_before =
            (strikes.len() > 1).then(|| SystemTime::now() + FUSES[usize::from(is_afar)]);
        let asked_at = trial.injected_at;
        let landings = strikes.iter().enumerate().map(async |(number, strike)| {
            let order =
                Order { run, deed: strike.deed.clone(), not_before, lasts, is_tethered: true };
            let mut saboteur = self.dispatcher.send(&strike.node, number, order).await?;
            match saboteur.word(Duration::ZERO).await {
                Some(Word::Struck { at, host, .. }) => {
                    Ok((saboteur, self.lookout.place(at, asked_at), host))
                }
                Some(Word::Refused(reason)) => Err(reason),
                Some(_) => Err("the saboteur's time was up before it could strike".into()),
                None => {
                    saboteur.recall(Duration::ZERO).await;
                    Err(format!("the saboteur on {} did not answer", strike.node))
                }
            }
        });
        let mut saboteurs = Vec::new();
        for (landing, strike) in join_all(landings).await.into_iter().zip(strikes) {
            match landing {
                Err(reason) => trial.misfire = Some(reason),
                Ok((saboteur, at, host)) => {
                    trial.blows.extend(strike.owed.map(|mut blow| {
                        blow.at = at;
                        blow.culprits.iter_mut().for_each(|it| it.host.clone_from(&host));
                        blow
                    }));
                    if saboteurs.is_empty() {
                        (trial.injected_at, trial.target.host) = (at, host);
                    }
                    saboteurs.push(saboteur);
                }
            }
        }
        match &mut saboteurs[..] {
            [] => return Err(trial.misfire.take().unwrap_or_default()),
            [only] if trial.fault == Fault::DuringRecovery => {
                self.await_second_blow(trial, only).await
            }
            _ => {}
        }
        Ok(saboteurs)
    }

    async fn await_second_blow(&self, trial: &mut Trial, saboteur: &mut Saboteur) {
        let word = tokio::select! {
            word = saboteur.word(self.patience) => word,
            _ = self.lookout.until(Duration::MAX, |_| false) => None,
        };
        match word {
            Some(Word::Struck { at, pid, .. }) => {
                let mut blow = trial.blows[0].clone();
                (blow.at, blow.culprits[0].pid) = (self.lookout.place(at, trial.injected_at), pid);
                trial.blows.push(blow);
            }
            Some(Word::Refused(reason)) => trial.misfire = Some(reason),
            _ => trial.misfire = Some("no replacement was seen to strike".into()),
        }
    }

    /// Waits until a fault that should restart nothing is over, and any verdict on it is due.
    async fn sit_out(&self, trial: &mut Trial, mut saboteurs: Vec<Saboteur>, lasts: Duration) {
        let term = |view: &View| Some(view.status.as_ref()?.0.controller.as_ref()?.term);
        let old_term = self.lookout.read(term);
        if trial.fault == Fault::EtcdDown
            && !self
                .lookout
                .until(lasts, |view| !is_in_charge(view) || term(view) != old_term)
                .await
        {
            trial.misfire = Some("the controller never missed etcd".into());
        }
        let (over_at, mut overrun) = match saboteurs[0].word(lasts).await {
            Some(Word::Undone { at }) => (self.lookout.place(at, trial.injected_at), None),
            Some(Word::Refused(reason)) => (self.lookout.now(), Some(reason)),
            _ => (self.lookout.now(), None),
        };
        let shortest = self.spec.timeouts.silent.min(self.spec.timeouts.collective);
        if trial.fault == Fault::Pause && over_at - trial.injected_at > shortest * 3 / 4 {
            overrun = Some("this machine is too busy to keep a pause short".into());
        }
        if overrun.is_some() {
            // A verdict on that would be no false one.
            trial.misfire = overrun;
            trial.allowance.restart = true;
            trial.allowance.suspects =
                self.lookout.read(|it| it.job.ranks.iter().map(|it| it.node.clone()).collect());
        }

        let has_healed = |view: &View| match trial.fault {
            Fault::KillController | Fault::EtcdDown => {
                is_in_charge(view) && view.status.as_ref().is_some_and(|it| it.1 > over_at)
            }
            Fault::KillGateway => {
                view.job.gateway_pid.is_some_and(|it| Some(it) != trial.target.pid)
            }
            Fault::StoreDown => view.saved_at > Some(over_at),
            _ => true,
        };
        if self.lookout.until(self.patience, has_healed).await {
            trial.restored_at = Some(self.lookout.change(|view, now| {
                view.pulse.first_since = None;
                now
            }));
        }
        // A new controller starts its timers afresh.
        let is_new_start = matches!(trial.fault, Fault::KillController | Fault::EtcdDown);
        let since = trial.restored_at.filter(|_| is_new_start).unwrap_or(trial.injected_at);
        let due = since + self.spec.timeouts.silent + Duration::from_millis(200);
        self.lookout.until(due.saturating_sub(self.lookout.now()), |_| false).await;
    }

    async fn await_verdicts(&self, trial: &mut Trial) {
        let due = trial.blows.iter().map(|blow| blow.at + blow.within).max().unwrap_or_default();
        let limit = (due + self.slack + OVERTIME).saturating_sub(self.lookout.now());
        // Once a wrong verdict has brought the job back, the right one will not come.
        let is_settled = |view: &View| {
            let verdicts = view.observed.sightings.iter().filter(|it| it.is_verdict());
            is_answered(trial, view) || verdicts.count() >= trial.blows.len() && is_back(view)
        };
        if !self.lookout.until(limit, is_settled).await
            && matches!(trial.fault, Fault::LinkCut | Fault::OneWayCut | Fault::WrongInterface)
            && self.lookout.read(|view| view.pulse.last > Some(due))
        {
            trial.blows.clear();
            trial.misfire =
                Some("the job went on through the cut, so it does not talk over TCP".into());
        }
    }

    /// The error says what did not come.
    async fn await_recovery(&self, trial: &mut Trial) -> Result<(), String> {
        let expect = async |what: &str, holds: &dyn Fn(&View) -> bool| {
            let has_come = self.lookout.until(self.patience, holds).await;
            let state =
                self.lookout.read(|it| it.job.reason.clone().unwrap_or(it.job.state.clone()));
            let waited = humantime::format_duration(Duration::from_secs(self.patience.as_secs()));
            has_come.then_some(()).ok_or(format!("{what} within {waited} (status: {state})"))
        };
        if trial.blows.is_empty() && trial.restored_at.is_none() && trial.misfire.is_none() {
            return Err("what was taken away did not come back".into());
        }
        expect("the job did not run again", &is_back).await?;
        let (now, answers) = (self.lookout.now(), self.lookout.read(|view| view.answers));
        let back_at =
            self.lookout.read(|view| view.running_since).filter(|it| *it > trial.injected_at);
        trial.restored_at = back_at.or(trial.restored_at).or(Some(now));
        if back_at.is_none() && !trial.blows.is_empty() {
            self.lookout.change(|view, _| view.pulse.first_since = None);
        }
        if !self.lookout.read(|view| sees_progress(self.dispatcher, view)) {
            trial.running_at = trial.restored_at;
            return Ok(());
        }
        expect("the job made no progress", &|view| view.pulse.last > Some(now)).await?;
        trial.running_at = self.lookout.read(|view| view.pulse.first_since);
        // Only a whole answer can be compared.
        let are_whole = |view: &View| {
            answers.iter().zip(view.answers).all(|(old, new)| *old == 0 || new > *old)
        };
        expect("an open answer did not end", &are_whole).await
    }
}

/// Whether a job that moves would be seen to.
pub(crate) fn sees_progress(dispatcher: Dispatcher, view: &View) -> bool {
    view.pulse.last.is_some()
        && (view.job.url.is_none() || traffic::gateway(dispatcher.home, view).is_some())
}

fn is_answered(trial: &Trial, view: &View) -> bool {
    trial.blows.iter().all(|blow| answer(blow, &view.observed.sightings).is_some())
}

/// It runs, in a ring that no verdict has ended.
fn is_back(view: &View) -> bool {
    let mut verdicts = view.observed.sightings.iter().filter(|it| it.is_verdict());
    view.is_running() && verdicts.all(|it| it.incident.epoch < view.job.epoch)
}

fn is_in_charge(view: &View) -> bool {
    let controller = view.status.as_ref().and_then(|it| it.0.controller.as_ref());
    controller.is_some_and(|it| it.store_error.is_none())
}
