//! `rank-stuck` and `job-stalled`, from the counters that ranks publish.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Scene, Seen, Verdict, name_ranks, node, silence};
use crate::signal::{Counters, Process};
use crate::{Kind, Phase, Short};

/// The ranks of one communicator that publish counters.
pub(super) type Members<'a> = Vec<(Seen<'a>, &'a Counters)>;

/// A live rank that has not entered the collective in which its peers wait.
pub(crate) struct Laggard<'a> {
    pub seen: Seen<'a>,
    pub waited: Duration,
    pub deed: String,
}

pub(super) fn communicators<'a>(scene: &Scene<'a>) -> impl Iterator<Item = Members<'a>> {
    let mut communicators = BTreeMap::<u64, Members>::new();
    // Until a survivor offers again, its counters tell of the ring before.
    let in_this_ring = |seen: &Seen<'a>| seen.process.sdk.is_none() || scene.has_offered(*seen);
    for seen in scene.fresh().filter(in_this_ring) {
        for counters in &seen.process.counters {
            communicators.entry(counters.communicator).or_default().push((seen, counters));
        }
    }
    communicators.into_values()
}

pub(crate) fn laggards<'a>(scene: &Scene<'a>) -> Vec<Laggard<'a>> {
    let mut laggards = Vec::new();
    for members in communicators(scene) {
        let front =
            members.iter().filter(|(_, at)| at.is_waiting()).map(|(_, at)| at.entered).max();
        for (seen, behind) in members.iter().filter(|(_, at)| Some(at.entered) < front) {
            let ahead =
                || members.iter().filter(|(_, at)| at.is_waiting() && at.entered > behind.entered);
            // A rank that itself waits in a collective, on any communicator, is no first cause.
            if !seen.process.is_alive() || seen.process.counters.iter().any(Counters::is_waiting) {
                continue;
            }
            let Some((_, longest)) = ahead().max_by_key(|(_, at)| at.age) else { continue };
            let waited = longest.age.min(behind.age).min(scene.watched);
            let deed = format!(
                "kept {} waiting for {} in {}",
                name_ranks(ahead().map(|(peer, _)| peer.rank)),
                Short(waited),
                describe(longest),
            );
            laggards.push(Laggard { seen: *seen, waited, deed });
        }
    }
    laggards.sort_by_key(|laggard| laggard.seen.rank);
    laggards.dedup_by_key(|laggard| laggard.seen.rank);
    laggards
}

pub(super) fn stuck(scene: &Scene) -> Option<Verdict> {
    let mut verdict = Verdict::new(Kind::RankStuck, Duration::ZERO);
    for Laggard { seen, waited, deed } in laggards(scene) {
        // One that is frozen has a verdict and a timeout of its own.
        if waited >= patience(scene, seen.process) && seen.process.silence() < silence::NOTICEABLE {
            verdict.age = verdict.age.max(waited);
            verdict.blame(scene.culprit(seen), deed);
        }
    }
    verdict.if_anyone_is_blamed()
}

/// A survivor that was told to abort and has not come back to the rendezvous.
pub(super) fn will_not_abort(scene: &Scene) -> Option<Verdict> {
    let plan = &scene.job.plan;
    if scene.job.phase != Phase::Launching || !scene.job.cooperative {
        return None;
    }
    let mut verdict = Verdict::new(Kind::RankStuck, scene.watched);
    for seen in scene.fresh().filter(|seen| seen.seat.launch <= plan.proven.0) {
        if !scene.has_offered(seen) && scene.watched >= patience(scene, seen.process) {
            let deed = format!("did not leave the aborted ring within {}", Short(scene.watched));
            verdict.blame(scene.culprit(seen), deed);
        }
    }
    verdict.if_anyone_is_blamed()
}

/// Nothing moves, and nothing points to one rank.
pub(super) fn stalled(scene: &Scene) -> Option<Verdict> {
    broken(scene).or_else(|| deadlocked(scene)).or_else(|| engine_stalled(scene))
}

/// A hung engine spins, so of all signs of work only power and finished collectives count.
fn engine_stalled(scene: &Scene) -> Option<Verdict> {
    let stall = scene.stall.as_ref().filter(|_| scene.job.phase == Phase::Running)?;
    let (age, timeouts) = (stall.age.min(scene.watched), &scene.job.spec.timeouts);
    let is_at_work = any_gpu_works(scene) || node::is_moving(scene, timeouts.collective / 2);
    if age < patience_if(scene, is_at_work) || !laggards(scene).is_empty() {
        return None;
    }
    let mut verdict = Verdict::new(Kind::JobStalled, age);
    verdict.evidence.push(format!("the engine had work and did none for {}", Short(age)));
    verdict.evidence.extend(stall.evidence.iter().cloned());
    Some(verdict)
}

fn broken(scene: &Scene) -> Option<Verdict> {
    // Long enough for a death or a lost node to show itself as the cause.
    let limit = scene.job.spec.timeouts.silent + Duration::from_millis(400);
    let mut verdict = Verdict::new(Kind::JobStalled, scene.broken_for.filter(|age| *age >= limit)?);
    verdict.evidence.push("the ring broke, though every rank lives".into());
    verdict.evidence.extend(scene.known().filter_map(|seen| {
        Some(format!("rank {}: {}", seen.rank, scene.sdk(seen)?.breakage.as_ref()?.reason))
    }));
    Some(verdict)
}

fn deadlocked(scene: &Scene) -> Option<Verdict> {
    let members: Members = communicators(scene).flatten().collect();
    let still = members.iter().map(|(_, at)| at.age).min()?.min(scene.watched);
    let waiting = || members.iter().filter(|(_, at)| at.is_waiting());
    let waiters: BTreeSet<_> = waiting().map(|(seen, _)| seen.rank).collect();
    let is_at_work = |seen: Seen| !waiters.contains(&seen.rank) && is_working(scene, seen.process);
    // On a GPU, a collective may be queued behind long work.
    let limit = patience_if(scene, scene.fresh().any(is_at_work) || any_gpu_works(scene));
    // Whoever has a laggard to show is judged by that, when its time is up.
    if still < limit || waiters.is_empty() || !laggards(scene).is_empty() {
        return None;
    }
    let mut verdict = Verdict::new(Kind::JobStalled, still);
    verdict.evidence.push(format!("no collective moved for {}", Short(still)));
    verdict.evidence.extend(
        waiting().map(|(seen, at)| format!("rank {} waits in {}", seen.rank, describe(at))),
    );
    Some(verdict)
}

fn patience(scene: &Scene, process: &Process) -> Duration {
    patience_if(scene, is_working(scene, process))
}

fn patience_if(scene: &Scene, is_at_work: bool) -> Duration {
    let timeouts = &scene.job.spec.timeouts;
    if is_at_work { timeouts.busy.max(timeouts.collective) } else { timeouts.collective }
}

fn is_working(scene: &Scene, process: &Process) -> bool {
    process.idle < scene.job.spec.timeouts.collective / 2 || gpu_works(scene, process)
}

fn any_gpu_works(scene: &Scene) -> bool {
    scene.fresh().any(|seen| gpu_works(scene, seen.process))
}

fn gpu_works(scene: &Scene, process: &Process) -> bool {
    process.gpu_idle.is_some_and(|idle| idle < scene.job.spec.timeouts.collective / 2)
}

pub(super) fn describe(counters: &Counters) -> String {
    match &counters.latest {
        Some(latest) => format!("collective {} ({latest})", counters.entered),
        None => format!("collective {}", counters.entered),
    }
}
