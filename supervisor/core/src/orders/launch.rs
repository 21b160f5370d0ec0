//! The processes that a job wants on a node, each with its command and environment.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::job::{Assignment, GatewayUrl};
use crate::nodes::Nodes;
use crate::signal::{Offer, Report};
use crate::spec::{JobSpec, Placeholder, Template, file_name};
use crate::{Epoch, Job, Outcome, Owner, Part, Phase, Rank, Slot, transport};

/// One process that should run. A node ends whatever it has no order for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    /// The identity of this launch.
    pub slot: Slot,
    /// The job's name, in a form that is safe as a file name.
    pub job: String,
    /// If set, the node ends the process gently within this time, and does not start it.
    pub stop_within: Option<Duration>,
    /// The program and its arguments. For the gateway, this is only the address to listen at.
    pub command: Vec<String>,
    /// The working directory.
    pub folder: String,
    /// The submitter's environment. `None` on other machines, where the node's own is used.
    pub inherited: Option<BTreeMap<String, String>>,
    /// The variables to set on top of the inherited environment.
    pub env: BTreeMap<String, String>,
    /// The foreground command that the process must not outlive, if that is on this machine.
    pub owner: Option<Owner>,
    /// For a rank, the ring to join.
    pub ring: Option<Ring>,
    /// The ports that the job has taken from those that nodes offered.
    pub ports: Vec<u16>,
    /// A port to watch. The node reports when the process listens on it.
    pub awaited_port: Option<u16>,
    /// A path that must also answer a GET on `awaited_port` with 200.
    pub awaited_path: Option<String>,
    /// Whether the process is a rank that outlives the restarts of the others.
    pub is_persistent: bool,
    /// Whether the job has given a token, reported a step or finished a collective in this epoch.
    pub has_made_progress: bool,
    /// The GPUs that the job has reserved on the node.
    pub gpus: Vec<String>,
    /// How many ranks the job has in this epoch.
    pub world_size: usize,
    /// Whether the ranks are on more than one node.
    pub spans_nodes: bool,
    /// The job's whole specification.
    pub spec: Arc<JobSpec>,
}

/// What a rank needs in order to join the ring of an epoch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ring {
    /// The epoch that the ring belongs to.
    pub epoch: Epoch,
    /// Every rank's offer, indexed by rank. Empty until all have made one.
    pub roster: Vec<Offer>,
    /// The transport that all ranks are to use.
    pub transport: String,
    /// The run's secret, from which the epoch's is to be derived.
    pub secret: [u8; 32],
}

/// The orders for one job on one node. They start only what `stored` wants. They already end what
/// `draft` has given up on, because ending a process must not wait for the store.
pub(super) fn launches(stored: &Job, draft: &Job, nodes: &Nodes, node: &Report) -> Vec<Launch> {
    let is_here = |it: &Assignment, slot| it.node == node.name && !nodes.has_forgotten(it, slot);
    let may_launch = !matches!(stored.phase, Phase::BackingOff(_) | Phase::Preparing);
    let builder = LaunchBuilder { job: stored, nodes, node };
    let mut launches = Vec::new();

    if stored.phase == Phase::Preparing
        && let Some(hook) = stored.hooks().find(|hook| *hook.node == node.name)
    {
        launches.push(builder.program(hook.slot, hook.command, builder.first_rank()));
    }
    for (rank, assigned) in stored.ranks() {
        let slot = stored.slot(Part::Rank(rank), assigned);
        let is_survivor = node.processes.contains_key(&slot);
        let is_replaced =
            !draft.open.is_empty() && draft.plan.assignments.get(rank.0 as usize) != Some(assigned);
        let is_due = may_launch && assigned.role <= stored.plan.stage;
        if is_here(assigned, slot) && (is_due || is_survivor) && !is_replaced {
            launches.push(builder.rank(slot, rank));
        }
    }
    if let Phase::Vacating(_) = stored.phase {
        for launch in launches.iter_mut().filter(|launch| !launch.is_persistent) {
            launch.stop_within = Some(stored.spec.timeouts.stop);
        }
    }
    if let Some(assigned) = &stored.gateway
        && let slot = stored.slot(Part::Gateway, assigned)
        && is_here(assigned, slot)
    {
        launches.extend(builder.gateway(slot));
    }

    if let Phase::Ending(outcome) | Phase::Ended(outcome) = &draft.phase {
        // After a fault there is nothing worth saving, and the ring may hang until it is killed.
        let failed = matches!(outcome, Outcome::Failed(_));
        let limit = if failed { Duration::from_secs(1) } else { Duration::MAX };
        let grace = draft.spec.timeouts.stop.min(limit);
        launches.iter_mut().for_each(|launch| launch.stop_within = Some(grace));
    }
    launches
}

/// Builds the launches of one job on one node.
struct LaunchBuilder<'a> {
    job: &'a Job,
    nodes: &'a Nodes,
    node: &'a Report,
}

impl LaunchBuilder<'_> {
    fn base(&self, slot: Slot) -> Launch {
        let Job { spec, origin, plan, .. } = self.job;
        Launch {
            slot,
            job: file_name(&spec.name),
            stop_within: None,
            command: Vec::new(),
            folder: spec.folder.clone(),
            inherited: (origin.machine == self.node.machine).then(|| origin.env.clone()),
            env: BTreeMap::new(),
            owner: origin.owner.clone().filter(|_| origin.machine == self.node.machine),
            ring: None,
            ports: plan.ports().collect(),
            awaited_port: None,
            awaited_path: None,
            is_persistent: false,
            has_made_progress: self.job.has_made_progress(),
            gpus: Vec::new(),
            world_size: plan.assignments.len(),
            spans_nodes: self.job.nodes().nth(1).is_some(),
            spec: spec.clone(),
        }
    }

    fn gateway(&self, slot: Slot) -> Option<Launch> {
        let mut listen = self.job.spec.serve.as_ref()?.listen;
        // A gateway that picked a free port keeps it when it restarts, so that its clients still
        // find it.
        if let (0, Some(GatewayUrl(last))) = (listen.port(), self.job.url) {
            listen.set_port(last.port());
        }
        Some(Launch { command: vec![listen.to_string()], folder: "/".into(), ..self.base(slot) })
    }

    fn program(&self, slot: Slot, command: &[Template], rank: Rank) -> Launch {
        let command = command.iter().map(|word| self.render(word, rank)).collect();
        Launch { command, env: self.env(&self.job.spec.env, rank), ..self.base(slot) }
    }

    fn rank(&self, slot: Slot, rank: Rank) -> Launch {
        let Job { spec, epoch, plan, origin, .. } = self.job;
        let assigned = self.assignment(rank);
        let role = spec.roles.get(assigned.role);
        let mut launch = self.program(slot, role.map_or(&spec.command, |it| &it.command), rank);
        launch.env.extend(role.map(|role| self.env(&role.env, rank)).unwrap_or_default());
        let identity = [
            ("RANK", rank.to_string()),
            ("WORLD_SIZE", self.value(Placeholder::WorldSize, rank)),
            ("LOCAL_RANK", (rank.0 % spec.ranks_per_node).to_string()),
            ("LOCAL_WORLD_SIZE", spec.ranks_per_node.to_string()),
            ("GROUP_RANK", self.value(Placeholder::NodeRank, rank)),
            ("MASTER_ADDR", plan.head_address.clone()),
            ("MASTER_PORT", self.value(Placeholder::HeadPort, rank)),
            ("RINGKEEPER_COLLECTIVE_TIMEOUT_MS", spec.timeouts.collective.as_millis().to_string()),
            ("RINGKEEPER_CHECKPOINT_STORE", spec.checkpoint_store.clone()),
        ];
        for (name, value) in identity {
            launch.env.entry(name.into()).or_insert(value);
        }
        if let Some(checkpoint) = self.job.checkpoint {
            launch.env.insert("RINGKEEPER_CHECKPOINT_STEP".into(), checkpoint.step.to_string());
        }
        if self.job.starts_offline() {
            launch.env.entry("HF_HUB_OFFLINE".into()).or_insert("1".into());
        }
        if !spec.is_plugin_off {
            // NCCL hides broadcasts from the plugin unless this is 0. All ranks must agree on it,
            // so it is not left to each node.
            const NAME: &str = "NCCL_ALLGATHERV_ENABLE";
            let value = origin.env.get(NAME).map_or("0", String::as_str);
            launch.env.entry(NAME.into()).or_insert(value.into());
        }
        if spec.gpus_per_rank > 0 {
            launch.env.insert("CUDA_VISIBLE_DEVICES".into(), assigned.gpus.join(","));
        }
        let ring = Ring {
            epoch: *epoch,
            roster: plan.roster.clone(),
            transport: transport::choose(&plan.roster).unwrap_or_default().into(),
            secret: origin.secret,
        };
        Launch {
            ring: Some(ring),
            awaited_port: self.job.awaited_port(assigned),
            awaited_path: role.and_then(|role| role.ready_path.clone()),
            is_persistent: spec.persists(assigned.role),
            gpus: assigned.gpus.clone(),
            ..launch
        }
    }

    fn assignment(&self, rank: Rank) -> &Assignment {
        &self.job.plan.assignments[rank.0 as usize]
    }

    fn env(&self, env: &BTreeMap<String, Template>, rank: Rank) -> BTreeMap<String, String> {
        env.iter().map(|(name, value)| (name.clone(), self.render(value, rank))).collect()
    }

    fn render(&self, template: &Template, rank: Rank) -> String {
        template.render(|placeholder| self.value(placeholder, rank))
    }

    fn endpoint(&self, assigned: &Assignment) -> Option<String> {
        let address = self.nodes.members.get(&assigned.node)?.address.parse().ok()?;
        Some(SocketAddr::new(address, assigned.port).to_string())
    }

    fn first_rank(&self) -> Rank {
        let first = self.job.ranks().find(|(_, assigned)| assigned.node == self.node.name);
        first.map_or(Rank(0), |(rank, _)| rank)
    }

    fn value(&self, placeholder: Placeholder, rank: Rank) -> String {
        let plan = &self.job.plan;
        match placeholder {
            Placeholder::Rank => rank.to_string(),
            Placeholder::NodeRank => {
                self.job.nodes().take_while(|it| **it != self.node.name).count().to_string()
            }
            Placeholder::Nodes => self.job.nodes().count().to_string(),
            Placeholder::WorldSize => plan.assignments.len().to_string(),
            Placeholder::HeadAddress => plan.head_address.clone(),
            Placeholder::HeadPort => {
                let of_group = plan.group_ports.get(&self.assignment(rank).role);
                of_group.unwrap_or(&plan.head_port).to_string()
            }
            Placeholder::EnginePort => plan.engine_port.to_string(),
            Placeholder::NodeAddress => self.node.address.clone(),
            Placeholder::Restarts => self.job.budget.total().to_string(),
            Placeholder::Local(local) => local.mark().into(),
            Placeholder::Port => self.assignment(rank).port.to_string(),
            Placeholder::Endpoints(role) => {
                let assignments = plan.assignments.iter().filter(|it| it.role == role);
                assignments.filter_map(|it| self.endpoint(it)).collect::<Vec<_>>().join(",")
            }
        }
    }
}
