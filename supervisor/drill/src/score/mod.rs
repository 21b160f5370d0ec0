//! Judges one trial. It is given the drill's record and nothing else, so it cannot take the
//! supervisor's word for who was hit, or when.

#[cfg(test)]
pub(crate) mod tests;

use std::time::Duration;

use ringkeeper_client::HasState;
use ringkeeper_core::Kind;
use ringkeeper_proto::operator::{Culprit, RasSuspect};
use serde::Serialize;

use self::ProblemKind::*;
use crate::trial_record::{
    ExpectedVerdict, JobResult, Observations, ObservedIncident, Target, Trial,
};

/// What a trial is held to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rules {
    /// How long after its timeout a verdict may come.
    pub slack: Duration,
    pub restart_budget: u32,
}

/// How one fault came out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Outcome {
    /// The job restarted as it should, and went on.
    Recovered,
    /// Nothing restarted, and nothing should have.
    Undisturbed,
    /// The job may not restart, and stopped.
    EndedCleanly,
    /// The fault has at least one [`Problem`].
    Failed,
    /// The fault does not apply, or did not go as planned, and so proves nothing.
    #[default]
    Skipped,
}

/// One way in which the supervisor or the job fell short.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Problem {
    /// The kind of problem.
    pub kind: ProblemKind,
    /// What was seen, in words for a person.
    pub detail: String,
}

/// The kinds of [`Problem`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum ProblemKind {
    /// No incident reported the fault.
    NoVerdict,
    /// The verdict came after the job's timeout and the drill's slack, or the restart after its
    /// patience and that slack.
    LateVerdict,
    /// The verdict has the wrong kind, misses a culprit or names a bystander.
    WrongBlame,
    /// The job restarted when nothing called for that.
    FalseRestart,
    /// A rank reported a wrong result, or an answer's text changed.
    WrongResult,
    /// An answer broke off, though the fault spared the gateway.
    BrokenStream,
    /// A process outlived its rank.
    Orphan,
    /// The job did not run again, made no progress, or did not stop.
    Hang,
    /// The job ended, though it was allowed to restart.
    NotRecovered,
}

/// The judgement of one trial.
#[derive(Debug)]
pub(crate) struct Score {
    pub outcome: Outcome,
    pub problems: Vec<Problem>,
    /// When the last expected verdict came.
    pub detected_at: Option<Duration>,
    /// When the culprits of the last expected verdict were final.
    pub blamed_at: Option<Duration>,
    pub blamed_right: bool,
    /// Whether NCCL's RAS named only ranks that were hit. It is absent if RAS named nobody.
    pub ras_right: Option<bool>,
}

impl ProblemKind {
    pub(crate) fn because(self, detail: impl Into<String>) -> Problem {
        Problem { kind: self, detail: detail.into() }
    }
}

pub(crate) fn score(trial: &Trial, rules: Rules) -> Score {
    let incidents = &trial.observed.incidents;
    let rules = Rules { slack: rules.slack + trial.tolerance.delay, ..rules };
    let owed = trial.expected.iter().filter(|it| !is_moot(it, trial, incidents, &trial.final_pids));
    let mut problems: Vec<_> = owed.filter_map(|it| check_expected(it, incidents, rules)).collect();
    problems.extend(incidents.iter().filter_map(|seen| check_verdict(seen, trial)));
    problems.extend(trial.expected.iter().filter_map(|it| check_wait(it, trial, rules)));
    let ras_right = is_ras_right(trial);
    if ras_right == Some(false) {
        problems.push(WrongBlame.because("RAS named a rank that was not hit"));
    }
    let has_verdict = incidents.iter().any(ObservedIncident::is_verdict);
    if trial.restarted && !trial.tolerance.restart && !has_verdict {
        problems.push(FalseRestart.because("the ring was formed again, with no incident"));
    }
    let is_about_blame = |it: &Problem| matches!(it.kind, NoVerdict | WrongBlame | FalseRestart);
    let blamed_right = !problems.iter().any(is_about_blame);

    // The answers of a job that stops are cut short, as they should be.
    let ended_cleanly = matches!(trial.result, JobResult::Ended(_))
        && (trial.tolerance.restart || incidents.iter().any(|it| is_permitted(it, trial)))
        && rules.restart_budget == 0;
    problems
        .extend(check_results(&trial.observed, trial.tolerance.broken_streams || ended_cleanly));
    problems.extend(check_orphans(&trial.orphans));
    match &trial.result {
        JobResult::Hung(what) => problems.push(Hang.because(what)),
        JobResult::Ended(why) if !ended_cleanly => {
            problems.push(NotRecovered.because(format!("the job ended: {why}")));
        }
        _ => {}
    }

    let outcome = match () {
        () if !problems.is_empty() => Outcome::Failed,
        () if trial.inconclusive.is_some() => Outcome::Skipped,
        () if ended_cleanly => Outcome::EndedCleanly,
        () if trial.restarted => Outcome::Recovered,
        () => Outcome::Undisturbed,
    };
    let matches = || trial.expected.iter().filter_map(|verdict| find_match(verdict, incidents));
    let first = incidents.first();
    let detected_at = matches().map(|it| it.at).max().or(first.map(|it| it.at));
    let blamed_at = matches().map(|it| it.blamed_at).max();
    Score { outcome, problems, detected_at, blamed_at, blamed_right, ras_right }
}

/// Scores a time in which no fault was injected, so that any verdict is a false one.
pub(crate) fn score_undisturbed(observed: &Observations) -> Vec<Problem> {
    let verdicts = observed.incidents.iter().filter(|it| it.is_verdict());
    let restarts = verdicts.map(|it| FalseRestart.because(describe(it)));
    restarts.chain(check_results(observed, false)).collect()
}

pub(crate) fn check_orphans(pids: &[u32]) -> Option<Problem> {
    let detail = format!("processes outlived their rank: {pids:?}");
    (!pids.is_empty()).then(|| Orphan.because(detail))
}

/// The incident that has the expected verdict's kind and names all its culprits.
pub(crate) fn find_match<'a>(
    verdict: &ExpectedVerdict,
    incidents: &'a [ObservedIncident],
) -> Option<&'a ObservedIncident> {
    incidents.iter().find(|ObservedIncident { incident, .. }| {
        let is_named = |target| incident.culprits.iter().any(|culprit| is_same(culprit, target));
        verdict.allows_kind_of(incident) && verdict.culprits.iter().all(is_named)
    })
}

/// Whether a verdict can no longer come, because the right verdict on the other fault of a pair has
/// ended its culprits. `pids` are the job's present processes.
pub(crate) fn is_moot(
    verdict: &ExpectedVerdict,
    trial: &Trial,
    incidents: &[ObservedIncident],
    pids: &[u32],
) -> bool {
    let has_come = |it| find_match(it, incidents).is_some_and(ObservedIncident::is_verdict);
    trial.tolerance.one_verdict
        && !has_come(verdict)
        && trial.expected.iter().chain(&trial.permitted).any(has_come)
        && verdict.culprits.iter().all(|it| it.pid.is_none_or(|pid| !pids.contains(&pid)))
}

/// Whether an incident is of a kind that the trial permits, and names only that kind's culprits.
/// Their pids are not compared, since the other fault of a pair may have had them replaced.
fn is_permitted(ObservedIncident { incident, .. }: &ObservedIncident, trial: &Trial) -> bool {
    let verdicts = trial.permitted.iter().filter(|it| it.allows_kind_of(incident));
    let targets: Vec<_> = verdicts.flat_map(|it| &it.culprits).collect();
    let is_guilty = |culprit: &Culprit| {
        targets.iter().any(|it| is_same(&Culprit { pid: it.pid, ..culprit.clone() }, it))
    };
    !incident.culprits.is_empty() && incident.culprits.iter().all(is_guilty)
}

/// Checks that an expected verdict came, and in time.
fn check_expected(
    verdict: &ExpectedVerdict,
    incidents: &[ObservedIncident],
    rules: Rules,
) -> Option<Problem> {
    let Some(found) = find_match(verdict, incidents) else {
        let culprits: String = verdict.culprits.iter().map(|it| format!(" naming {it}")).collect();
        let kind = match incidents.iter().any(ObservedIncident::is_verdict) {
            true => WrongBlame,
            false => NoVerdict,
        };
        return Some(kind.because(format!("there was no {}{culprits}", verdict.kinds[0])));
    };
    let (took, bound) = (found.at.saturating_sub(verdict.at), verdict.within + rules.slack);
    let detail =
        format!("the verdict took {} ms, and may take {} ms", took.as_millis(), bound.as_millis());
    (took > bound).then(|| LateVerdict.because(detail))
}

/// Checks that the supervisor waited for a fault no longer than the job's `restart.patience`.
fn check_wait(verdict: &ExpectedVerdict, trial: &Trial, rules: Rules) -> Option<Problem> {
    let until = find_match(verdict, &trial.observed.incidents)?.waited_until?;
    let (took, bound) = (until.saturating_sub(verdict.at), trial.restart_patience + rules.slack);
    let detail =
        format!("the wait took {} ms, and may take {} ms", took.as_millis(), bound.as_millis());
    (took > bound).then(|| LateVerdict.because(detail))
}

/// Checks that an incident was called for, and blames no bystander.
fn check_verdict(seen: &ObservedIncident, trial: &Trial) -> Option<Problem> {
    let (incident, expected) = (&seen.incident, &trial.expected);
    if is_permitted(seen, trial) {
        return None;
    }
    let of_its_kind = || expected.iter().filter(|verdict| verdict.allows_kind_of(incident));
    let is_expected = of_its_kind().next().is_some()
        || (expected.is_empty() || trial.tolerance.any_kind) && seen.is_verdict();
    let is_guilty = |culprit: &Culprit| {
        let mut targets = of_its_kind().flat_map(|verdict| &verdict.culprits);
        trial.tolerance.suspects.contains(&culprit.node) || targets.any(|it| is_same(culprit, it))
    };
    let kind = if seen.is_verdict() && !trial.tolerance.restart {
        FalseRestart
    } else if is_expected && !incident.culprits.iter().all(is_guilty)
        || !is_expected && seen.is_verdict()
        || incident.is(Kind::GatewayFailed) && !trial.tolerance.broken_streams
    {
        WrongBlame
    } else {
        return None;
    };
    Some(kind.because(describe(seen)))
}

fn check_results(observed: &Observations, may_break: bool) -> Vec<Problem> {
    let mut problems: Vec<_> =
        observed.wrong_results.iter().map(|it| WrongResult.because(it)).collect();
    if observed.broken_streams > 0 && !may_break {
        let detail = format!("{} answers broke off", observed.broken_streams);
        problems.push(BrokenStream.because(detail));
    }
    problems
}

/// Whether RAS named only ranks that were hit. RAS numbers ranks within a communicator, so the pid
/// is as good a proof as the number. Faults on links are not judged, since RAS may name their far
/// ends.
fn is_ras_right(trial: &Trial) -> Option<bool> {
    trial.target.rank?;
    let verdicts = trial.observed.incidents.iter().filter(|it| it.is_verdict());
    let is_right = |named: &RasSuspect| {
        let mut culprits = trial.expected.iter().flat_map(|verdict| &verdict.culprits);
        culprits.any(|it| it.rank == Some(named.rank) || it.pid == Some(named.pid))
    };
    verdicts.flat_map(|it| &it.incident.ras_suspects).map(is_right).min()
}

fn is_same(culprit: &Culprit, target: &Target) -> bool {
    (culprit.rank, &culprit.node, &culprit.host, culprit.pid)
        == (target.rank, &target.node, &target.host, target.pid)
}

fn describe(ObservedIncident { incident, .. }: &ObservedIncident) -> String {
    let story = incident.evidence.first().map_or("", String::as_str);
    format!("incident {}, {}: {story}", incident.id, incident.kind)
}
