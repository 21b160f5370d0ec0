//! Works out from the counters which processes wait for their peers.
//!
//! "Finished" cannot be taken at its word. Once CUDA graphs and eager calls mix, NCCL reports a
//! kernel as ended when it is only enqueued, and only a rank that uses the network shows otherwise.
//! So a wait is also inferred from the peers: no rank can have finished an all-reduce that another
//! has not entered, or a receive that has not been sent.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{JobView, SeenRank};
use crate::Rank;
use crate::signal::{CounterKind, CounterSource, Counters};

/// One process's place on one communicator.
#[derive(Clone, Copy)]
pub(super) struct Member<'a> {
    pub seen: SeenRank<'a>,
    pub at: &'a Counters,
    pub wait: Wait,
}

/// Whether a process waits on a communicator.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Wait {
    No,
    /// It is ahead of a peer, in calls that may return without that peer, such as sends.
    Possible,
    Certain,
}

impl Member<'_> {
    /// One rank may have several processes that count, as an engine has one for each GPU.
    pub fn process(&self) -> (Rank, u32) {
        (self.seen.rank, self.at.pid)
    }

    /// How long this member's process has been held up here. A collective in the background, such
    /// as that of an asynchronous save, holds up nothing while the process makes other progress.
    pub fn held_for(&self) -> Duration {
        self.at.age.min(self.seen.process.progress_age(self.at.pid).unwrap_or(Duration::MAX))
    }

    /// Whether this member is in a call that `peer` has not entered, and cannot go on.
    pub fn awaits(&self, peer: &Counters) -> bool {
        self.at.entered > peer.entered
            && (self.at.is_waiting() || needs(self.at, peer.synchronizing))
    }
}

/// Whether a process that is ahead of a peer has entered a call that cannot end without that peer.
fn needs(ahead: &Counters, synchronized_by_peer: Option<u64>) -> bool {
    ahead.kind == CounterKind::Receives
        || ahead.synchronizing.zip(synchronized_by_peer).is_some_and(|(own, peers)| own > peers)
}

/// The members of each communicator that publish counters. The two ends of a pair's messages count
/// as a communicator too.
pub(super) fn communicators<'a>(view: &JobView<'a>) -> Vec<Vec<Member<'a>>> {
    let mut communicators = BTreeMap::<u64, Vec<Member>>::new();
    // Until a survivor makes a new offer, its counters describe the previous ring.
    let in_this_ring = |seen: &SeenRank<'a>| seen.process.sdk.is_none() || view.has_offered(*seen);
    for seen in view.fresh().filter(in_this_ring) {
        for at in &seen.process.counters {
            let member = Member { seen, at, wait: Wait::No };
            communicators.entry(at.communicator).or_default().push(member);
        }
    }
    communicators.into_values().map(infer_waits).collect()
}

/// The ranks of which some process waits for a peer, or may.
pub(crate) fn waiting_ranks(view: &JobView) -> BTreeSet<Rank> {
    let members = communicators(view).into_iter().flatten();
    members.filter(|it| it.wait != Wait::No).map(|it| it.seen.rank).collect()
}

fn infer_waits(mut members: Vec<Member>) -> Vec<Member> {
    let least = |count: fn(&Counters) -> Option<u64>| {
        let living = members.iter().filter(|it| it.seen.process.is_alive());
        living.filter_map(|it| count(it.at)).min()
    };
    let entered_by_all = least(|at| Some(at.entered));
    let synchronized_by_all = least(|at| at.synchronizing);
    let finished_by_waiters = least(|at| at.is_waiting().then_some(at.finished));

    for Member { at, wait, .. } in &mut members {
        let is_ahead = entered_by_all.is_some_and(|count| at.entered > count);
        // A peer is still inside a collective that this member has entered.
        let shares_a_hang = at.kind == CounterKind::Collectives
            && finished_by_waiters.is_some_and(|count| at.entered > count);
        let is_certain = at.is_waiting()
            || is_ahead && needs(at, synchronized_by_all)
            || shares_a_hang && at.source == CounterSource::Plugin;
        if is_certain {
            *wait = Wait::Certain;
        } else if is_ahead || shares_a_hang {
            *wait = Wait::Possible;
        }
    }
    members
}
