//! Finds jobs in which no rank failed: they were stopped, never got their GPUs, or diverged.

use super::{Depth, Draft, Judge};
use crate::explain::evidence::{Clue, Death, Fact, Position};
use crate::explain::{Cause, Severity};

impl Judge {
    /// Finds a stop that no failure came before. A job that hangs after one also meets its time
    /// limit.
    pub(super) fn outside_stop(&self) -> Option<Draft> {
        let unwanted = self.facts(Fact::WasCutShort);
        let is_wanted = unwanted.is_empty();
        let stops = if is_wanted { self.facts(Fact::WasCancelled) } else { unwanted };
        let stop = stops.first()?.first;
        let shows = |clue, is_there: &dyn Fn(Position) -> bool| {
            self.0.hits(clue).into_iter().any(|it| is_there(it.first) && !self.was_survived(it))
        };
        let before = |at: Position| at.part == stop.part && at < stop;
        let elsewhere = |at: Position| at.part != stop.part;
        let failures = [Clue::Failure, Clue::Death(Death::Crashed)];
        failures.iter().all(|&it| !shows(it, &before)).then_some(())?;
        // Nothing tells whether a failure in another file came first, so its cause wins if it has one.
        let is_doubtful =
            shows(Clue::Victim, &before) || failures.iter().any(|&it| shows(it, &elsewhere));
        let depth = if is_doubtful { Depth::Waiting } else { Depth::Secondary };
        let draft = self.draft(Cause::StoppedFromOutside, stops)?.blaming([]).at(depth);
        Some(if is_wanted { draft.severity(Severity::Warning) } else { draft })
    }

    /// Finds an engine that was still waiting for Ray's GPUs when its log ended.
    pub(super) fn missing_gpus(&self) -> Option<Draft> {
        let (mut waits, workers) = (self.facts(Fact::AwaitsGpus), self.facts(Fact::HasWorkers));
        waits.retain(|wait| {
            !self.was_survived(wait) && workers.iter().all(|it| it.last < wait.last)
        });
        Some(self.draft(Cause::TooFewGpus, waits)?.blaming([]).at(Depth::Secondary))
    }

    pub(super) fn divergence(&self) -> Option<Draft> {
        let mut reports = self.facts(Fact::NonFiniteReport);
        reports.retain(|it| self.0.parts[it.last.part as usize].has_diverged);
        Some(self.draft(Cause::NonFiniteLoss, reports)?.blaming([]).at(Depth::Secondary))
    }
}
