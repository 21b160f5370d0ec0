//! Chooses the nodes and ports of a job's next epoch: all its ranks or none.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::job::{Plan, Seat};
use crate::nodes::Nodes;
use crate::signal::Report;
use crate::{Job, Part, Rank, RunId};

pub(crate) struct Placer<'a> {
    pub nodes: &'a Nodes,
    pub other_jobs: &'a BTreeMap<RunId, Job>,
    pub now: Duration,
}

impl Placer<'_> {
    /// The plan for the epoch after the job's present one, or why there can be none yet.
    /// Ranks for which `survives` holds keep their process, if they can keep their place.
    pub fn plan(&self, job: &Job, survives: impl Fn(Rank) -> bool) -> Result<Plan, String> {
        let chosen = self.choose_nodes(job)?;
        let per_node = job.spec.ranks_per_node as usize;
        let same_size = chosen.len() * per_node == job.plan.seats.len();
        let launch = job.epoch.0 + 1;

        let hosts = chosen.iter().flat_map(|node| std::iter::repeat_n(node, per_node));
        let seats: Vec<Seat> = (0..)
            .map(Rank)
            .zip(hosts)
            .map(|(rank, node)| match job.plan.seats.get(rank.0 as usize) {
                Some(old)
                    if same_size
                        && old.node == node.name
                        && survives(rank)
                        && self.lives(job, rank, old) =>
                {
                    old.clone()
                }
                _ => Seat { node: node.name.clone(), incarnation: node.incarnation, launch },
            })
            .collect();

        // A head that survives still listens where it did.
        let (head_port, engine_port) = if seats[0].launch == launch {
            self.fresh_ports(job, chosen[0])?
        } else {
            (job.plan.head_port, job.plan.engine_port)
        };
        let head_address = chosen[0].address.clone();
        Ok(Plan {
            seats,
            head_address,
            head_port,
            engine_port,
            roster: Vec::new(),
            proven: job.plan.proven,
        })
    }

    fn lives(&self, job: &Job, rank: Rank, seat: &Seat) -> bool {
        let process = self.nodes.process(&seat.node, job.slot(Part::Rank(rank), seat));
        process.is_some_and(|process| process.is_alive())
    }

    fn choose_nodes(&self, job: &Job) -> Result<Vec<&Report>, String> {
        let usable = |report: &&Report| self.nodes.is_fresh(self.now, &report.name);
        let mut chosen: Vec<_> = self.nodes.reports().filter(usable).collect();
        chosen.sort_by_key(|report| {
            job.nodes().position(|node| *node == report.name).unwrap_or(usize::MAX)
        });
        let sizes = &job.spec.nodes;
        let Some(size) = sizes.iter().rfind(|size| **size as usize <= chosen.len()) else {
            return Err(format!("it needs {} nodes, and {} can take it", sizes[0], chosen.len()));
        };
        chosen.truncate(*size as usize);
        Ok(chosen)
    }

    fn fresh_ports(&self, job: &Job, head: &Report) -> Result<(u16, u16), String> {
        let is_taken = |port: u16| {
            let mut plans = self.other_jobs.values().chain([job]).map(|job| &job.plan);
            plans.any(|plan| plan.head_port == port || plan.engine_port == port)
        };
        let mut free = head.free_ports.iter().copied().filter(|port| !is_taken(*port));
        free.next().zip(free.next()).ok_or_else(|| format!("node {} has no free ports", head.name))
    }
}
