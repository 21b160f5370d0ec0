//! Finds the ranks that those which timed out were waiting for.

use std::collections::{BTreeMap, BTreeSet};

use super::{Depth, Draft, Judge};
use crate::explain::evidence::{Fact, Hit, Topic};
use crate::explain::{Cause, Severity};

type Ranks = BTreeSet<u32>;

impl Judge {
    pub(super) fn stuck_rank(&self) -> Option<Draft> {
        let (timeouts, work) = (self.claims(Topic::TimedOut), self.claims(Topic::Work));
        let named = self.facts(Fact::NamedAsLate);
        let told = self.facts(Fact::ToldOfTimeout);
        (!timeouts.is_empty() || !named.is_empty() || !told.is_empty()).then_some(())?;

        let waiting = self.ranks(timeouts.iter().copied());
        let (enqueued, completed) = (self.counts(&work, 0), self.counts(&work, 1));
        let idle = enqueued
            .iter()
            .filter(|(rank, count)| completed.get(rank) == Some(count) && !waiting.contains(rank));
        // The candidates run from the most direct evidence to the least.
        let accounts = [
            self.ranks(named.iter().copied()),
            idle.map(|(&rank, _)| rank).collect(),
            lowest(&self.counts(&timeouts, 0)),
            self.silent(&waiting),
            lowest(&enqueued),
        ];
        let culprits = accounts.into_iter().find(|it| !it.is_empty()).unwrap_or_default();
        let own = work
            .into_iter()
            .filter(|it| self.rank(it.who).is_some_and(|rank| culprits.contains(&rank)));
        let draft =
            self.draft(Cause::RankStuck, named.into_iter().chain(own).chain(timeouts).chain(told))?;
        Some(draft.blaming(culprits).at(Depth::Waiting))
    }

    /// Finds an engine whose workers were silent when its log ended. One that has not served yet
    /// may only be compiling.
    pub(super) fn silent_workers(&self) -> Option<Draft> {
        let mut waits = self.facts(Fact::AwaitsWorkers);
        waits.retain(|it| !self.was_survived(it));
        let draft = self.draft(Cause::RankStuck, waits)?.blaming([]).at(Depth::Waiting);
        Some(if self.0.has(Fact::Computes) { draft } else { draft.severity(Severity::Warning) })
    }

    /// Reads number `field` of each rank's claim.
    fn counts(&self, claims: &[&Hit], field: usize) -> BTreeMap<u32, i64> {
        let count =
            |it: &Hit| Some((self.rank(it.who)?, it.value.split(' ').nth(field)?.parse().ok()?));
        claims.iter().filter_map(|it| count(it)).collect()
    }

    /// The ranks that report no timeout, if they are few. If they are many, their logs are probably
    /// just missing.
    fn silent(&self, waiting: &Ranks) -> Ranks {
        let Some(&highest) = waiting.last() else {
            return Ranks::new();
        };
        let world = 0..self.0.rank_map.world_size.max(highest.saturating_add(1));
        let absent = world.filter(|it| !waiting.contains(it)).take(waiting.len() + 1).collect();
        let quiet = &self.0.rank_map.ranks() - waiting;
        let are_few = |it: &Ranks| it.len() == 1 || (1..waiting.len()).contains(&it.len());
        [quiet, absent].into_iter().find(are_few).unwrap_or_default()
    }
}

/// The ranks with the lowest count, unless they are the majority.
fn lowest(counts: &BTreeMap<u32, i64>) -> Ranks {
    let least = counts.values().min();
    let last: Ranks = counts.iter().filter(|it| Some(it.1) == least).map(|it| *it.0).collect();
    if last.len() * 2 <= counts.len() { last } else { Ranks::new() }
}
