//! Judges the last RAS report, in the light of the one before.

use std::mem::discriminant;

use super::{Depth, Draft, Judge};
use crate::explain::evidence::{Hit, Position};
use crate::explain::rank_map::Identity;
use crate::explain::{Cause, Severity};
use crate::ras::{Suspect, Trouble};

impl Judge {
    pub(super) fn ras_report(&self) -> Option<Draft> {
        let ((report, start), earlier) = (self.0.ras.latest.as_ref()?, self.0.ras.earlier.as_ref());
        let standing: Vec<_> = earlier.iter().flat_map(|it| report.still_behind(it)).collect();
        let gravest = &report.suspects.first()?.trouble;
        let mut suspects: Vec<_> = report.suspects.iter().collect();
        suspects.retain(|it| discriminant(&it.trouble) == discriminant(gravest));
        let (cause, severity, depth, advice) = match gravest {
            Trouble::Dead => (Cause::RankExited, Severity::Fault, Depth::Death, Some(GONE_FIX)),
            Trouble::Unresponsive => {
                let fix = if suspects.len() > 1 { RELAY_FIX } else { GONE_FIX };
                (Cause::RankStuck, Severity::Fault, Depth::Death, Some(fix))
            }
            Trouble::Left => (Cause::RankExited, Severity::Fault, Depth::Symptom, None),
            Trouble::Failed { .. } => (Cause::RankExited, Severity::Fault, Depth::Ending, None),
            Trouble::Behind { .. } if !standing.is_empty() => {
                suspects = standing;
                (Cause::RankStuck, Severity::Fault, Depth::Symptom, None)
            }
            // The counts have moved, so the job runs.
            Trouble::Behind { .. } if earlier.is_some_and(|it| !it.suspects.is_empty()) => {
                return None;
            }
            Trouble::Behind { .. } => {
                (Cause::RankStuck, Severity::Warning, Depth::Root, Some(BEHIND_FIX))
            }
        };
        let hit = |suspect: &&Suspect| {
            let at = Position { line: suspect.line.unwrap_or(start.line), ..*start };
            let (who, text) = (Identity::default(), format!("RAS: {suspect}"));
            Hit { who, first: at, last: at, text, value: String::new(), is_error: true }
        };
        let draft = self.draft(cause, &suspects.iter().map(hit).collect::<Vec<_>>())?;
        let draft =
            draft.blaming(suspects.iter().filter_map(|it| it.member.rank)).severity(severity);
        Some(Draft { advice, ..draft.at(depth).detail(format!("RAS says that {}", suspects[0])) })
    }
}

const GONE_FIX: &str = "To RAS, a process that was stopped, killed or cut off looks the same. Look at \
    it on its node (ps -o stat,wchan -p PID, then dmesg), and restart all ranks.";
const RELAY_FIX: &str = "RAS relays answers from rank to rank, so some of these may be healthy. Look at \
    each on its node (ps -o stat,wchan -p PID, then dmesg), and restart all ranks.";
const BEHIND_FIX: &str = "Any busy job shows this. Ask again in a few seconds and explain both \
    reports together, or use `supervisor explain --ras`: only counts that stand still are a fault.";
