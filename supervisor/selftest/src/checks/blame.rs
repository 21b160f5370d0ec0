//! Holds the supervisor's verdict against the fault that the victim brought about.

use ringkeeper_client::HasState;
use ringkeeper_core::Kind;
use ringkeeper_proto::operator::Incident;

use crate::report::{NotPassed, Outcome, require};
use crate::trial::Record;
use crate::{VICTIM, notes};

/// Returns the run's first incident, if it is of this kind and blames the victim alone.
pub fn judge(record: &Record, kind: Kind) -> Outcome<&Incident> {
    let story = record.describe();
    require!(record.notes.contains_key(notes::FAULT), "the job did not get to its fault\n{story}");
    let no_verdict = || NotPassed::Failed(format!("the fault got no verdict\n{story}"));
    let incident = record.incidents.first().ok_or_else(no_verdict)?;
    let blamed: Vec<_> = incident.culprits.iter().map(|it| it.rank).collect();
    let name = |rank: &Option<u32>| rank.map_or("a node".into(), |it| format!("rank {it}"));
    let names: Vec<_> = blamed.iter().map(name).collect();
    require!(
        incident.is(kind) && blamed == [Some(VICTIM as u32)],
        "wrong blame: {} of {}, in place of {kind} of rank {VICTIM}\n{story}",
        incident.kind,
        if names.is_empty() { "nobody".into() } else { names.join(" and ") },
    );
    Ok(incident)
}

#[cfg(test)]
mod tests {
    use ringkeeper_proto::operator::Culprit;

    use super::*;

    fn passes(has_fault: bool, verdicts: &[(Kind, &[u32])]) -> bool {
        let culprit = |rank: &u32| Culprit { rank: Some(*rank), ..Culprit::default() };
        let incidents = verdicts.iter().map(|(kind, ranks)| Incident {
            kind: kind.to_string(),
            culprits: ranks.iter().map(culprit).collect(),
            ..Incident::default()
        });
        let notes = has_fault.then(|| (notes::FAULT.into(), String::new())).into_iter().collect();
        let record = Record { incidents: incidents.collect(), notes, ..Record::default() };
        judge(&record, Kind::RankStuck).is_ok()
    }

    #[test]
    fn only_the_right_verdict_on_the_victim_alone_passes() {
        assert!(passes(true, &[(Kind::RankStuck, &[1])]));
        assert!(!passes(false, &[(Kind::RankStuck, &[1])]), "it hung before its fault");
        assert!(!passes(true, &[]));
        assert!(!passes(true, &[(Kind::RankStuck, &[2])]));
        assert!(!passes(true, &[(Kind::RankStuck, &[1, 3])]));
        assert!(!passes(true, &[(Kind::RankFrozen, &[1])]));
        assert!(!passes(true, &[(Kind::JobStalled, &[]), (Kind::RankStuck, &[1])]));
    }
}
