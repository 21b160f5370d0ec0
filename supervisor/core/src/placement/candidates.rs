//! Which nodes could take a job, best first, and what keeps the others from it.

use std::collections::BTreeMap;

use super::Placer;
use crate::job::Assignment;
use crate::nodes::MAX_SKEW;
use crate::signal::Report;
use crate::{Member, NodeName};

/// A node that could take the job.
#[derive(Clone)]
pub(super) struct Candidate<'a> {
    pub report: &'a Report,
    pub fitness: Fitness,
    /// The GPUs that the job's ranks would have there.
    pub gpus: Vec<String>,
}

/// How suitable a node is, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fitness {
    Fit,
    Spare,
    /// The node is in quarantine, cut off from several nodes, drained with the job still on it, or
    /// unable to start the job's gateway.
    LastResort,
}

impl<'a> Placer<'a> {
    pub(super) fn candidates(&self) -> (Vec<Candidate<'a>>, Vec<String>) {
        let mut tenants = BTreeMap::<&NodeName, Vec<&Assignment>>::new();
        for assigned in self.other_jobs.values().flat_map(|job| &job.plan.assignments) {
            tenants.entry(&assigned.node).or_default().push(assigned);
        }
        let tenants = |node| tenants.get(node).map_or(&[][..], Vec::as_slice);

        let (mut candidates, mut obstacles) = (Vec::new(), Vec::new());
        let pins = &self.job.spec.on;
        let unjoined = pins.iter().filter(|pin| self.nodes.members.get(pin).is_none());
        obstacles.extend(unjoined.map(|pin| format!("{pin} has not joined")));
        for member in self.nodes.members.iter() {
            if !pins.is_empty() && !pins.contains(&member.name) {
                continue;
            }
            match self.consider(member, tenants(&member.name)) {
                Ok(candidate) => candidates.push(candidate),
                Err(obstacle) => obstacles.push(format!("{} {obstacle}", member.name)),
            }
        }
        candidates.sort_by_cached_key(|Candidate { report, fitness, .. }| {
            let old_place = self.job.last_ring.iter().position(|node| *node == report.name);
            // A server's address should be on the machine where its user asked for it.
            let is_remote =
                self.job.spec.serve.is_some() && report.machine != self.job.origin.machine;
            let pin = pins.iter().position(|pin| *pin == report.name);
            (*fitness, old_place.unwrap_or(usize::MAX), pin, is_remote, tenants(&report.name).len())
        });
        (candidates, obstacles)
    }

    fn consider(&self, member: &Member, tenants: &[&Assignment]) -> Result<Candidate<'a>, String> {
        let (node, spec) = (&member.name, &self.job.spec);
        let own = self.job.plan.assignments.iter().find(|it| it.node == *node);
        // A node that already has the job stays a candidate until it is about to be declared lost.
        let is_heard = match own {
            Some(_) => self.nodes.silence(self.now, node) + MAX_SKEW < spec.timeouts.silent,
            None => self.nodes.is_fresh(self.now, node),
        };
        let report = self.nodes.report(node).filter(|_| is_heard).ok_or("is not heard")?;
        if let Some(pid) = report.unkillable {
            return Err(format!("is in quarantine, as even SIGKILL does not end its pid {pid}"));
        }
        if member.is_drained && own.is_none() {
            return Err("is drained".into());
        }
        self.nodes.software(node).check(spec)?;

        let needed = (spec.gpus_per_rank * spec.ranks_per_node) as usize;
        let is_free = |gpu: &&String| !tenants.iter().any(|it| it.gpus.contains(gpu));
        let mut gpus: Vec<_> = report.gpus.iter().filter(is_free).cloned().collect();
        if gpus.len() < needed {
            return Err(format!("has {} of the {needed} GPUs needed free", gpus.len()));
        }
        gpus.sort_by_key(|gpu| !own.is_some_and(|it| it.gpus.contains(gpu)));
        gpus.truncate(needed);

        // A larger job can keep such a node, and give its gateway to another.
        let lacks_gateway = spec.nodes[0] == 1 && self.job.avoids_as_head(node);
        let fitness = if member.is_drained || member.quarantine.is_some() || lacks_gateway {
            Fitness::LastResort
        } else if report.is_spare && spec.on.is_empty() && !self.job.last_ring.contains(node) {
            Fitness::Spare
        } else {
            Fitness::Fit
        };
        Ok(Candidate { report, fitness, gpus })
    }
}
