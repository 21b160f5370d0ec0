//! Finds faults of the network that no one line states.

use super::{Depth, Draft, Judge};
use crate::explain::evidence::{Clue, Fact, Hit, Topic, Weight};
use crate::explain::{Cause, Severity};

impl Judge {
    pub(super) fn transport_mismatch(&self) -> Option<Draft> {
        let (sockets, rdma) = self.networks();
        let complaints = self.0.hits(Clue::Of(Cause::TransportMismatch, Weight::Sure));
        // Sockets and RDMA on the same host mean a second run with another setting.
        let is_apart = |a: &&Hit| rdma.iter().all(|b| a.who.host != b.who.host);
        // Ranks that are mixed cannot compute together, so hosts that did were in separate jobs.
        let has_worked = self.0.has(Fact::Computes) && !self.0.has_failed();
        let is_mixed = !rdma.is_empty() && sockets.iter().any(is_apart) && !has_worked;
        (is_mixed || !complaints.is_empty()).then_some(())?;
        // A rank that was offered socket type 4 and wanted 3 is the one that uses sockets.
        let on_sockets = complaints.iter().filter(|it| it.value == "4");
        let ranks = self.ranks(sockets.iter().chain(on_sockets).copied());
        let lines = complaints.into_iter().chain(sockets).chain(rdma.into_iter().take(2));
        Some(self.draft(Cause::TransportMismatch, lines)?.blaming(ranks))
    }

    pub(super) fn socket_fallback(&self) -> Option<Draft> {
        let refused = self.facts(Fact::CannotOpenRdma);
        let matters = self.spans_nodes() != Some(false) || !refused.is_empty();
        (matters && self.transport_mismatch().is_none()).then_some(())?;
        let draft = self.draft(Cause::SocketFallback, self.networks().0)?;
        Some(draft.severity(Severity::Warning).blaming([]))
    }

    /// Finds a device that cannot be opened. NCCL skips it, which does no harm if it has others.
    pub(super) fn unopened_rdma(&self) -> Option<Draft> {
        let draft = self.draft(Cause::RdmaDeviceUnavailable, self.facts(Fact::CannotOpenRdma))?;
        let (sockets, rdma) = self.networks();
        if !sockets.is_empty() || self.0.has(Fact::FindsNoRdma) {
            Some(draft)
        } else if self.0.has(Fact::Computes) {
            None
        } else if rdma.is_empty() {
            Some(draft)
        } else {
            self.0.has_failed().then(|| draft.at(Depth::Ending))
        }
    }

    pub(super) fn missing_rdma(&self) -> Option<Draft> {
        let (requests, mut lacks) = (self.facts(Fact::WantsRdma), self.facts(Fact::FindsNoRdma));
        lacks.retain(|lack| requests.iter().any(|it| it.who.host == lack.who.host));
        // A plugin may have devices that NCCL itself does not find.
        let rdma = self.networks().1;
        lacks.retain(|lack| rdma.iter().all(|it| it.who.host != lack.who.host));
        let matters = self.spans_nodes() != Some(false) || self.0.has_failed();
        (matters && !lacks.is_empty()).then_some(())?;
        let draft =
            self.draft(Cause::RdmaDeviceUnavailable, lacks.iter().chain(&requests).copied())?;
        Some(draft.blaming(self.ranks(lacks)))
    }

    /// Finds ranks that listen on loopback or a bridge, which is only a fault across machines.
    pub(super) fn local_interface(&self) -> Option<Draft> {
        let mut choices = self.facts(Fact::BindsLocally);
        let mut refusals = self.facts(Fact::CannotConnect);
        refusals.retain(|it| !self.was_survived(it));
        choices.retain(|it| !refusals.is_empty() || !self.was_survived(it));
        let ranks = self.ranks(choices.iter().copied());
        let depth = match self.spans_nodes() {
            _ if choices.is_empty() => return None,
            Some(true) if !refusals.is_empty() => Depth::Root,
            Some(true) => Depth::Symptom,
            None if !refusals.is_empty() => Depth::Symptom,
            _ => return None,
        };
        let draft = self.draft(Cause::WrongInterface, choices.into_iter().chain(refusals))?;
        Some(draft.blaming(ranks).at(depth))
    }

    /// Finds ACS that swallows traffic between GPUs. It gives no error, so the first collective
    /// hangs.
    pub(super) fn redirected_pcie(&self) -> Option<Draft> {
        let (settings, uses) =
            (self.facts(Fact::RedirectsPeerToPeer), self.facts(Fact::UsesPeerToPeer));
        let timeouts = self.claims(Topic::TimedOut);
        let is_first = |it: &&Hit| it.value.starts_with("1 ");
        let all_hang_at_once = timeouts.len() >= self.0.rank_map.world_size.max(2) as usize
            && timeouts.iter().all(is_first);
        if settings.is_empty() {
            let is_likely = all_hang_at_once && uses.iter().any(|it| it.text.contains("P2P"));
            let hits = uses.into_iter().chain(timeouts).filter(|_| is_likely);
            return Some(self.draft(Cause::PcieAcsEnabled, hits)?.blaming([]).at(Depth::Symptom));
        }
        let is_avoided = self.0.has(Fact::AvoidsPeerToPeer);
        let hangs = !uses.is_empty() && !self.0.has(Fact::Computes);
        let draft =
            self.draft(Cause::PcieAcsEnabled, settings.into_iter().chain(uses))?.blaming([]);
        Some(match hangs || is_avoided || all_hang_at_once {
            true => draft.at(Depth::Symptom),
            false => draft.severity(Severity::Warning),
        })
    }

    /// The claims of ranks that use sockets, and of those that use any other network.
    fn networks(&self) -> (Vec<&Hit>, Vec<&Hit>) {
        self.claims(Topic::Network).into_iter().partition(|it| it.value == "Socket")
    }

    fn spans_nodes(&self) -> Option<bool> {
        let rank_map = &self.0.rank_map;
        let writers = [
            self.0.hits(Clue::Claim(Topic::Network)),
            self.facts(Fact::BindsLocally),
            self.facts(Fact::CannotConnect),
        ]
        .concat();
        let mut hosts = writers.iter().filter_map(|it| it.who.host);
        let first = hosts.next();
        if self.0.has(Fact::SpansNodes) || rank_map.hosts > 1 || hosts.any(|it| Some(it) != first) {
            return Some(true);
        }
        let sees_all = rank_map.hosts == 1 && rank_map.ranks().len() as u32 >= rank_map.world_size;
        (self.0.has(Fact::HasOneNode) || sees_all).then_some(false)
    }
}
