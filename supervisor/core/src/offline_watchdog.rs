//! Decides when a node that has no controller ends the ranks of a broken ring.
//!
//! Only a controller can repair a ring, and ranks left in a broken one would hang for ever.

use std::time::Duration;

use crate::signal::Abandonment;
use crate::{NodeName, Rank, RunId, Short};

/// How much longer a node waits, so that a standby controller can take over and recover the job.
const FAILOVER_GRACE: Duration = Duration::from_secs(5);

/// What a node needs in order to watch one run while it has no controller.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OfflineWatchdog {
    /// The run to watch.
    pub run: RunId,
    /// How long a rank or a peer may be silent.
    pub silent: Duration,
    /// The longest that a rank may wait in a collective.
    pub patience: Duration,
    /// The other nodes of the ring that this node talks to.
    pub peers: Vec<NodeName>,
}

/// The health of one of the run's ranks on this node.
#[derive(Clone, Copy, Debug, Default)]
pub struct RankHealth {
    /// The rank's number.
    pub rank: Rank,
    /// Whether the rank exited with a failure, or says that its ring broke.
    pub has_failed: bool,
    /// How long the rank has been stopped or without a heartbeat.
    pub silence: Duration,
    /// How long the rank has been in its present collective.
    pub waited: Duration,
    /// The time since the rank last finished a collective, if it counts them.
    pub finished_age: Option<Duration>,
}

/// What the probes say of one of the watchdog's peers.
#[derive(Clone, Copy, Debug, Default)]
pub struct PeerHealth {
    /// The time since a probe from the peer last arrived.
    pub silence: Duration,
    /// Whether the peer's last probe said that it still has ranks of this run.
    pub has_ranks: bool,
}

impl OfflineWatchdog {
    /// Returns why the node should end the run's ranks, if it should.
    pub fn judge(
        &self,
        without_controller: Duration,
        ranks: &[RankHealth],
        peer: impl Fn(&NodeName) -> PeerHealth,
    ) -> Option<Abandonment> {
        if ranks.is_empty() || without_controller < self.silent + FAILOVER_GRACE {
            return None;
        }
        let because = |reason| Abandonment { reason, lost: None, frozen: None };
        let is_moving =
            ranks.iter().all(|rank| rank.finished_age.is_some_and(|age| age < self.silent));
        let peers = || self.peers.iter().filter(|_| !is_moving).map(|name| (name, peer(name)));

        if let Some(RankHealth { rank, silence, .. }) =
            ranks.iter().find(|it| it.silence >= self.silent)
        {
            let reason = format!("rank {rank} was frozen for {}", Short(*silence));
            return Some(Abandonment { frozen: Some(*rank), ..because(reason) });
        }
        if let Some((name, health)) = peers().find(|(_, health)| health.silence >= self.silent) {
            let reason = format!("node {name} was silent for {}", Short(health.silence));
            return Some(Abandonment { lost: Some(name.clone()), ..because(reason) });
        }
        if let Some((name, _)) = peers().find(|(_, health)| !health.has_ranks) {
            return Some(because(format!("the ranks on node {name} were gone")));
        }
        // A collective in the background may stay open while others finish.
        let held_for = |it: &RankHealth| it.waited.min(it.finished_age.unwrap_or(Duration::MAX));
        let broken = ranks.iter().find(|it| it.has_failed || held_for(it) >= self.patience)?;
        Some(because(format!("the ring broke at rank {}", broken.rank)))
    }
}
