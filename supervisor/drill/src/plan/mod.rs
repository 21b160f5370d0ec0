//! Turns a fault into injections for this job, and says which verdicts must follow.

pub(crate) mod storm;

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use fastrand::Rng;
use ringkeeper_core::Kind;
use ringkeeper_core::spec::JobSpec;
use ringkeeper_proto::fault::cut_link::Cut;
use ringkeeper_proto::fault::fault_request::Injection;
use ringkeeper_proto::fault::{
    CorruptShard, CutEtcd, CutLink, Flapping, HideStore, KillTwice, Misbehave, Process, StopNode,
    Throttle,
};
use ringkeeper_proto::operator::{Job, Rank, Status};
use ringkeeper_proto::{is_system_job, millis};

use crate::Fault;
use crate::trial_record::{ExpectedVerdict, Target, Tolerance};

/// A longer `timeouts.straggler` is not waited out.
const MAX_STRAGGLER_TIMEOUT: Duration = Duration::from_secs(10);
/// This is longer than the leader's lease and an election after it.
const ETCD_OUTAGE: Duration = Duration::from_secs(8);
/// The time beyond `timeouts.silent` that the supervisor gives a broken ring to show its cause.
const BROKEN_RING_GRACE: Duration = Duration::from_millis(400);

/// The least time from a verdict to the restart in which a pause can surely be ended.
const MIN_WAIT: Duration = Duration::from_secs(3);

/// How one fault is injected, and what must follow.
pub(crate) struct Plan {
    pub target: Target,
    pub injections: Vec<PlannedInjection>,
    pub tolerance: Tolerance,
}

/// One injection on one node.
pub(crate) struct PlannedInjection {
    pub node: String,
    pub injection: Injection,
    /// What a storm does with this injection, such as "kill keeper".
    pub label: Option<String>,
    /// How long after the plan's first injection this one comes.
    pub delay: Duration,
    pub hold: Hold,
    /// A pause that lasts longer than this is no longer harmless.
    pub longest_pause: Option<Duration>,
    pub comeback: Option<Comeback>,
    /// The verdict that must follow. Its time and its culprits' host are filled in once the fault
    /// has taken effect.
    pub expected: Option<ExpectedVerdict>,
    /// A verdict that may follow, and is filled in likewise.
    pub permitted: Option<ExpectedVerdict>,
}

/// What a fault that restarts nothing takes away, and must come back. A process that was killed
/// must come back with another pid.
#[derive(Clone, PartialEq)]
pub(crate) enum Comeback {
    Leader,
    Node { name: String, killed: Option<u32> },
    Gateway { killed: Option<u32> },
    Saves,
}

/// How long a fault is held before it is undone.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Hold {
    For(Duration),
    /// Until the verdict, since the job may have nowhere to go while the fault lasts.
    UntilBlamed,
    UntilRecovered,
    /// Until the verdict, so that it clears within the job's `restart.patience`.
    WithinPatience,
}

impl Hold {
    /// How long the fault is held, if its node times that.
    pub fn duration(self) -> Option<Duration> {
        if let Self::For(duration) = self { Some(duration) } else { None }
    }
}

impl Plan {
    fn held(mut self, hold: Hold) -> Self {
        self.injections[0].hold = hold;
        self
    }

    fn awaiting(mut self, comeback: Comeback) -> Self {
        self.injections[0].comeback = Some(comeback);
        self
    }
}

/// Plans a fault from what is known of the job and the cluster.
pub(crate) struct Planner<'a> {
    pub spec: &'a JobSpec,
    pub job: &'a Job,
    pub status: &'a Status,
    pub etcd: &'a [String],
    pub sees_progress: bool,
    pub saves_every: Option<Duration>,
}

/// A plan or a part of one. The error says why the fault does not apply.
type Planned<T = Plan> = Result<T, String>;

impl Planner<'_> {
    pub fn plan(&self, fault: Fault, rng: &mut Rng) -> Planned {
        self.plan_against(fault, rng.choice(&self.job.ranks).ok_or("the job has no ranks")?, rng)
    }

    fn plan_against(&self, fault: Fault, victim: &Rank, rng: &mut Rng) -> Planned {
        let (ranks, timeouts) = (&self.job.ranks, &self.spec.timeouts);
        let (rank, pid) = (victim.rank, victim.pid());
        let shortest = timeouts.silent.min(timeouts.collective);
        let ask = |request: &str| self.misbehave(victim, request);
        let exits =
            |victim, injection| fatal(victim, injection, &[Kind::RankExited], Duration::ZERO);
        let (kill, freeze) =
            (|pid| Injection::Kill(Process { pid }), Injection::Freeze(Process { pid }));
        Ok(match fault {
            Fault::Kill => exits(victim, kill(pid)),
            Fault::Freeze if timeouts.collective > timeouts.silent => {
                fatal(victim, freeze, &[Kind::RankFrozen], timeouts.silent)
            }
            // The rank's peers may be the first to reach their timeout.
            Fault::Freeze => {
                fatal(victim, freeze, &[Kind::RankFrozen, Kind::RankStuck], timeouts.silent)
            }
            Fault::Pause if self.outwaits_verdicts() => {
                let plan = fatal(victim, freeze, &[Kind::RankFrozen], timeouts.silent);
                Plan { tolerance: Tolerance::default(), ..plan }.held(Hold::WithinPatience)
            }
            Fault::Pause => self.pause(target(victim), freeze, rng),
            Fault::Stuck => fatal(victim, ask("stuck")?, &[Kind::RankStuck], timeouts.collective),
            Fault::Slow => self.slow(victim, shortest),
            Fault::Mismatch => {
                let mut plan = fatal(victim, ask("mismatch")?, &[Kind::Mismatch], Duration::ZERO);
                // Of two ranks, neither is the minority.
                if ranks.len() == 2 {
                    plan.tolerance.suspects = self.nodes();
                }
                plan
            }
            Fault::LostNode => self.lose_node(&victim.node)?,
            Fault::LinkCut => self.cut(&victim.node, Cut::BothWays(true))?,
            Fault::OneWayCut => self.cut(&victim.node, Cut::Inbound(true))?,
            Fault::FlappingLink => {
                let flapping =
                    Flapping { down_ms: millis(shortest / 8), up_ms: millis(shortest / 2) };
                self.cut(&victim.node, Cut::Flapping(flapping))?
            }
            Fault::WrongInterface => self.cut(&victim.node, Cut::RanksOnly(true))?,
            Fault::KillController => {
                harmless(self.controller()?, Injection::KillController(true), shortest)
                    .awaiting(Comeback::Leader)
            }
            Fault::KillGateway => {
                let mut plan = harmless(self.gateway()?, kill(self.job.gateway_pid()), shortest);
                plan.tolerance.broken_streams = true;
                plan.awaiting(Comeback::Gateway { killed: self.job.gateway_pid })
            }
            Fault::EtcdDown => {
                require(!self.etcd.is_empty(), "the cluster does not use etcd")?;
                let injection = Injection::CutEtcd(CutEtcd { urls: self.etcd.into() });
                harmless(self.controller()?, injection, ETCD_OUTAGE).awaiting(Comeback::Leader)
            }
            Fault::StoreDown => {
                let store = self.store()?;
                // A server's saves follow its traffic, so their absence would prove nothing.
                let is_batch = self.spec.serve.is_none();
                require(is_batch, "a server need not save the drill's short requests")?;
                let interval = self
                    .saves_every
                    .ok_or("it was not seen to save twice, so no save would fail")?;
                let injection = Injection::HideStore(HideStore { store });
                harmless(whole_node(&victim.node), injection, 2 * interval.max(shortest))
                    .awaiting(Comeback::Saves)
            }
            Fault::CorruptCheckpoint => {
                let store = self.store()?;
                exits(victim, Injection::CorruptShard(CorruptShard { rank, pid, store }))
            }
            Fault::TwoAtOnce => {
                let others: Vec<_> = ranks.iter().filter(|it| it.rank != rank).collect();
                let second = rng.choice(others).ok_or("the job has only one rank")?;
                let mut plan = exits(victim, kill(pid));
                plan.injections.extend(exits(second, kill(second.pid())).injections);
                plan
            }
            Fault::DuringRecovery => {
                let may_restart_twice = self.spec.restart_budget >= 2;
                require(may_restart_twice, "`restart.budget` allows no two restarts in a row")?;
                exits(victim, Injection::KillTwice(KillTwice { rank, pid }))
            }
        })
    }

    /// Whether the job names a frozen rank well before it restarts.
    fn outwaits_verdicts(&self) -> bool {
        let timeouts = &self.spec.timeouts;
        Duration::from_millis(self.job.patience_ms) >= timeouts.silent + MIN_WAIT
            && timeouts.collective > timeouts.silent
    }

    fn pause(&self, target: Target, freeze: Injection, rng: &mut Rng) -> Plan {
        let shortest = self.spec.timeouts.silent.min(self.spec.timeouts.collective);
        let mut plan = harmless(target, freeze, shortest * rng.u32(20..=50) / 100);
        plan.injections[0].longest_pause = Some(shortest * 3 / 4);
        plan
    }

    fn misbehave(&self, victim: &Rank, request: &str) -> Planned<Injection> {
        let words: Vec<_> = self.spec.command.iter().filter_map(|it| it.literal()).collect();
        let is_stress =
            words.first().is_some_and(|it| Path::new(it).ends_with("ringkeeper-stress"));
        let obeys = is_stress && words.contains(&"--faults");
        require(obeys, "only `ringkeeper-stress --faults DIR` can be made to do that")?;
        require(self.job.ranks.len() > 1, "the job has only one rank")?;
        let (rank, pid) = (victim.rank, victim.pid());
        Ok(Injection::Misbehave(Misbehave { rank, pid, request: request.into() }))
    }

    fn slow(&self, victim: &Rank, shortest: Duration) -> Plan {
        let (straggler, period_ms) = (self.spec.timeouts.straggler, millis(shortest / 5));
        let brief = (2 * shortest).min(straggler / 2);
        let Ok(injection) = self.misbehave(victim, &format!("slow {period_ms}")) else {
            let injection = Injection::Throttle(Throttle { pid: victim.pid(), period_ms });
            return harmless(target(victim), injection, brief);
        };
        if straggler > MAX_STRAGGLER_TIMEOUT || self.spec.evicts_stragglers {
            return harmless(target(victim), injection, brief);
        }
        // A rank is judged over spans of that length, and one may have begun just before it slowed.
        let plan = fatal(victim, injection, &[Kind::Straggler], 2 * straggler);
        Plan { tolerance: Tolerance::default(), ..plan }.held(Hold::UntilBlamed)
    }

    fn lose_node(&self, node: &str) -> Planned {
        self.require_own_node(node)?;
        let gateway = self.job.gateway_pid.filter(|_| self.job.ranks[0].node == node);
        let pids = self.ranks_on(node).filter_map(|rank| rank.pid).chain(gateway).collect();
        let injection = Injection::StopNode(StopNode { node: node.into(), pids });
        Ok(self.against_node(node, injection, &[Kind::NodeLost], self.spec.timeouts.silent))
    }

    fn cut(&self, node: &str, cut: Cut) -> Planned {
        let (nodes, timeouts) = (self.nodes(), &self.spec.timeouts);
        require(nodes.len() > 1, "the job runs on one node, so it has no link")?;
        let address =
            |name: &str| Some(&self.status.nodes.iter().find(|it| it.name == name)?.address);
        let others = self.job.ranks.iter().filter(|rank| rank.node != node);
        let (near, far): (Vec<&Rank>, Vec<_>) =
            others.partition(|it| address(&it.node) == address(node));
        let far: BTreeSet<_> = far.iter().filter_map(|rank| address(&rank.node)).collect();
        let injection = Injection::CutLink(CutLink {
            node: node.into(),
            pids: self.ranks_on(node).filter_map(|rank| rank.pid).collect(),
            far_addresses: far.into_iter().cloned().collect(),
            near_pids: near.iter().filter_map(|rank| rank.pid).collect(),
            cut: Some(cut),
        });

        if let Cut::RanksOnly(_) = cut {
            require(self.sees_progress, "the job shows no progress, so none could be missed")?;
            let within = timeouts.collective.max(timeouts.silent + BROKEN_RING_GRACE);
            let mut plan =
                self.against_node(node, injection, &[Kind::JobStalled, Kind::RankStuck], within);
            plan.injections[0].expected.iter_mut().for_each(|verdict| verdict.culprits.clear());
            plan.tolerance.suspects.push(node.into());
            return Ok(plan);
        }
        // A node's probes serve all its jobs, so cutting them would restart those too.
        self.require_own_node(node)?;
        let mut plan =
            self.against_node(node, injection.clone(), &[Kind::LinkDown], timeouts.silent);
        if let Cut::Flapping(Flapping { down_ms, up_ms }) = cut {
            plan = harmless(plan.target, injection, 4 * Duration::from_millis(down_ms + up_ms));
        } else if nodes.len() == 2 {
            plan.tolerance.suspects = nodes;
        }
        Ok(plan)
    }

    /// A plan that hits a whole node, so that all its ranks are culprits.
    fn against_node(&self, node: &str, it: Injection, kinds: &[Kind], within: Duration) -> Plan {
        let culprits = self.ranks_on(node).map(target).collect();
        let mut plan = expecting(whole_node(node), it, kinds, within, culprits);
        // The gateway lives on the first node, and moves if that is given up.
        plan.tolerance.broken_streams = self.job.ranks[0].node == node;
        plan.held(Hold::UntilBlamed)
    }

    fn controller(&self) -> Planned<Target> {
        self.require_alone(|_| true)?;
        let controller = self.status.controller.as_ref().ok_or("no controller answers")?;
        Ok(Target { pid: Some(controller.pid), ..whole_node(&controller.machine) })
    }

    fn gateway(&self) -> Planned<Target> {
        let pid = self.job.gateway_pid.ok_or("the job has no gateway")?;
        Ok(Target { pid: Some(pid), ..whole_node(&self.job.ranks[0].node) })
    }

    /// The folder of the job's checkpoint store.
    fn store(&self) -> Planned<String> {
        let job = self.status.jobs.iter().find(|it| it.run == self.job.run);
        job.and_then(|it| it.checkpoint.as_ref()).ok_or("the job has reported no checkpoint")?;
        let store = &self.spec.checkpoint_store;
        let folder = store.strip_prefix("file://").unwrap_or(store);
        let is_folder = folder.starts_with('/');
        require(is_folder, "its store is a bucket, which a drill does not tamper with")?;
        Ok(folder.into())
    }

    /// Refuses the fault if it would touch another live job.
    fn require_alone(&self, would_suffer: impl Fn(&Job) -> bool) -> Planned<()> {
        let is_other = |it: &&Job| it.run != self.job.run && !is_system_job(&it.name);
        let mut others = self.status.jobs.iter().filter(is_other);
        match others.find(|it| !it.has_ended() && would_suffer(it)) {
            Some(other) => Err(format!("it would touch the job {:?} too", other.name)),
            None => Ok(()),
        }
    }

    fn require_own_node(&self, node: &str) -> Planned<()> {
        self.require_alone(|other| other.ranks.iter().any(|rank| rank.node == node))
    }

    fn nodes(&self) -> Vec<String> {
        let nodes: BTreeSet<_> = self.job.ranks.iter().map(|rank| &rank.node).collect();
        nodes.into_iter().cloned().collect()
    }

    fn ranks_on(&self, node: &str) -> impl Iterator<Item = &Rank> {
        self.job.ranks.iter().filter(move |rank| rank.node == node)
    }
}

/// A plan that must end in a verdict on `victim`.
fn fatal(victim: &Rank, injection: Injection, kinds: &[Kind], within: Duration) -> Plan {
    expecting(target(victim), injection, kinds, within, vec![target(victim)])
}

/// A plan that must end in a verdict on `culprits`, and may restart the job.
fn expecting(
    target: Target,
    injection: Injection,
    kinds: &[Kind],
    within: Duration,
    culprits: Vec<Target>,
) -> Plan {
    let verdict = ExpectedVerdict { at: Duration::ZERO, within, kinds: kinds.into(), culprits };
    let mut plan = harmless(target, injection, Duration::ZERO);
    (plan.injections[0].expected, plan.tolerance.restart) = (Some(verdict), true);
    plan.held(Hold::UntilRecovered)
}

/// A plan that must restart nothing.
fn harmless(target: Target, injection: Injection, duration: Duration) -> Plan {
    let planned = PlannedInjection {
        node: target.node.clone(),
        injection,
        label: None,
        delay: Duration::ZERO,
        hold: Hold::For(duration),
        longest_pause: None,
        comeback: None,
        expected: None,
        permitted: None,
    };
    Plan { target, injections: vec![planned], tolerance: Tolerance::default() }
}

fn target(rank: &Rank) -> Target {
    Target { rank: Some(rank.rank), node: rank.node.clone(), host: String::new(), pid: rank.pid }
}

fn whole_node(node: &str) -> Target {
    Target { node: node.into(), ..Target::default() }
}

fn require(holds: bool, otherwise: &str) -> Planned<()> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}
