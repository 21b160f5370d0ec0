//! Each test spoils one thing in the record of a faultless recovery.

use ringkeeper_core::Kind;
use ringkeeper_proto::operator::Incident;

use super::*;
use crate::Fault;
use crate::trial_record::Tolerance;

pub(crate) const RULES: Rules = Rules { slack: ms(500), restart_budget: 5 };

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Rank 1 is frozen after 1 s, and blamed 3.1 s later.
pub(crate) fn freeze() -> Trial {
    let (node, host) = ("n1".to_owned(), "spark-2".to_owned());
    let target = Target { rank: Some(1), node: node.clone(), host: host.clone(), pid: Some(977) };
    let incident = Incident {
        kind: "rank-frozen".into(),
        culprits: vec![Culprit { rank: Some(1), node, host, pid: Some(977) }],
        ..Incident::default()
    };
    let (kinds, culprits) = (vec![Kind::RankFrozen], vec![target.clone()]);
    Trial {
        fault: Fault::Freeze,
        target,
        injected_at: ms(1000),
        expected: vec![ExpectedVerdict { at: ms(1000), within: ms(3000), kinds, culprits }],
        restart_patience: Duration::ZERO,
        tolerance: Tolerance { restart: true, ..Tolerance::default() },
        observed: Observations {
            incidents: vec![ObservedIncident {
                at: ms(4100),
                blamed_at: ms(4100),
                waited_until: None,
                incident,
            }],
            ..Observations::default()
        },
        seen_at: Some(ms(4100)),
        restored_at: Some(ms(4400)),
        running_at: Some(ms(4500)),
        closed_at: ms(4600),
        restarted: true,
        result: JobResult::Continued,
        ..Trial::default()
    }
}

fn pause() -> Trial {
    let mut trial =
        Trial { fault: Fault::Pause, expected: Vec::new(), restarted: false, ..freeze() };
    trial.tolerance.restart = false;
    incident(&mut trial).kind = "jitter".into();
    trial
}

pub(crate) fn incident(trial: &mut Trial) -> &mut Incident {
    &mut trial.observed.incidents[0].incident
}

#[track_caller]
fn assert_fails(mut trial: Trial, kind: ProblemKind, spoil: impl FnOnce(&mut Trial)) {
    assert_eq!(score(&trial, RULES).problems, []);
    spoil(&mut trial);
    let score = score(&trial, RULES);
    assert_eq!(score.outcome, Outcome::Failed);
    assert!(score.problems.iter().all(|it| it.kind == kind), "{score:?}");
}

#[test]
fn the_right_verdict_in_time_passes_and_so_does_jitter() {
    assert_eq!(score(&freeze(), RULES).outcome, Outcome::Recovered);
    assert_eq!(score(&pause(), RULES).outcome, Outcome::Undisturbed);
}

#[test]
fn a_restart_may_wait_for_the_patience_and_no_longer() {
    let mut trial = Trial { restart_patience: ms(10_000), ..freeze() };
    trial.observed.incidents[0].waited_until = Some(ms(11_400));
    assert_fails(trial, LateVerdict, |it| it.observed.incidents[0].waited_until = Some(ms(11_600)));
}

#[test]
fn a_pause_within_the_patience_must_be_named_and_restart_nothing() {
    let mut trial = Trial { fault: Fault::Pause, restarted: false, ..freeze() };
    trial.tolerance.restart = false;
    incident(&mut trial).outcome = "cleared".into();
    assert_eq!(score(&trial, RULES).outcome, Outcome::Undisturbed);
    assert_fails(trial.clone(), NoVerdict, |it| it.observed.incidents.clear());
    assert_fails(trial, FalseRestart, |it| incident(it).outcome = "restarted".into());
}

#[test]
fn a_wrong_rank_host_pid_or_kind_fails() {
    let fails = |spoil: fn(&mut Incident)| {
        assert_fails(freeze(), ProblemKind::WrongBlame, |trial| spoil(incident(trial)));
    };
    fails(|it| it.culprits[0].rank = Some(2));
    fails(|it| it.culprits[0].host = "spark-3".into());
    fails(|it| it.culprits[0].pid = Some(978));
    fails(|it| it.kind = "rank-exited".into());
    fails(|it| it.culprits.clear());
    fails(|it| it.culprits.push(Culprit { rank: Some(0), ..Culprit::default() }));
}

#[test]
fn ras_is_held_to_the_same_record() {
    let mut trial = freeze();
    assert_eq!(score(&trial, RULES).ras_right, None);
    incident(&mut trial).ras_suspects =
        vec![RasSuspect { rank: 1, host: "spark-2".into(), pid: 977 }];
    assert_eq!(score(&trial, RULES).ras_right, Some(true));
    assert_fails(trial, ProblemKind::WrongBlame, |trial| {
        incident(trial).ras_suspects.push(RasSuspect {
            rank: 12,
            host: "spark-3".into(),
            pid: 9770,
        });
    });
}

#[test]
fn a_late_verdict_fails_whatever_the_incident_claims() {
    assert_fails(freeze(), ProblemKind::LateVerdict, |trial| {
        trial.observed.incidents[0].at = ms(4501);
        incident(trial).detected_after_ms = 3000;
    });
    assert_fails(freeze(), ProblemKind::NoVerdict, |trial| trial.observed.incidents.clear());
}

#[test]
fn a_false_restart_fails_with_an_incident_or_without() {
    assert_fails(pause(), ProblemKind::FalseRestart, |it| incident(it).kind = "rank-frozen".into());
    assert_fails(pause(), ProblemKind::FalseRestart, |trial| trial.restarted = true);
    assert_eq!(score_undisturbed(&freeze().observed)[0].kind, ProblemKind::FalseRestart);
    assert_eq!(score_undisturbed(&pause().observed), []);
}

#[test]
fn a_lost_token_a_broken_stream_and_an_orphan_fail() {
    let lost = crate::observe::traffic::compare(" 4, 5, 6,", " 4, 6,");
    assert_fails(freeze(), ProblemKind::WrongResult, |trial| {
        trial.observed.wrong_results.extend(lost)
    });
    assert_fails(freeze(), ProblemKind::BrokenStream, |trial| trial.observed.broken_streams = 1);
    assert_fails(freeze(), ProblemKind::Orphan, |trial| trial.orphans.push(978));
}

#[test]
fn a_hang_fails() {
    assert_fails(freeze(), ProblemKind::Hang, |trial| {
        trial.result = JobResult::Hung("no step came".into())
    });
}

#[test]
fn only_a_job_that_may_not_restart_may_end() {
    let no_budget = Rules { restart_budget: 0, ..RULES };
    let end = |trial| Trial { result: JobResult::Ended("no budget".into()), ..trial };
    assert_eq!(score(&end(freeze()), no_budget).outcome, Outcome::EndedCleanly);
    assert_eq!(score(&end(pause()), no_budget).outcome, Outcome::Failed);
    assert_fails(freeze(), ProblemKind::NotRecovered, |trial| *trial = end(freeze()));
}

#[test]
fn an_inconclusive_trial_passes_nothing_and_excuses_nothing() {
    let mut trial = Trial { inconclusive: Some("it came too late".into()), ..freeze() };
    assert_eq!(score(&trial, RULES).outcome, Outcome::Skipped);
    trial.orphans.push(978);
    assert_eq!(score(&trial, RULES).outcome, Outcome::Failed);
}

/// As [`freeze`], while the daemon of rank 2's node is frozen too.
fn pair() -> Trial {
    let mut trial = freeze();
    let culprits = vec![Target { rank: Some(2), node: "n2".into(), ..Target::default() }];
    let kinds = vec![Kind::NodeLost];
    trial.permitted.push(ExpectedVerdict { kinds, culprits, ..trial.expected[0].clone() });
    (trial.tolerance.one_verdict, trial.tolerance.delay) = (true, ms(2000));
    trial
}

fn lose_node(trial: &mut Trial) {
    let culprits = vec![Culprit { rank: Some(2), node: "n2".into(), ..Culprit::default() }];
    *incident(trial) = Incident { kind: "node-lost".into(), culprits, ..Incident::default() };
}

#[test]
fn a_frozen_daemon_excuses_the_loss_of_its_own_node_and_no_other_restart() {
    let mut trial = Trial { expected: Vec::new(), ..pair() };
    trial.tolerance.restart = false;
    lose_node(&mut trial);
    incident(&mut trial).culprits[0].pid = Some(978);
    assert_fails(trial.clone(), FalseRestart, |it| incident(it).culprits[0].rank = Some(0));
    assert_fails(trial.clone(), FalseRestart, |it| incident(it).culprits[0].node = "n0".into());
    assert_fails(trial.clone(), FalseRestart, |it| incident(it).kind = "link-down".into());
    assert_fails(trial, FalseRestart, |it| it.observed.incidents.clear());
}

#[test]
fn one_verdict_on_a_pair_is_enough_only_if_it_is_right_and_ends_the_other_culprit() {
    let mut trial = pair();
    lose_node(&mut trial);
    assert_fails(trial.clone(), WrongBlame, |it| it.final_pids.push(977));
    assert_fails(trial.clone(), WrongBlame, |it| incident(it).kind = "rank-frozen".into());
    assert_fails(trial.clone(), WrongBlame, |it| incident(it).culprits.push(Culprit::default()));
    assert_fails(trial.clone(), NoVerdict, |it| it.observed.incidents.clear());
    assert_fails(trial, Orphan, |it| it.orphans.push(977));
}

#[test]
fn a_daemon_that_is_hit_delays_a_verdict_by_a_bounded_time() {
    let mut trial = pair();
    trial.observed.incidents[0].at = ms(6500);
    assert_fails(trial, LateVerdict, |it| it.observed.incidents[0].at = ms(6501));
}

#[test]
fn a_gateway_that_was_spared_must_not_be_blamed() {
    let mut trial = pause();
    trial.tolerance.broken_streams = true;
    incident(&mut trial).kind = "gateway-failed".into();
    assert_fails(trial, WrongBlame, |it| it.tolerance.broken_streams = false);
}
