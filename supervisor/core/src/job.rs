//! The stored state of one run. Orders to nodes follow from it alone.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{AddrParseError, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::nodes::Pair;
use crate::restart_budget::RestartBudget;
use crate::signal::{Checkpoint, Offer};
use crate::spec::{JobSpec, RoleNodes, Template, Topology};
use crate::start_phases::StartHistory;
use crate::{Epoch, Incident, NodeName, Part, Rank, RunId, Slot};

/// One run of a job, as it is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    /// The run's number.
    pub run: RunId,
    /// What the job file asks for.
    pub spec: Arc<JobSpec>,
    /// What the run inherits from its submitter. It may hold secrets, so it is emptied when the run
    /// ends.
    pub origin: Arc<Origin>,
    /// The present epoch. It is 0 until the run is first placed.
    pub epoch: Epoch,
    /// How far the present epoch has come.
    pub phase: Phase,
    pub(crate) plan: Plan,
    /// The nodes of the run's last ring, in order. Placement prefers them for the next.
    #[serde(rename = "homes")]
    pub(crate) last_ring: Vec<NodeName>,
    /// The most nodes that the run has had.
    #[serde(rename = "largest")]
    pub(crate) peak_nodes: usize,
    /// The last few links that failed under the run.
    pub(crate) cuts: Vec<Pair>,
    /// How long verdicts are suspended. A new controller counts from its own start.
    pub(crate) hold: Option<Duration>,
    pub(crate) gateway: Option<Assignment>,
    /// Where the run's gateway last listened.
    pub(crate) url: Option<GatewayUrl>,
    /// The node on which a gateway last stayed up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) gateway_node: Option<NodeName>,
    /// Set from the failure of a gateway until another listens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) gateway_outage: Option<GatewayOutage>,
    /// What a healthy engine answered to each of the gateway's test prompts. It is kept here, since
    /// a new gateway may meet an engine that is corrupt already.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) healthy_answers: BTreeMap<String, String>,
    /// The nodes on which `prepare` has succeeded.
    pub(crate) prepared: BTreeSet<NodeName>,
    /// The starts of the engine that have succeeded.
    #[serde(default)]
    pub(crate) starts: StartHistory,
    /// Whether the ranks use the SDK, so that survivors can re-form their ring in place.
    #[serde(rename = "cooperative")]
    pub(crate) uses_sdk: bool,
    #[serde(rename = "streak")]
    pub(crate) budget: RestartBudget,
    /// The incidents whose faults are being given time to clear.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) awaited: Vec<Incident>,
    /// The incidents from which the run is restarting.
    pub(crate) open: Vec<Incident>,
    /// The incidents after which the run has been up again, but has yet to make progress.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) resuming: Vec<Incident>,
    /// The last epoch that made progress, or 0 if none has.
    #[serde(default)]
    pub(crate) progress_epoch: Epoch,
    /// Whether the ranks have been busy for `timeouts.idle`, and have made no progress since.
    #[serde(default)]
    pub(crate) lacks_progress: bool,
    /// How long the last start took, from the launch of its ranks to their first progress.
    #[serde(default)]
    pub(crate) restart_time: Duration,
    /// The newest checkpoint as of the last change of epoch or phase. Ranks may know of later ones.
    pub(crate) checkpoint: Option<Checkpoint>,
}

/// What a run inherits from the command that submitted it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// The machine on which the command ran. `owner` and `env` apply only there.
    pub machine: String,
    /// The foreground command. `None` for a detached run.
    pub owner: Option<Owner>,
    /// The command's environment.
    pub env: BTreeMap<String, String>,
    /// The secret from which each epoch's ring secret is derived.
    pub secret: [u8; 32],
}

/// The foreground command that a run must not outlive.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    /// The kernel's boot id, since pids are reused after a reboot.
    pub boot_id: String,
    /// The command's process id.
    pub pid: u32,
    /// The command's start time in clock ticks since boot, which tells it from a later process with
    /// its pid.
    pub start_ticks: u64,
}

/// The phases of an epoch, in order. An epoch skips those that it does not need.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    /// The job cannot be placed, for this reason.
    Waiting(String),
    /// The job waits this long before it restarts.
    BackingOff(Duration),
    /// The `prepare` and `before_launch` commands are running.
    Preparing,
    /// Ranks start, form their ring and restore.
    Launching,
    /// The ranks are ready, and the gateway has yet to hear from their engine.
    AwaitingEngine,
    /// The job is up.
    Running,
    /// The ranks are being stopped gently so that the job can move, for this reason.
    Vacating(String),
    /// The run is over, and its processes are being ended.
    Ending(Outcome),
    /// The run is over, and its processes are gone.
    Ended(Outcome),
}

/// How a run ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// Every rank of the main role exited with code 0.
    Succeeded,
    /// Recovery was given up, for this reason.
    Failed(String),
    /// The run was stopped on request, for this reason.
    Stopped(String),
}

/// Every choice that one epoch needs. Its assignments never change: that takes a new epoch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Plan {
    /// Where each rank runs, indexed by rank.
    #[serde(rename = "seats")]
    pub assignments: Vec<Assignment>,
    pub head_address: String,
    pub head_port: u16,
    pub engine_port: u16,
    /// The `{head_port}` of each role that is a group, by the role's index.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub group_ports: BTreeMap<usize, u16>,
    /// Every rank's offer, once all have made one.
    pub roster: Vec<Offer>,
    /// The last epoch in which all ranks were ready. Ranks launched in it or before have been ready
    /// once.
    #[serde(rename = "proven")]
    pub ready_epoch: Epoch,
    /// The index of the role that is starting. Later roles wait for it.
    #[serde(default)]
    pub stage: usize,
    /// The nodes on which `before_launch` has yet to succeed.
    #[serde(default, rename = "unhooked")]
    pub pending_hooks: BTreeSet<NodeName>,
}

/// Where one process runs, and with which GPUs and port.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Assignment {
    pub node: NodeName,
    /// The node daemon that is to start the process. A later daemon may adopt it but must not start
    /// it again.
    pub incarnation: u64,
    pub launch: u64,
    /// The GPUs of all the job's ranks on that node, which no other job may have.
    pub gpus: Vec<String>,
    #[serde(default)]
    pub role: usize,
    /// The rank's `{port}`, in a job with roles.
    #[serde(default)]
    pub port: u16,
}

/// A time in which a run has no gateway. It is one incident, however many launches fail.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct GatewayOutage {
    pub incident: Incident,
    /// The newest launch whose failure has been recorded.
    pub launch: u64,
    /// How many gateways have ended without listening, on each node.
    pub failed_starts: BTreeMap<NodeName, u32>,
}

impl GatewayOutage {
    /// Whether gateways have failed to start on a node so often that another is worth trying.
    pub fn rules_out(&self, node: &NodeName) -> bool {
        const MAX_FAILED_STARTS: u32 = 3;
        self.failed_starts.get(node).is_some_and(|count| *count >= MAX_FAILED_STARTS)
    }
}

/// A gateway's address, which is reported, stored and shown as `http://ADDRESS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct GatewayUrl(pub SocketAddr);

impl TryFrom<String> for GatewayUrl {
    type Error = AddrParseError;

    fn try_from(url: String) -> Result<Self, AddrParseError> {
        url.trim_start_matches("http://").parse().map(Self)
    }
}

impl From<GatewayUrl> for String {
    fn from(url: GatewayUrl) -> Self {
        format!("http://{}", url.0)
    }
}

/// A command that must succeed on a node before ranks start there.
pub(crate) struct SetupHook<'a> {
    pub node: &'a NodeName,
    pub slot: Slot,
    /// The command's key in the job file.
    pub key: &'static str,
    pub command: &'a [Template],
}

impl Plan {
    /// The ports that the plan has taken from those that nodes offered.
    pub fn ports(&self) -> impl Iterator<Item = u16> {
        let own = self.assignments.iter().map(|it| it.port).filter(|port| *port != 0);
        let groups = self.group_ports.values().copied();
        [self.head_port, self.engine_port].into_iter().chain(own).chain(groups)
    }
}

impl Job {
    pub(crate) fn new(run: RunId, spec: JobSpec, origin: Origin) -> Self {
        Self {
            run,
            spec: Arc::new(spec),
            origin: Arc::new(origin),
            epoch: Epoch(0),
            phase: Phase::Waiting(String::new()),
            plan: Plan::default(),
            last_ring: Vec::new(),
            peak_nodes: 0,
            cuts: Vec::new(),
            hold: None,
            gateway: None,
            url: None,
            gateway_node: None,
            gateway_outage: None,
            healthy_answers: BTreeMap::new(),
            prepared: BTreeSet::new(),
            starts: StartHistory::default(),
            uses_sdk: false,
            budget: RestartBudget::default(),
            awaited: Vec::new(),
            open: Vec::new(),
            resuming: Vec::new(),
            progress_epoch: Epoch(0),
            lacks_progress: false,
            restart_time: Duration::ZERO,
            checkpoint: None,
        }
    }

    /// Whether the run is over and its processes are gone.
    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended(_))
    }

    pub(crate) fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Ending(_) | Phase::Ended(_))
    }

    /// Whether the present epoch has given a token, reported a step or finished a collective.
    pub(crate) fn has_made_progress(&self) -> bool {
        self.progress_epoch == self.epoch
    }

    /// How long after its start a fault that can clear restarts the job. No restart comes before
    /// the verdict, so a shorter time than `timeouts.silent` has no effect.
    pub(crate) fn patience(&self) -> Duration {
        self.spec.patience.map_or(Duration::ZERO, |it| it.given(self.restart_time))
    }

    /// Whether the job should not have `node` as its first, because its gateway has never been able
    /// to start there.
    pub(crate) fn avoids_as_head(&self, node: &NodeName) -> bool {
        self.gateway_node.as_ref().is_some_and(|last| last != node)
            && self.gateway_outage.as_ref().is_some_and(|outage| outage.rules_out(node))
    }

    pub(crate) fn persistent_ranks(&self) -> BTreeSet<Rank> {
        self.ranks().filter(|(_, it)| self.spec.persists(it.role)).map(|(rank, _)| rank).collect()
    }

    /// The ranks of the roles that run on every node but the first.
    pub(crate) fn worker_ranks(&self) -> BTreeSet<Rank> {
        let on = |it: &Assignment| Some(self.spec.roles.get(it.role)?.on);
        self.ranks().filter(|(_, it)| on(it) == Some(RoleNodes::Workers)).map(|it| it.0).collect()
    }

    pub(crate) fn slot(&self, part: Part, assigned: &Assignment) -> Slot {
        Slot { run: self.run, part, launch: assigned.launch }
    }

    pub(crate) fn ranks(&self) -> impl Iterator<Item = (Rank, &Assignment)> {
        (0..).map(Rank).zip(&self.plan.assignments)
    }

    /// The nodes that the ranks are assigned to, in ring order.
    pub(crate) fn nodes(&self) -> impl Iterator<Item = &NodeName> {
        self.last_ring.iter().take_while(|_| !self.plan.assignments.is_empty())
    }

    /// Whether the ranks on these two nodes talk to each other.
    pub(crate) fn needs_link(&self, a: &NodeName, b: &NodeName) -> bool {
        let place = |node| self.nodes().position(|other| other == node);
        place(a).zip(place(b)).is_some_and(|(a, b)| match self.spec.topology {
            Topology::Mesh => true,
            Topology::Ring => [1, self.nodes().count() - 1].contains(&a.abs_diff(b)),
        })
    }

    /// The next setup command on each node that has any left to run.
    pub(crate) fn hooks(&self) -> impl Iterator<Item = SetupHook<'_>> {
        self.nodes().filter_map(|node| {
            let spec = &self.spec;
            let (part, key, command) = if !spec.prepare.is_empty() && !self.prepared.contains(node)
            {
                (Part::Prepare, "prepare", &spec.prepare)
            } else if self.plan.pending_hooks.contains(node) {
                (Part::BeforeLaunch, "before_launch", &spec.before_launch)
            } else {
                return None;
            };
            let slot = Slot { run: self.run, part, launch: self.epoch.0 };
            Some(SetupHook { node, slot, key, command })
        })
    }

    /// The port on which a rank must listen to be ready, if its role says so.
    pub(crate) fn awaited_port(&self, assigned: &Assignment) -> Option<u16> {
        self.spec.roles.get(assigned.role)?.must_listen.then_some(assigned.port)
    }
}
