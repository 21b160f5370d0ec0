//! Finds disagreements between ranks, in which the minority is taken to be wrong.

use std::collections::BTreeMap;

use super::{Draft, Judge};
use crate::explain::Cause;
use crate::explain::evidence::{Clue, Hit, Topic};
use crate::explain::rank_map::HostId;

/// Who makes a claim, as precisely as is known.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Voter {
    Rank(u32),
    Host(HostId),
    Part(u32),
}

/// Claims grouped by their value, the largest group first.
pub type Groups<'a> = Vec<Vec<&'a Hit>>;

impl Judge {
    /// The last claim of each rank, or of each host or file whose ranks are unknown.
    pub(super) fn claims(&self, topic: Topic) -> Vec<&Hit> {
        let mut hits = self.0.hits(Clue::Claim(topic));
        hits.sort_by_key(|it| it.last);
        let voter = |it: &Hit| {
            let rank = self.rank(it.who).map(Voter::Rank);
            rank.or(it.who.host.map(Voter::Host)).unwrap_or(Voter::Part(it.who.part))
        };
        let last: BTreeMap<_, _> = hits.into_iter().map(|it| (voter(it), it)).collect();
        // A line of unknown origin is probably from a rank that has been counted already.
        let repeats = |part| {
            last.iter().any(|(voter, it)| *voter != Voter::Part(part) && it.who.part == part)
        };
        let counts = |voter: &Voter, claim: &Hit| match *voter {
            Voter::Part(part) => {
                !repeats(part) || last.values().filter(|it| it.value == claim.value).count() == 1
            }
            _ => true,
        };
        last.iter().filter(|(voter, claim)| counts(voter, claim)).map(|(_, claim)| *claim).collect()
    }

    pub(super) fn version_mismatch(&self) -> Option<Draft> {
        [Topic::NcclVersion, Topic::EngineNcclVersion].into_iter().find_map(|topic| {
            let groups = groups(self.claims(topic));
            // If nothing failed, a version whose writer is unknown may be from an earlier run.
            let is_attributed = |group: &Vec<&Hit>| {
                group.iter().any(|it| !it.who.is_anonymous() || self.0.parts.len() > 1)
            };
            (self.0.has_failed() || groups.iter().all(is_attributed)).then_some(())?;
            self.disagreement(Cause::NcclVersionMismatch, groups)
        })
    }

    pub(super) fn collective_mismatch(&self) -> Option<Draft> {
        let fingerprints = groups(self.claims(Topic::Fingerprint));
        self.disagreement(Cause::CollectiveMismatch, fingerprints)
            .or_else(|| self.unlike_timeouts())
    }

    /// Finds ranks that all timed out at one place in the sequence, in calls that should be alike.
    fn unlike_timeouts(&self) -> Option<Draft> {
        const MAY_DIFFER: [&str; 4] = ["ALLTOALL", "SEND", "RECV", "COALESCED"];
        let mut calls = self.claims(Topic::TimedOut);
        calls.retain(|it| it.value.contains(' '));
        let place = |it: &Hit| it.value.split(' ').next().and_then(|it| it.parse::<u64>().ok());
        let may_differ = |it: &Hit| MAY_DIFFER.iter().any(|op| it.value.contains(op));
        let first = place(calls.first()?)?;
        calls.iter().all(|it| place(it) == Some(first) && !may_differ(it)).then_some(())?;
        Some(self.disagreement(Cause::CollectiveMismatch, groups(calls))?.at(super::Depth::Symptom))
    }

    /// Drafts a finding if the groups disagree. It blames the minority, or nobody if there is no
    /// majority.
    fn disagreement(&self, cause: Cause, groups: Groups) -> Option<Draft> {
        let [most, next, ..] = &groups[..] else { return None };
        let few = groups[1..].concat();
        let ranks = self.ranks(few.iter().copied().filter(|_| most.len() > next.len()));
        let sides: Vec<_> = groups
            .iter()
            .take(4)
            .map(|it| format!("{} ({})", it[0].value, self.names(it)))
            .collect();
        let draft = self.draft(cause, few.into_iter().chain(most.iter().copied().take(3)))?;
        let detail = format!("{}: {}", cause.meaning(), sides.join(" against "));
        Some(draft.blaming(ranks).detail(detail))
    }

    fn names(&self, group: &[&Hit]) -> String {
        match (group, self.rank(group[0].who), group[0].who.host) {
            ([_], Some(rank), _) => format!("rank {rank}"),
            ([_], None, Some(host)) => self.0.rank_map.name(host).into(),
            ([_], None, None) => "one rank".into(),
            _ => format!("{} ranks", group.len()),
        }
    }
}

fn groups(claims: Vec<&Hit>) -> Groups<'_> {
    let mut by_value = BTreeMap::<_, Vec<_>>::new();
    claims.into_iter().for_each(|it| by_value.entry(&it.value).or_default().push(it));
    let mut groups: Groups = by_value.into_values().collect();
    groups.sort_by_key(|it| std::cmp::Reverse(it.len()));
    groups
}
