//! Finds the rank that died first. The ranks that log the most errors are usually its victims.

use super::{Depth, Draft, Judge};
use crate::explain::Cause;
use crate::explain::evidence::{Clue, Death, Fact, Hit};

/// How many lines may follow the exception that ends a log, such as the rest of its message.
const MAX_LINES_AFTER_EXCEPTION: u64 = 5;

impl Judge {
    pub(super) fn first_death(&self) -> Option<Draft> {
        let victims = self.victims();
        [Death::Crashed, Death::Raised, Death::Logged].into_iter().find_map(|kind| {
            let mut deaths = self.0.hits(Clue::Death(kind));
            deaths.retain(|death| {
                let was_caught =
                    kind == Death::Logged && (!self.0.has_failed() || self.was_survived(death));
                !was_caught && !self.was_victim(death, &victims)
            });
            // A node may lose several ranks at a blow, but an exception has one first thrower.
            let ranks = deaths.iter().filter_map(|it| self.rank(it.who));
            let ranks: Vec<_> =
                ranks.take(if kind == Death::Crashed { usize::MAX } else { 1 }).collect();
            let mut draft = self.draft(Cause::RankExited, deaths)?.blaming(ranks);
            if draft.ranks.is_empty() {
                draft.ranks = self.unexplained_failure().map(|it| it.ranks).unwrap_or_default();
            }
            Some(draft.at(Depth::Death))
        })
    }

    /// Explains a job that failed, where all that is known is what launchers and peers saw.
    pub(super) fn unexplained_failure(&self) -> Option<Draft> {
        let victims = self.victims();
        let mut failures = self.0.hits(Clue::Failure);
        failures.retain(|it| !self.was_survived(it));
        let first = *failures.first()?;
        let suspects =
            [Clue::Death(Death::Reported), Clue::HungUp].map(|it| self.0.hits(it)).concat();
        let culprit = suspects.into_iter().find_map(|it| {
            let rank = self.rank(it.who)?;
            victims.iter().all(|victim| victim.1 != Some(rank)).then_some((it, rank))
        });
        let draft = self.draft(Cause::RankExited, [culprit.map_or(first, |it| it.0)])?;
        // A rank that exited before any peer complained is the reason why the others waited.
        let is_before = |exit: &Hit| {
            victims.iter().all(|(it, _)| it.who.part != exit.who.part || it.first > exit.first)
        };
        let was_first = culprit.is_some_and(|(exit, _)| is_before(exit));
        let depth = if was_first { Depth::Waiting } else { Depth::Ending };
        Some(draft.blaming(culprit.map(|it| it.1)).at(depth))
    }

    /// Finds a program that ended with a traceback before it had started, where no launcher says so.
    pub(super) fn failed_start(&self) -> Option<Draft> {
        let is_plain = self.0.has(Fact::Traceback) && !self.0.has(Fact::IgnoredException);
        (is_plain && !self.0.has(Fact::Computes) && !self.0.has_failed()).then_some(())?;
        let mut exceptions = self.facts(Fact::BareException);
        exceptions.retain(|it| {
            let end = self.0.parts[it.last.part as usize].end;
            end.is_some_and(|end| it.last.line + MAX_LINES_AFTER_EXCEPTION >= end)
        });
        Some(self.draft(Cause::RankExited, exceptions)?.at(Depth::Ending))
    }

    fn victims(&self) -> Vec<(&Hit, Option<u32>)> {
        self.0.hits(Clue::Victim).into_iter().map(|it| (it, self.rank(it.who))).collect()
    }

    /// Whether the process had complained of a peer before it died.
    fn was_victim(&self, death: &Hit, victims: &[(&Hit, Option<u32>)]) -> bool {
        let (who, rank) = (death.who, self.rank(death.who));
        let earlier =
            victims.iter().filter(|(it, _)| it.who.part == who.part && it.first < death.first);
        earlier.filter(|(it, _)| !self.was_survived(it)).any(|(victim, its_rank)| {
            match (rank, its_rank) {
                (Some(rank), Some(other)) => rank == *other,
                _ => who.is_anonymous() || (who.pid.is_some() && who.pid == victim.who.pid),
            }
        })
    }
}
