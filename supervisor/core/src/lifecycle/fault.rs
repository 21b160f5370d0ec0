//! Answers a verdict with the cheapest recovery that can work, and keeps its record true.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{MAX_OPEN, Reconciler};
use crate::restart_budget::Attempt;
use crate::signal::{Ending, Exit};
use crate::verdict::{Failure, SeenRank, Verdict, blame_failures, name_ranks};
use crate::{Culprit, Epoch, IncidentOutcome, Kind, Outcome, Phase, Rank, Short, Slot};

/// How long after a rank's death other deaths of the same epoch may change the blame. Recovery
/// itself starts at the first death.
const BLAME_WINDOW: Duration = Duration::from_millis(500);

/// The deaths seen within [`BLAME_WINDOW`] of the first.
#[derive(Debug)]
pub(super) struct BlameWindow {
    until: Duration,
    epoch: Epoch,
    ranks: Vec<(Culprit, Slot)>,
    /// The failures so far, each with the time at which its age was measured.
    failures: BTreeMap<Option<Rank>, (Failure, Duration)>,
}

impl Reconciler<'_> {
    pub(super) fn recover(&mut self, verdict: Verdict) {
        if self.is_already_blamed(&verdict) {
            return self.replace_false_survivors();
        }

        let (attempt, kind) = (self.attempt(&verdict), verdict.kind);
        let may_re_form = self.job.uses_sdk && !verdict.needs_new_ranks;
        let culprits = self.culprits(&verdict);
        self.note_suspects(&verdict);
        self.tracker.blame_window = self.blames_a_death(&verdict).then(|| self.open_blame_window());
        let incident = self.stop_waiting(Some(&verdict));
        let incident = incident.unwrap_or_else(|| self.create_incident(verdict));
        self.job.open.push(incident);
        while self.job.open.len() > MAX_OPEN {
            self.tracker.detected.remove(&self.job.open.remove(0).id);
        }
        self.amend_blame();

        let backoff = match self.job.budget.allow(attempt, &self.job.spec) {
            Ok(backoff) => backoff,
            Err(reason) => return self.give_up(reason),
        };
        let is_repeated = self.job.budget.restarts() > 1;
        // With nobody to blame, re-forming gets one try before every rank is restarted.
        let in_place = may_re_form && !(culprits.is_empty() && is_repeated);
        // A fault that a restart did not cure may lie in a persistent rank that gives no sign of it.
        let is_uncured = is_repeated
            && matches!(kind, Kind::JobStalled | Kind::StartFailed | Kind::EngineCorrupt);
        // A head that falls silent closes no connection, and a worker may serve only one at a time.
        let is_head_silent =
            matches!(culprits.get(&Rank(0)), Some(Kind::NodeLost | Kind::LinkDown));
        let (persistent, workers) = (self.job.persistent_ranks(), self.job.worker_ranks());
        let survives = |rank| match (persistent.contains(&rank), culprits.get(&rank)) {
            (true, _) if is_head_silent && workers.contains(&rank) => false,
            (true, blame) => blame.is_none() && !is_uncured,
            // A dead link is no fault of the ranks at its ends, and the SDK connects them anew.
            (false, blame) => in_place && blame.is_none_or(|kind| *kind == Kind::LinkDown),
        };
        self.replan(survives, backoff);
        let fallback =
            if attempt.was_starting_warm { ", cold since the warm start failed" } else { "" };
        self.note_action(IncidentOutcome::Restarted, self.describe_plan() + fallback);
    }

    /// The ranks that are blamed for this fault or for one that is being awaited, each with its kind.
    fn culprits(&self, verdict: &Verdict) -> BTreeMap<Rank, Kind> {
        let awaited = self.job.awaited.iter().map(|it| (it.kind, &it.culprits));
        let faults = awaited.chain([(verdict.kind, &verdict.culprits)]);
        let blames = faults.flat_map(|(kind, all)| all.iter().map(move |it| (it.rank, kind)));
        blames.filter_map(|(rank, kind)| Some((rank?, kind))).collect()
    }

    /// Adds to the open incident any ranks that their node ended while it had no controller.
    ///
    /// A node may end its ranks just as a controller returns, and report that after the verdict.
    /// Ranks that never heard of the recovery belong to its incident. Returns whether there were
    /// any.
    pub(super) fn merge_abandonments(&mut self) -> bool {
        let Some(faulted) = self.job.open.last().map(|it| it.epoch) else { return false };
        let is_behind =
            |seen: &SeenRank| seen.process.sdk.as_ref().is_some_and(|sdk| sdk.epoch <= faulted);
        let reasons: BTreeSet<_> =
            self.view().known().filter(is_behind).filter_map(SeenRank::abandonment).collect();
        let Some(incident) = self.job.open.last_mut().filter(|_| !reasons.is_empty()) else {
            return false;
        };
        incident.evidence.retain(|line| !reasons.contains(line));
        incident.evidence.extend(reasons);
        self.replace_false_survivors();
        true
    }

    /// Plans again, because the same fault also ended ranks that the last plan kept.
    fn replace_false_survivors(&mut self) {
        let backoff =
            if let Phase::BackingOff(wait) = self.job.phase { wait } else { Duration::ZERO };
        self.stop_waiting(None);
        self.replan(|_| true, backoff);
        self.note_action(IncidentOutcome::Restarted, self.describe_plan());
    }

    /// Notes the links and nodes that later placements should avoid. A rank that exits or hangs
    /// counts against no node, since the program may do the same anywhere.
    fn note_suspects(&mut self, verdict: &Verdict) {
        const MAX_CUTS: usize = 16;
        let (now, kind) = (self.now.steady, verdict.kind);
        for node in &verdict.unfit {
            self.nodes.members.quarantine(now, node, format!("it had a {kind}"));
        }
        if kind == Kind::LinkDown {
            let cuts = self.nodes.cut_pairs(now, self.job.spec.timeouts.silent);
            self.job.cuts.retain(|old| !cuts.contains(old));
            self.job.cuts.splice(..0, cuts);
            self.job.cuts.truncate(MAX_CUTS);
        }
        let mut blamed: BTreeSet<_> = verdict.culprits.iter().map(|it| &it.node).collect();
        if matches!(kind, Kind::NodeLost | Kind::LinkDown)
            && let (Some(node), None) = (blamed.pop_first(), blamed.first())
        {
            self.nodes.members.strike(now, verdict.age, node, kind);
        }
    }

    fn attempt(&self, verdict: &Verdict) -> Attempt {
        let ran = if self.job.phase == Phase::Running { self.in_phase() } else { Duration::ZERO };
        let view = self.view();
        let exits = || view.known().filter_map(|seen| Some(&seen.process.exit.as_ref()?.how));
        let serves = self.job.spec.serve.is_some();
        let gave_only_garbage = view.corruption.as_ref().is_some_and(|it| !it.has_served);
        Attempt {
            exited_with_error: exits().next().is_some() && exits().all(Ending::is_own_doing),
            hung: matches!(
                verdict.kind,
                Kind::RankStuck | Kind::JobStalled | Kind::Mismatch | Kind::EngineCorrupt
            ),
            hung_at_end: verdict.kind == Kind::JobStalled && view.has_a_finished_rank(),
            is_permanent: verdict.is_permanent,
            gave_token: self.tracker.gateway.gave_token == self.job.epoch && !gave_only_garbage,
            was_starting_warm: view.is_starting_warm(),
            step: self.working_ranks().filter_map(|seen| seen.process.step).max().unwrap_or(0),
            collectives: if serves { 0 } else { self.tracker.collectives },
            lifetime: ran.saturating_sub(verdict.age),
        }
    }

    fn give_up(&mut self, reason: String) {
        self.note_action(IncidentOutcome::Stopped, format!("stop the job: {reason}"));
        let pointer =
            self.job.open.last().map(|it| format!("; see `supervisor incidents {}`", it.id));
        self.end(Outcome::Failed(reason + &pointer.unwrap_or_default()));
    }

    fn describe_plan(&self) -> String {
        let faulted = self.job.open.last().map_or(self.job.epoch, |incident| incident.epoch);
        let relaunched = self.job.ranks().filter(|(_, assigned)| assigned.launch > faulted.0);
        let replaced: Vec<Rank> = relaunched.map(|(rank, _)| rank).collect();
        let mut action = match replaced.len() {
            all if all == self.job.plan.assignments.len() => "restart every rank".into(),
            0 => "re-form the ring".into(),
            _ if !self.job.uses_sdk => {
                let kept = self.job.ranks().filter(|(rank, _)| !replaced.contains(rank));
                format!("restart every rank, but keep {}", name_ranks(kept.map(|(rank, _)| rank)))
            }
            _ => format!("replace {} and re-form the ring", name_ranks(replaced)),
        };
        let nodes: Vec<_> = self.job.nodes().map(|node| node.0.as_str()).collect();
        if (2..=16).contains(&self.job.peak_nodes) {
            action += &format!(", on {}", nodes.join(" "));
        }
        match &self.job.phase {
            Phase::Waiting(reason) => format!("wait: {reason}"),
            Phase::BackingOff(wait) => format!("{action} in {}", Short(*wait)),
            _ => action,
        }
    }

    fn note_action(&mut self, outcome: IncidentOutcome, action: String) {
        let Some((newest, earlier)) = self.job.open.split_last_mut() else { return };
        let awaited = earlier.iter_mut().filter(|it| it.outcome == IncidentOutcome::Waiting);
        for incident in awaited.chain([newest]) {
            (incident.outcome, incident.action) = (outcome, action.clone());
            self.incidents.record(incident.clone());
        }
    }

    /// Whether the culprit is dead or has lost a child. Only then can later deaths be weighed
    /// against it.
    fn blames_a_death(&self, verdict: &Verdict) -> bool {
        let is_blamed =
            |seen: &SeenRank| verdict.culprits.iter().any(|it| it.rank == Some(seen.rank));
        let has_died =
            |seen: SeenRank| !seen.process.is_alive() || seen.process.dead_child.is_some();
        verdict.kind == Kind::RankExited && self.view().known().filter(is_blamed).any(has_died)
    }

    fn open_blame_window(&self) -> BlameWindow {
        let view = self.view();
        BlameWindow {
            until: self.now.steady + BLAME_WINDOW,
            epoch: self.job.epoch,
            ranks: view.known().map(|seen| (view.culprit(seen), seen.slot)).collect(),
            failures: BTreeMap::new(),
        }
    }

    /// Weighs the newest incident again if another rank turns out to have died with its culprit.
    pub(super) fn amend_blame(&mut self) {
        let now = self.now.steady;
        let window = self.tracker.blame_window.as_mut().filter(|window| now < window.until);
        let (Some(window), Some(incident)) = (window, self.job.open.last_mut()) else {
            return;
        };
        let mut has_news = false;
        for (rank, slot) in &window.ranks {
            let Some(process) = self.nodes.process(&rank.node, *slot) else { continue };
            // A rank that heard of the recovery outlived the fault, so its death is a new fault.
            let outlived = process.sdk.as_ref().is_some_and(|sdk| sdk.epoch > window.epoch);
            let is_blamed = incident.culprits.iter().any(|it| it.rank == rank.rank);
            let counts = |exit: &&Exit| !exit.ordered && (exit.how != Ending::SUCCESS || is_blamed);
            let exit = process.exit.as_ref().filter(counts);
            let known = window.failures.get(&rank.rank);
            if let Some(failure) = Failure::of(rank.clone(), process, exit)
                && (!outlived && known.is_none_or(|(known, _)| known.is_outdated_by(&failure)))
            {
                let reported = now - self.nodes.silence(now, &rank.node);
                window.failures.insert(rank.rank, (failure, reported));
                has_news = true;
            }
        }
        if !has_news {
            return;
        }
        for (failure, as_of) in window.failures.values_mut() {
            failure.grow_older(now - std::mem::replace(as_of, now));
        }
        let failures: Vec<_> = window.failures.values().map(|(it, _)| it.clone()).collect();
        if let Some(verdict) = blame_failures(&failures) {
            (incident.culprits, incident.evidence) = (verdict.culprits, verdict.evidence);
            incident.ras_suspects = verdict.ras_suspects;
            self.incidents.record(incident.clone());
        }
    }

    /// Closes a blame window whose time is up. This comes after its deaths are judged, because a
    /// slow commit may delay that past the window's end.
    pub(super) fn close_blame_window(&mut self) {
        self.tracker.blame_window.take_if(|window| self.now.steady >= window.until);
    }

    fn is_already_blamed(&self, verdict: &Verdict) -> bool {
        let Some(window) = &self.tracker.blame_window else { return false };
        let is_known = |culprit: &Culprit| {
            let known = window.failures.get(&culprit.rank);
            known
                .is_some_and(|(it, _)| (&it.rank.node, it.rank.pid) == (&culprit.node, culprit.pid))
        };
        verdict.kind == Kind::RankExited && verdict.culprits.iter().all(is_known)
    }
}
