//! Which ranks keep their process from one epoch to the next.

use std::collections::BTreeSet;

use super::candidates::Candidate;
use super::{Placer, Selection};
use crate::job::Assignment;
use crate::spec::RankPosition;
use crate::{Part, Rank};

impl<'a> Placer<'a> {
    /// For each rank of the next epoch, its present assignment if it keeps that.
    ///
    /// A rank is kept if `survives` holds, it lives, and it has the same place in a ring of the same
    /// size. A group is kept whole or not at all. If a persistent rank is replaced, so is every rank
    /// that is not persistent, since it may still hold the old one's memory or address.
    pub(super) fn survivors(
        &self,
        choice: &Selection,
        survives: impl Fn(Rank) -> bool,
    ) -> Vec<Option<&'a Assignment>> {
        let (job, spec) = (self.job, &self.job.spec);
        let is_same_size = choice.size() == job.nodes().count();
        let is_same_head = job.nodes().next() == Some(&choice.0[0].report.name);
        let keep = |(rank, RankPosition { role, node }): (Rank, RankPosition)| {
            let Candidate { report, gpus, .. } = &choice.0[node];
            let old = job.plan.assignments.get(rank.0 as usize).filter(|old| {
                is_same_size
                    && (old.node == report.name && old.gpus == *gpus)
                    && (is_same_head || !spec.is_group(role))
                    && (survives(rank) && self.lives(rank, old))
            });
            (role, old)
        };
        let ranks: Vec<_> = (0..).map(Rank).zip(spec.positions(choice.size())).map(keep).collect();

        let incomplete: BTreeSet<_> =
            ranks.iter().filter(|(_, old)| old.is_none()).map(|(role, _)| *role).collect();
        let replaces_persistent = incomplete.iter().any(|role| spec.persists(*role));
        let must_go = |role| match spec.persists(role) {
            true => spec.is_group(role) && incomplete.contains(&role),
            false => replaces_persistent,
        };
        ranks.into_iter().map(|(role, old)| old.filter(|_| !must_go(role))).collect()
    }

    fn lives(&self, rank: Rank, assigned: &Assignment) -> bool {
        let process = self.nodes.process(&assigned.node, self.job.slot(Part::Rank(rank), assigned));
        process.is_some_and(|process| process.is_alive() && process.abandoned.is_none())
    }
}
