//! The parts of a report that tell how a rank failed.

use std::time::{Duration, Instant};

use ringkeeper_proto::millis;
use ringkeeper_proto::node as pb;
use ringkeeper_proto::node::exit::How;

use super::ManagedProcess;
use crate::first_failure::{self, Failure, RankHistory};
use crate::keeper::protocol::Exit;

/// An error older than this says nothing of why a process was killed.
const RELEVANT_TO_A_KILL: Duration = Duration::from_secs(3);

impl ManagedProcess {
    /// The process under the rank that failed first, if one has lately.
    pub(super) fn failed_child(&self) -> Option<Failure<'_>> {
        let rank = RankHistory {
            pid: self.state.pid?,
            children: self.sampler.as_ref()?.tracker.children(),
            exit: self.state.exit.as_ref().zip(self.exited),
            ordered: self.ordered,
            diagnosis: (&self.state.diagnosis, self.received),
        };
        rank.first_failure(Instant::now())
    }

    /// Sets the report's `exit`, `dead_child` and `diagnosis`.
    pub(super) fn report_failure(&self, report: &mut pb::Process) {
        let child = self.failed_child();
        report.diagnosis = self.diagnosis(child.as_ref());
        report.dead_child = child.map(|Failure { child, at, is_fatal, has_raised }| {
            let (how, age_ms) = (child.how().cloned().map(How::from), millis(at.elapsed()));
            let exit = Some(pb::Exit { how, age_ms, ..pb::Exit::default() });
            pb::DeadChild { pid: child.pid, title: child.title.clone(), exit, is_fatal, has_raised }
        });
        report.exit = self.state.exit.clone().map(|exit| {
            let Exit { ordered, age, last_lines, findings, .. } = exit;
            pb::Exit {
                how: Some(How::from(exit.how)),
                ordered,
                age_ms: millis(age),
                last_lines,
                findings,
            }
        });
    }

    fn diagnosis(&self, child: Option<&Failure>) -> Option<pb::Diagnosis> {
        let (output, exit) = (&self.state.diagnosis, self.state.exit.as_ref());
        let age =
            |age: Option<Duration>| age.map_or(Duration::MAX, |it| it + self.received.elapsed());
        let killed_itself =
            output.kills_itself && age(output.tree_kill) < first_failure::FAILURE_WINDOW;
        let first = match child {
            Some(it) => it.child.how().filter(|_| !it.has_raised),
            None => exit.map(|exit| &exit.how).filter(|_| !killed_itself),
        };
        let limit = match first {
            Some(how) if how.is_external_signal() => RELEVANT_TO_A_KILL,
            _ => first_failure::FAILURE_WINDOW,
        };
        let is_recent = output.is_fatal || age(output.latest) < limit;
        // A rank may hang for long between its error and its exit, or the verdict on that hang.
        let is_shown = is_recent || limit != RELEVANT_TO_A_KILL;
        // A dead child's siblings complain of a lost peer, which is not about another rank.
        let is_about_child =
            child.is_some_and(|it| !it.has_raised && it.at.elapsed() > age(output.began));
        let has_failed = child.is_some() || exit.is_some();
        // A rank that still lives may be cleaning up after its exception.
        let has_raised = output.raiser.is_some() || output.has_own_error && is_recent;
        let copy = |lines: &[String], is_wanted| if is_wanted { lines.into() } else { Vec::new() };
        let diagnosis = pb::Diagnosis {
            errors: copy(&output.errors, is_shown && (has_failed || has_raised)),
            context: copy(&output.context, is_recent && has_failed),
            findings: copy(&output.findings, has_failed),
            has_own_error: output.has_own_error && (is_recent || !has_failed),
            lost_a_peer: output.lost_a_peer && is_recent && !is_about_child,
            killed_itself,
        };
        (killed_itself || !diagnosis.errors.is_empty()).then_some(diagnosis)
    }
}
