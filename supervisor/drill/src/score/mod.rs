//! Judges one trial. It is given the drill's record and nothing else, so it cannot take the
//! supervisor's word for who was hit, or when.

#[cfg(test)]
pub(crate) mod tests;

use std::fmt;
use std::time::Duration;

use ringkeeper_proto::operator::Culprit;
use serde::Serialize;

use crate::record::{Blow, Fate, Observations, Sighting, Target, Trial};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Rules {
    /// How long after its timeout a verdict may come.
    pub slack: Duration,
    pub restart_budget: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Recovered,
    /// Nothing restarted, and nothing should have.
    Undisturbed,
    /// The job may not restart, and stopped.
    EndedCleanly,
    Failed,
    Skipped,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Problem {
    pub kind: Flaw,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Flaw {
    NoVerdict,
    LateVerdict,
    WrongBlame,
    FalseRestart,
    WrongResult,
    BrokenStream,
    Orphan,
    Hang,
    NotRecovered,
}

#[derive(Debug)]
pub(crate) struct Score {
    pub outcome: Outcome,
    pub problems: Vec<Problem>,
    /// When the last verdict that was owed came, and when its culprits were final.
    pub detected_at: Option<Duration>,
    pub blamed_at: Option<Duration>,
    pub blamed_right: bool,
    /// Absent if NCCL's RAS named nobody.
    pub ras_right: Option<bool>,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Flaw {
    pub(crate) fn because(self, detail: impl Into<String>) -> Problem {
        Problem { kind: self, detail: detail.into() }
    }
}

pub(crate) fn score(trial: &Trial, rules: Rules) -> Score {
    let sightings = &trial.observed.sightings;
    let mut problems: Vec<_> =
        trial.blows.iter().filter_map(|blow| check_answer(blow, sightings, rules)).collect();
    problems.extend(sightings.iter().filter_map(|sighting| check_verdict(sighting, trial)));
    let ras_right = is_ras_right(trial);
    if ras_right == Some(false) {
        problems.push(Flaw::WrongBlame.because("RAS named a rank that was not hit"));
    }
    if trial.restarted && !trial.allowance.restart && !sightings.iter().any(Sighting::is_verdict) {
        problems.push(Flaw::FalseRestart.because("the ring was formed again, with no incident"));
    }
    let is_about_blame =
        |it: &Problem| matches!(it.kind, Flaw::NoVerdict | Flaw::WrongBlame | Flaw::FalseRestart);
    let blamed_right = !problems.iter().any(is_about_blame);

    // The answers of a job that stops are cut short, as they should be.
    let ended_cleanly = matches!(trial.fate, Fate::Ended(_))
        && trial.allowance.restart
        && rules.restart_budget == 0;
    problems
        .extend(check_results(&trial.observed, trial.allowance.broken_streams || ended_cleanly));
    problems.extend(check_orphans(&trial.orphans));
    match &trial.fate {
        Fate::Hung(what) => problems.push(Flaw::Hang.because(what)),
        Fate::Ended(why) if !ended_cleanly => {
            problems.push(Flaw::NotRecovered.because(format!("the job ended: {why}")));
        }
        _ => {}
    }

    let outcome = match () {
        () if !problems.is_empty() => Outcome::Failed,
        () if trial.misfire.is_some() => Outcome::Skipped,
        () if ended_cleanly => Outcome::EndedCleanly,
        () if trial.restarted => Outcome::Recovered,
        () => Outcome::Undisturbed,
    };
    let answers = || trial.blows.iter().filter_map(|blow| answer(blow, sightings));
    let first = sightings.first();
    let detected_at = answers().map(|it| it.at).max().or(first.map(|it| it.at));
    let blamed_at = answers().map(|it| it.blamed_at).max();
    Score { outcome, problems, detected_at, blamed_at, blamed_right, ras_right }
}

/// While no fault is injected, any verdict is a false one.
pub(crate) fn score_calm(observed: &Observations) -> Vec<Problem> {
    let verdicts = observed.sightings.iter().filter(|it| it.is_verdict());
    let restarts = verdicts.map(|it| Flaw::FalseRestart.because(describe(it)));
    restarts.chain(check_results(observed, false)).collect()
}

pub(crate) fn check_orphans(pids: &[u32]) -> Option<Problem> {
    let detail = format!("processes outlived their rank: {pids:?}");
    (!pids.is_empty()).then(|| Flaw::Orphan.because(detail))
}

/// The incident that names the blow's kind and all its culprits.
pub(crate) fn answer<'a>(blow: &Blow, sightings: &'a [Sighting]) -> Option<&'a Sighting> {
    sightings.iter().find(|Sighting { incident, .. }| {
        let is_named = |target| incident.culprits.iter().any(|culprit| is_same(culprit, target));
        blow.kinds.contains(&incident.kind.as_str()) && blow.culprits.iter().all(is_named)
    })
}

fn check_answer(blow: &Blow, sightings: &[Sighting], rules: Rules) -> Option<Problem> {
    let Some(answer) = answer(blow, sightings) else {
        let culprits: String = blow.culprits.iter().map(|it| format!(" naming {it}")).collect();
        let flaw = match sightings.iter().any(Sighting::is_verdict) {
            true => Flaw::WrongBlame,
            false => Flaw::NoVerdict,
        };
        return Some(flaw.because(format!("there was no {}{culprits}", blow.kinds[0])));
    };
    let (took, bound) = (answer.at.saturating_sub(blow.at), blow.within + rules.slack);
    let detail =
        format!("the verdict took {} ms, and may take {} ms", took.as_millis(), bound.as_millis());
    (took > bound).then(|| Flaw::LateVerdict.because(detail))
}

fn check_verdict(sighting: &Sighting, trial: &Trial) -> Option<Problem> {
    let (incident, blows) = (&sighting.incident, &trial.blows);
    let is_owed = blows.iter().any(|blow| blow.kinds.contains(&incident.kind.as_str()))
        || blows.is_empty() && sighting.is_verdict();
    let is_guilty = |culprit: &Culprit| {
        trial.allowance.suspects.contains(&culprit.node)
            || blows.iter().flat_map(|blow| &blow.culprits).any(|target| is_same(culprit, target))
    };
    let flaw = if sighting.is_verdict() && !trial.allowance.restart {
        Flaw::FalseRestart
    } else if is_owed && !incident.culprits.iter().all(is_guilty)
        || !is_owed && sighting.is_verdict()
    {
        Flaw::WrongBlame
    } else {
        return None;
    };
    Some(flaw.because(describe(sighting)))
}

fn check_results(observed: &Observations, may_break: bool) -> Vec<Problem> {
    let mut problems: Vec<_> =
        observed.wrong_results.iter().map(|it| Flaw::WrongResult.because(it)).collect();
    if observed.broken_streams > 0 && !may_break {
        let detail = format!("{} answers broke off", observed.broken_streams);
        problems.push(Flaw::BrokenStream.because(detail));
    }
    problems
}

/// RAS numbers ranks within a communicator, so the pid is as good a proof as the number. It says
/// nothing of links, whose far ends it may name.
fn is_ras_right(trial: &Trial) -> Option<bool> {
    trial.target.rank?;
    let verdicts = trial.observed.sightings.iter().filter(|it| it.is_verdict());
    let lines = verdicts.flat_map(|it| &it.incident.evidence);
    let is_right = |named: &str| {
        trial.blows.iter().flat_map(|blow| &blow.culprits).any(|it| {
            it.rank.is_some_and(|rank| named.starts_with(&format!("{rank} ")))
                || it.pid.is_some_and(|pid| named.contains(&format!("pid {pid})")))
        })
    };
    lines.filter_map(|line| line.strip_prefix("RAS names rank ")).map(is_right).min()
}

fn is_same(culprit: &Culprit, target: &Target) -> bool {
    (culprit.rank, &culprit.node, &culprit.host, culprit.pid)
        == (target.rank, &target.node, &target.host, target.pid)
}

fn describe(Sighting { incident, .. }: &Sighting) -> String {
    let story = incident.evidence.first().map_or("", String::as_str);
    format!("incident {}, {}: {story}", incident.id, incident.kind)
}
