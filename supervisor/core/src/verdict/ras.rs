//! Decides when NCCL's RAS is asked, and through which rank.
//!
//! A query can crash ranks, above all while they form a communicator. So RAS is asked only about a
//! job that has made progress and is now close to a verdict, and then through one rank.

use std::time::Duration;

use super::{JobView, SeenRank, collective, frozen};
use crate::signal::{CounterKind, CounterSource, Counters};
use crate::{NodeName, Phase, Rank, Slot};

/// How long before a verdict RAS is asked, unless that is more than half of the timeout.
const LEAD: Duration = Duration::from_secs(10);
/// The shortest freeze that RAS is asked about. RAS itself notices one only after about 5 s.
const MIN_FREEZE: Duration = Duration::from_secs(3);

/// An order to ask RAS through one rank. The node asks at most twice for one `id`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RasQuery {
    /// The rank's node.
    pub node: NodeName,
    /// The rank to ask.
    pub slot: Slot,
    /// Tells this suspected fault from earlier ones.
    pub id: u64,
    /// The time from the first answer to the second query.
    pub pause: Duration,
    /// Whether a rank is missing from a job that may have several communicators. A query can then
    /// crash an NCCL before 2.29.
    pub needs_2_29: bool,
}

/// Follows one job, and holds the query that is in force.
#[derive(Debug, Default)]
pub(crate) struct RasPlanner {
    pub query: Option<RasQuery>,
    /// The rank that was chosen for the latest suspected fault, and when.
    chosen: Option<(Slot, Duration)>,
}

/// A fault that has lasted for most of its timeout.
struct Suspicion {
    age: Duration,
    culprits: Vec<Rank>,
}

impl RasPlanner {
    pub fn follow(&mut self, view: JobView) {
        self.query = self.plan(&JobView { looks_ahead: true, ..view });
    }

    fn plan(&mut self, view: &JobView) -> Option<RasQuery> {
        if !may_ask(view) {
            return None;
        }
        let Suspicion { age, culprits } = freeze(view).or_else(|| hang(view))?;
        let askable = || view.known().filter(|it| it.process.nccl.is_some() && responds(view, *it));
        // A suspicion that lapses and returns is still one fault, which gets no further queries.
        if self.chosen.is_none_or(|(_, at)| view.now - at > age) {
            let best = askable().min_by_key(|seen| culprits.contains(&seen.rank))?;
            self.chosen = Some((best.slot, view.now));
        }
        let (slot, at) = self.chosen?;
        let asked = askable().find(|seen| seen.slot == slot)?;
        let is_rank_missing = !view.all(|seen| responds(view, seen));
        Some(RasQuery {
            node: asked.assigned.node.clone(),
            slot,
            id: at.as_millis() as u64,
            pause: lead(view.job.spec.timeouts.collective) / 4,
            needs_2_29: is_rank_missing && !has_one_communicator(asked),
        })
    }
}

/// How long before the end of `timeout` RAS is asked.
pub(super) fn lead(timeout: Duration) -> Duration {
    LEAD.min(timeout / 2)
}

/// Whether a rank is alive, is not frozen, and is on a node that we hear.
pub(super) fn responds(view: &JobView, seen: SeenRank) -> bool {
    seen.process.is_alive()
        && seen.process.silence() < frozen::MIN_SILENCE
        && view.nodes.is_fresh(view.now, &seen.assigned.node)
}

fn may_ask(view: &JobView) -> bool {
    let job = view.job;
    // A server runs only once its engine has answered, though it may have had no request yet.
    let has_started = job.has_made_progress() || job.spec.serve.is_some();
    // The ranks of a broken ring are destroying their communicators.
    let is_settled = job.phase == Phase::Running && job.hold.is_none() && view.broken_for.is_none();
    !job.spec.is_ras_off
        && is_settled
        && has_started
        && view.known().any(|seen| seen.process.nccl.is_some())
}

fn freeze(view: &JobView) -> Option<Suspicion> {
    let silent = view.job.spec.timeouts.silent;
    let age = view.fresh().map(|seen| seen.process.silence()).max()?;
    (age >= MIN_FREEZE.max(silent - lead(silent))).then(|| Suspicion { age, culprits: Vec::new() })
}

fn hang(view: &JobView) -> Option<Suspicion> {
    let verdict = collective::stuck(view).or_else(|| collective::stalled(view))?;
    let culprits = verdict.culprits.iter().filter_map(|it| it.rank).collect();
    Some(Suspicion { age: verdict.age, culprits })
}

fn has_one_communicator(seen: SeenRank) -> bool {
    let is_nccls =
        |at: &&Counters| at.kind == CounterKind::Collectives && at.source != CounterSource::Hook;
    seen.process.counters.iter().filter(is_nccls).count() == 1
}
