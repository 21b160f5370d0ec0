//! Detects `engine-corrupt`, from the gateway's check of the engine's output.

use super::{JobView, Verdict};
use crate::Kind;

pub(super) fn reported(view: &JobView) -> Option<Verdict> {
    const DETAIL: &str = "answers unrelated prompts with garbage";
    let corruption = view.corruption.as_ref()?;
    let mut verdict = Verdict::new(Kind::EngineCorrupt, corruption.age);
    verdict.needs_new_ranks = true;
    // Every rank has a part in every token, so garbage points to none of several.
    match (view.known().next(), view.job.plan.assignments.len()) {
        (Some(only), 1) => verdict.blame(view.culprit(only), DETAIL),
        _ => verdict.evidence.push(format!("the engine {DETAIL}")),
    }
    verdict.evidence.extend(corruption.evidence.iter().cloned());
    Some(verdict)
}
