//! Faults of the network that no one line states.

use super::{Case, Depth, Judge};
use crate::explain::evidence::{Clue, Fact, Sighting, Topic, Weight};
use crate::explain::{Cause, Severity};

impl Judge {
    pub(super) fn transport_mismatch(&self) -> Option<Case> {
        let (sockets, rdma) = self.networks();
        let complaints = self.0.sightings(Clue::Of(Cause::TransportMismatch, Weight::Sure));
        // On one host, it is a second run with another setting.
        let is_apart = |a: &&Sighting| rdma.iter().all(|b| a.who.host != b.who.host);
        let is_mixed = !rdma.is_empty() && sockets.iter().any(is_apart);
        (is_mixed || !complaints.is_empty()).then_some(())?;
        // Who was offered type 4 and wanted 3 is on sockets.
        let on_sockets = complaints.iter().filter(|it| it.value == "4");
        let ranks = self.ranks(sockets.iter().chain(on_sockets).copied());
        let lines = complaints.into_iter().chain(sockets).chain(rdma.into_iter().take(2));
        Some(self.case(Cause::TransportMismatch, lines)?.blaming(ranks))
    }

    pub(super) fn socket_fallback(&self) -> Option<Case> {
        let refused = self.0.sightings(Clue::Of(Cause::RdmaDeviceUnavailable, Weight::Sure));
        let matters = self.spans_nodes() != Some(false) || !refused.is_empty();
        (matters && self.transport_mismatch().is_none()).then_some(())?;
        let case = self.case(Cause::SocketFallback, self.networks().0)?;
        Some(case.graded(Severity::Warning).blaming([]))
    }

    pub(super) fn missing_rdma(&self) -> Option<Case> {
        let (wishes, mut lacks) = (self.facts(Fact::WantsRdma), self.facts(Fact::FindsNoRdma));
        lacks.retain(|lack| wishes.iter().any(|it| it.who.host == lack.who.host));
        let matters = self.spans_nodes() != Some(false) || self.0.has_failed();
        (matters && !lacks.is_empty()).then_some(())?;
        let case = self.case(Cause::RdmaDeviceUnavailable, lacks.iter().chain(&wishes).copied())?;
        Some(case.blaming(self.ranks(lacks)))
    }

    /// Loopback or a bridge is fine for a job on one machine.
    pub(super) fn local_interface(&self) -> Option<Case> {
        let mut choices = self.facts(Fact::BindsLocally);
        let refusals = self.facts(Fact::CannotConnect);
        choices.retain(|it| !refusals.is_empty() || !self.was_survived(it));
        let ranks = self.ranks(choices.iter().copied());
        let depth = match self.spans_nodes() {
            _ if choices.is_empty() => return None,
            Some(true) if !refusals.is_empty() => Depth::Root,
            Some(true) => Depth::Symptom,
            None if !refusals.is_empty() => Depth::Symptom,
            _ => return None,
        };
        let case = self.case(Cause::WrongInterface, choices.into_iter().chain(refusals))?;
        Some(case.blaming(ranks).at(depth))
    }

    /// Traffic between GPUs is swallowed without an error, so the first collective hangs.
    pub(super) fn redirected_pcie(&self) -> Option<Case> {
        let (settings, uses) =
            (self.facts(Fact::RedirectsPeerToPeer), self.facts(Fact::UsesPeerToPeer));
        let timeouts = self.claims(Topic::TimedOut);
        let is_first = |it: &&Sighting| it.value.starts_with("1 ");
        let all_hang_at_once = timeouts.len() >= self.0.roster.world_size.max(2) as usize
            && timeouts.iter().all(is_first);
        if settings.is_empty() {
            let is_likely = all_hang_at_once && uses.iter().any(|it| it.text.contains("P2P"));
            let case = self.case(
                Cause::PcieAcsEnabled,
                uses.into_iter().chain(timeouts).filter(|_| is_likely),
            )?;
            return Some(case.blaming([]).at(Depth::Symptom));
        }
        let is_avoided = self.0.has(Fact::AvoidsPeerToPeer);
        let hangs = !uses.is_empty() && !self.0.has(Fact::Computes);
        let case = self.case(Cause::PcieAcsEnabled, settings.into_iter().chain(uses))?.blaming([]);
        Some(match hangs || is_avoided || all_hang_at_once {
            true => case.at(Depth::Symptom),
            false => case.graded(Severity::Warning),
        })
    }

    /// Those on sockets, and those on anything else.
    fn networks(&self) -> (Vec<&Sighting>, Vec<&Sighting>) {
        self.claims(Topic::Network).into_iter().partition(|it| it.value == "Socket")
    }

    fn spans_nodes(&self) -> Option<bool> {
        let roster = &self.0.roster;
        let writers = [
            self.0.sightings(Clue::Claim(Topic::Network)),
            self.facts(Fact::BindsLocally),
            self.facts(Fact::CannotConnect),
        ]
        .concat();
        let mut hosts = writers.iter().filter_map(|it| it.who.host);
        let first = hosts.next();
        if self.0.has(Fact::SpansNodes) || roster.hosts > 1 || hosts.any(|it| Some(it) != first) {
            return Some(true);
        }
        let sees_all = roster.hosts == 1 && roster.ranks().len() as u32 >= roster.world_size;
        (self.0.has(Fact::HasOneNode) || sees_all).then_some(false)
    }
}
