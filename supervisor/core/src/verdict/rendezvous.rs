//! Detects `rank-stuck` before the first collective, while peers wait in `init_process_group`.
//!
//! A script may prepare its data for as long as it likes before that call. So a late rank is only
//! blamed once it does nothing at all, and never for how long it works.

use std::time::Duration;

use super::{JobView, SeenRank, Verdict, name_ranks, notes};
use crate::signal::Process;
use crate::spec::Timeouts;
use crate::{Kind, Phase, Short};

/// Times how long the same number of ranks has waited. Each arrival gives the rest their time anew.
#[derive(Debug, Default)]
pub(crate) struct RendezvousTimer {
    waiting: usize,
    since: Duration,
}

impl RendezvousTimer {
    pub fn follow(&mut self, view: &JobView) {
        let waiting = waiting(view).count();
        if waiting != self.waiting {
            *self = Self { waiting, since: view.now };
        }
    }

    pub fn waited(&self, now: Duration) -> Option<Duration> {
        (self.waiting > 0).then(|| now - self.since)
    }
}

pub(super) fn stuck(view: &JobView) -> Option<Verdict> {
    let waited = view.rendezvous_for?.min(view.watched);
    let role = waiting(view).next()?.assigned.role;
    let is_heard = |seen: SeenRank| view.nodes.is_fresh(view.now, &seen.assigned.node);
    if view.job.phase != Phase::Running || view.job.uses_sdk || !view.all(is_heard) {
        return None;
    }
    // The hook publishes counters from when that call returns.
    let is_late = |SeenRank { assigned, process, .. }: &SeenRank| {
        assigned.role == role && process.counters.is_empty() && !notes::is_in_rendezvous(process)
    };
    let is_due = |SeenRank { process, .. }: SeenRank| {
        let inactive_for = process.exit.as_ref().map_or(process.inactive_for(), |exit| exit.age);
        limit(process, &view.job.spec.timeouts).is_some_and(|it| waited.min(inactive_for) >= it)
    };
    // One late rank may be waiting for another's work, as for a download behind a lock.
    if !view.known().filter(is_late).all(is_due) {
        return None;
    }

    let peers = name_ranks(waiting(view).map(|seen| seen.rank));
    let mut verdict = Verdict::new(Kind::RankStuck, waited);
    for seen in view.known().filter(is_late) {
        let did = if seen.process.is_alive() { "did nothing" } else { "exited with code 0" };
        let detail =
            format!("{did}, and kept {peers} waiting for {} in init_process_group", Short(waited));
        verdict.blame(view.culprit(seen), detail);
    }
    verdict.if_anyone_is_blamed()
}

/// How long a late rank may do nothing, if there is a limit.
fn limit(process: &Process, timeouts: &Timeouts) -> Option<Duration> {
    let usual = timeouts.idle_limit().map(|idle| idle.min(timeouts.collective));
    if !process.is_alive() {
        return usual.or(Some(timeouts.collective));
    }
    // A node may be unable to count a container's reads, and still see it wait for them.
    let since_work = process.idle.min(process.long_work_age.unwrap_or(Duration::MAX));
    usual.map(|usual| if since_work < usual { timeouts.for_work() } else { usual })
}

fn waiting<'a>(view: &JobView<'a>) -> impl Iterator<Item = SeenRank<'a>> + use<'a> {
    view.known().filter(|seen| notes::is_in_rendezvous(seen.process))
}
