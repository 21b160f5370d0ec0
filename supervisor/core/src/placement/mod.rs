//! Chooses the nodes, GPUs and ports of a job's next epoch: all its ranks or none.

mod candidates;
mod ring_order;
mod survivors;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use self::candidates::{Candidate, Fitness};
use self::ring_order::Arranger;
use crate::job::{Assignment, Plan};
use crate::nodes::Nodes;
use crate::signal::Report;
use crate::spec::RankPosition;
use crate::{Job, NodeName, Rank, RunId};

/// Places one job among the nodes and the other jobs.
pub(crate) struct Placer<'a> {
    pub job: &'a Job,
    pub nodes: &'a Nodes,
    pub other_jobs: &'a BTreeMap<RunId, Job>,
    pub now: Duration,
}

/// The nodes of a ring, in its order.
pub(crate) struct Selection<'a>(Vec<Candidate<'a>>);

impl Selection<'_> {
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// The first node, which has the gateway.
    pub fn head(&self) -> &NodeName {
        &self.0[0].report.name
    }

    /// Whether none of the nodes is a last resort, such as one that is drained or in quarantine.
    pub fn is_healthy(&self) -> bool {
        self.0.iter().all(|node| node.fitness != Fitness::LastResort)
    }
}

impl<'a> Placer<'a> {
    /// Chooses the largest ring of healthy nodes, or else the largest of any. The error says why
    /// there can be none.
    pub fn choose(&self) -> Result<Selection<'a>, String> {
        let spec = &self.job.spec;
        let (mut candidates, mut obstacles) = self.candidates();
        let cuts = self.nodes.cut_pairs(self.now, spec.timeouts.silent);
        if !self.nodes.members.are_a_mesh() {
            // Most links are not probed, and a node that has lost two has likely lost the rest.
            for Candidate { report, fitness, .. } in &mut candidates {
                if cuts.iter().filter(|(a, b)| [a, b].contains(&&report.name)).count() > 1 {
                    *fitness = Fitness::LastResort;
                }
            }
        }
        let arranger =
            Arranger { last_ring: &self.job.last_ring, cuts: &cuts, topology: spec.topology };
        for worst in [Fitness::Spare, Fitness::LastResort] {
            let sizes = spec.nodes.iter().rev().map(|size| *size as usize);
            for size in sizes.filter(|size| *size <= candidates.len()) {
                // A spare stands in for a node that the job has had, and never makes it larger.
                let may_use = |it: &&Candidate| {
                    it.fitness <= worst
                        && (it.fitness != Fitness::Spare || size <= self.job.peak_nodes)
                };
                let pool: Vec<_> = candidates.iter().filter(may_use).collect();
                let names: Vec<_> = pool.iter().map(|it| &it.report.name).collect();
                if let Some(mut order) = arranger.arrange(&names, size) {
                    // Turning a ring keeps every node's neighbours.
                    let head = order.iter().position(|it| !self.job.avoids_as_head(names[*it]));
                    order.rotate_left(head.unwrap_or(0));
                    return Ok(Selection(order.into_iter().map(|it| pool[it].clone()).collect()));
                }
            }
        }

        let spares =
            candidates.iter().filter(|it| it.fitness == Fitness::Spare && self.job.peak_nodes == 0);
        obstacles.extend(spares.map(|it| format!("{} is a spare", it.report.name)));
        obstacles.extend(cuts.iter().map(|(a, b)| format!("the link between {a} and {b} is down")));
        obstacles.truncate(8);
        let (needed, members) = (spec.nodes[0], self.nodes.members.iter().len());
        let needs = format!("it needs {needed} node{}", if needed == 1 { "" } else { "s" });
        Err(if obstacles.is_empty() {
            format!(
                "{needs}, and the cluster has {members} (see `supervisor invite` and --local-nodes)"
            )
        } else {
            format!("{needs}, but {}", obstacles.join("; "))
        })
    }

    /// The plan for the epoch after the job's present one. Only ranks for which `survives` holds
    /// may keep their process.
    pub fn plan(&self, choice: Selection, survives: impl Fn(Rank) -> bool) -> Result<Plan, String> {
        let Self { job, .. } = self;
        let launch = job.epoch.0 + 1;
        let plans = self.other_jobs.values().chain([self.job]).map(|job| &job.plan);
        let mut ports = Ports(plans.flat_map(Plan::ports).collect());

        let assign = |(RankPosition { role, node }, kept): (RankPosition, Option<&Assignment>)| {
            let Candidate { report, gpus, .. } = &choice.0[node];
            match kept {
                Some(kept) => Ok(kept.clone()),
                None => Ok(Assignment {
                    node: report.name.clone(),
                    incarnation: report.incarnation,
                    launch,
                    gpus: gpus.clone(),
                    role,
                    port: if job.spec.roles.is_empty() { 0 } else { ports.take(report)? },
                }),
            }
        };
        let positions = job.spec.positions(choice.size()).zip(self.survivors(&choice, survives));
        let assignments: Vec<_> = positions.map(assign).collect::<Result<_, String>>()?;

        // A head that survives still listens where it did.
        let head = choice.0[0].report;
        let (head_port, engine_port) = if assignments[0].launch == launch {
            (ports.take(head)?, ports.take(head)?)
        } else {
            (job.plan.head_port, job.plan.engine_port)
        };
        let mut group_ports = job.plan.group_ports.clone();
        let new_roles = assignments.iter().filter(|it| it.launch == launch).map(|it| it.role);
        for group in BTreeSet::from_iter(new_roles.filter(|role| job.spec.is_group(*role))) {
            group_ports.insert(group, ports.take(head)?);
        }
        let needs_hook =
            |it: &&Assignment| it.launch == launch && !job.spec.before_launch.is_empty();
        let pending_hooks =
            assignments.iter().filter(needs_hook).map(|it| it.node.clone()).collect();
        Ok(Plan {
            pending_hooks,
            assignments,
            head_address: head.address.clone(),
            head_port,
            engine_port,
            group_ports,
            ready_epoch: job.plan.ready_epoch,
            ..Plan::default()
        })
    }
}

/// The ports that are taken.
struct Ports(BTreeSet<u16>);

impl Ports {
    fn take(&mut self, node: &Report) -> Result<u16, String> {
        let free = node.free_ports.iter().copied().find(|port| self.0.insert(*port));
        free.ok_or_else(|| format!("node {} has no free ports", node.name))
    }
}
