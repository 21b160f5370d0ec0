//! Where ranks disagree, the few are taken to be wrong.

use std::collections::BTreeMap;

use super::{Case, Judge};
use crate::explain::Cause;
use crate::explain::evidence::{Clue, Sighting, Topic};
use crate::explain::roster::HostId;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Voter {
    Rank(u32),
    Host(HostId),
    Part(u32),
}

/// Those that said the same, the largest group first.
pub type Camps<'a> = Vec<Vec<&'a Sighting>>;

impl Judge {
    /// The last word of each rank, or of each host or file whose ranks are unknown.
    pub(super) fn claims(&self, topic: Topic) -> Vec<&Sighting> {
        let mut sightings = self.0.sightings(Clue::Claim(topic));
        sightings.sort_by_key(|it| it.last);
        let voter = |it: &Sighting| {
            let rank = self.rank(it.who).map(Voter::Rank);
            rank.or(it.who.host.map(Voter::Host)).unwrap_or(Voter::Part(it.who.part))
        };
        let last: BTreeMap<_, _> = sightings.into_iter().map(|it| (voter(it), it)).collect();
        // A line of unknown origin is probably from one that has voted already.
        let repeats = |part| {
            last.iter().any(|(voter, it)| *voter != Voter::Part(part) && it.who.part == part)
        };
        let counts = |voter: &Voter, claim: &Sighting| match *voter {
            Voter::Part(part) => {
                !repeats(part) || last.values().filter(|it| it.value == claim.value).count() == 1
            }
            _ => true,
        };
        last.iter().filter(|(voter, claim)| counts(voter, claim)).map(|(_, claim)| *claim).collect()
    }

    pub(super) fn version_mismatch(&self) -> Option<Case> {
        [Topic::NcclVersion, Topic::EngineNcclVersion].into_iter().find_map(|topic| {
            let camps = camps(self.claims(topic));
            // One version without a writer may be from an earlier run, if all went well.
            let is_attributed = |camp: &Vec<&Sighting>| {
                camp.iter().any(|it| !it.who.is_anonymous() || self.0.parts.len() > 1)
            };
            (self.0.has_failed() || camps.iter().all(is_attributed)).then_some(())?;
            self.dissent(Cause::NcclVersionMismatch, camps)
        })
    }

    pub(super) fn collective_mismatch(&self) -> Option<Case> {
        self.dissent(Cause::CollectiveMismatch, camps(self.claims(Topic::Fingerprint))).or_else(
            || {
                // Or all timed out at one place in the sequence, in calls that should have been alike.
                let calls = self.claims(Topic::TimedOut);
                let place = |it: &Sighting| {
                    it.value.split(' ').next().and_then(|it| it.parse::<u64>().ok())
                };
                let may_differ = |it: &Sighting| {
                    ["ALLTOALL", "SEND", "RECV", "COALESCED"].iter().any(|op| it.value.contains(op))
                };
                let first = place(calls.first()?)?;
                calls.iter().all(|it| place(it) == Some(first) && !may_differ(it)).then_some(())?;
                Some(
                    self.dissent(Cause::CollectiveMismatch, camps(calls))?
                        .at(super::Depth::Symptom),
                )
            },
        )
    }

    /// With no majority, nobody is blamed.
    fn dissent(&self, cause: Cause, camps: Camps) -> Option<Case> {
        let [most, next, ..] = &camps[..] else { return None };
        let few = camps[1..].concat();
        let ranks = self.ranks(few.iter().copied().filter(|_| most.len() > next.len()));
        let sides: Vec<_> = camps
            .iter()
            .take(4)
            .map(|it| format!("{} ({})", it[0].value, self.names(it)))
            .collect();
        let case = self.case(cause, few.into_iter().chain(most.iter().copied().take(3)))?;
        Some(case.blaming(ranks).saying(format!(
            "{}: {}",
            cause.meaning(),
            sides.join(" against ")
        )))
    }

    fn names(&self, camp: &[&Sighting]) -> String {
        match (camp, self.rank(camp[0].who), camp[0].who.host) {
            ([_], Some(rank), _) => format!("rank {rank}"),
            ([_], None, Some(host)) => self.0.roster.name(host).into(),
            ([_], None, None) => "one rank".into(),
            _ => format!("{} ranks", camp.len()),
        }
    }
}

fn camps(claims: Vec<&Sighting>) -> Camps<'_> {
    let mut by_value = BTreeMap::<_, Vec<_>>::new();
    claims.into_iter().for_each(|it| by_value.entry(&it.value).or_default().push(it));
    let mut camps: Camps = by_value.into_values().collect();
    camps.sort_by_key(|it| std::cmp::Reverse(it.len()));
    camps
}
