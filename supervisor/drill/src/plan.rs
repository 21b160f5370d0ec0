//! Turns a fault into deeds against this job, and says what the supervisor then owes.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fastrand::Rng;
use ringkeeper_core::spec::JobSpec;
use ringkeeper_proto::operator::{Job, Rank, Status};

use crate::Fault;
use crate::record::{Allowance, Blow, Target};
use crate::sabotage::{Cut, Deed, Link};
use ringkeeper_proto::is_errand;

/// A longer `timeouts.straggler` is not waited out.
const LONGEST_STRAGGLE: Duration = Duration::from_secs(10);
/// Longer than the leader's lease, and an election after it.
const ETCD_OUTAGE: Duration = Duration::from_secs(8);
/// What the supervisor allows a broken ring to show its cause, beyond `timeouts.silent`.
const BROKEN_RING_GRACE: Duration = Duration::from_millis(400);

pub(crate) struct Plan {
    pub target: Target,
    pub strikes: Vec<Strike>,
    pub hold: Hold,
    pub allowance: Allowance,
}

pub(crate) struct Strike {
    pub node: String,
    pub deed: Deed,
    /// Its time, and its culprits' host, are filled in once it has landed.
    pub owed: Option<Blow>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Hold {
    For(Duration),
    /// The job may have nowhere to go until the fault is over.
    UntilBlamed,
    UntilRecovered,
}

/// What is known when a fault is planned.
pub(crate) struct Scene<'a> {
    pub spec: &'a JobSpec,
    pub job: &'a Job,
    pub status: &'a Status,
    pub etcd: &'a [String],
    pub sees_progress: bool,
    pub saves_every: Option<Duration>,
}

/// The error says why the fault does not apply.
type Planned<T = Plan> = Result<T, String>;

impl Scene<'_> {
    pub fn plan(&self, fault: Fault, dice: &mut Rng) -> Planned {
        let (ranks, timeouts) = (&self.job.ranks, &self.spec.timeouts);
        let victim = dice.choice(ranks).ok_or("the job has no ranks")?;
        let (rank, pid) = (victim.rank, victim.pid.unwrap_or_default());
        let shortest = timeouts.silent.min(timeouts.collective);
        let ask = |request: &str| self.ask(victim, request);
        let kill = |victim, deed| fatal(victim, deed, &["rank-exited"], Duration::ZERO);
        Ok(match fault {
            Fault::Kill => kill(victim, Deed::Kill { pid }),
            Fault::Freeze => {
                // Its peers may be the first to run out of patience.
                let kinds = 1 + usize::from(timeouts.collective <= timeouts.silent);
                fatal(
                    victim,
                    Deed::Freeze { pid },
                    &["rank-frozen", "rank-stuck"][..kinds],
                    timeouts.silent,
                )
            }
            Fault::Pause => {
                harmless(target(victim), Deed::Freeze { pid }, shortest * dice.u32(20..=50) / 100)
            }
            Fault::Stuck => fatal(victim, ask("stuck")?, &["rank-stuck"], timeouts.collective),
            Fault::Slow => self.slow(victim, shortest),
            Fault::Mismatch => {
                let mut plan = fatal(victim, ask("mismatch")?, &["mismatch"], Duration::ZERO);
                // Of two, neither is the minority.
                if ranks.len() == 2 {
                    plan.allowance.suspects = self.nodes();
                }
                plan
            }
            Fault::LostNode => self.lose(&victim.node)?,
            Fault::LinkCut => self.cut(&victim.node, Cut::BothWays)?,
            Fault::OneWayCut => self.cut(&victim.node, Cut::Inbound)?,
            Fault::FlappingLink => {
                self.cut(&victim.node, Cut::Flapping { down: shortest / 8, up: shortest / 2 })?
            }
            Fault::WrongInterface => self.cut(&victim.node, Cut::RanksOnly)?,
            Fault::KillController => harmless(self.controller()?, Deed::KillController, shortest),
            Fault::KillGateway => {
                let pid = self.job.gateway_pid.ok_or("the job has no gateway")?;
                let gateway = Target { rank: None, pid: Some(pid), ..target(&ranks[0]) };
                let mut plan = harmless(gateway, Deed::Kill { pid }, shortest);
                plan.allowance.broken_streams = true;
                plan
            }
            Fault::EtcdDown => {
                require(!self.etcd.is_empty(), "the cluster does not use etcd")?;
                harmless(self.controller()?, Deed::CutEtcd { urls: self.etcd.into() }, ETCD_OUTAGE)
            }
            Fault::StoreDown => {
                let store = self.store()?;
                // Its saves follow its traffic, so their absence afterwards would prove nothing.
                require(
                    self.spec.serve.is_none(),
                    "a server need not save the drill's short requests",
                )?;
                let interval = self
                    .saves_every
                    .ok_or("it was not seen to save twice, so no save would fail")?;
                let node = Target { node: victim.node.clone(), ..Target::default() };
                harmless(node, Deed::HideStore { store }, 2 * interval.max(shortest))
            }
            Fault::CorruptCheckpoint => {
                kill(victim, Deed::Corrupt { rank, pid, store: self.store()? })
            }
            Fault::TwoAtOnce => {
                let others: Vec<_> = ranks.iter().filter(|it| it.rank != rank).collect();
                let second = dice.choice(others).ok_or("the job has only one rank")?;
                let mut plan = kill(victim, Deed::Kill { pid });
                plan.strikes.extend(
                    kill(second, Deed::Kill { pid: second.pid.unwrap_or_default() }).strikes,
                );
                plan
            }
            Fault::DuringRecovery => {
                require(
                    self.spec.restart_budget >= 2,
                    "`restart.budget` allows no two restarts in a row",
                )?;
                kill(victim, Deed::KillTwice { rank, pid })
            }
        })
    }

    fn ask(&self, victim: &Rank, request: &str) -> Planned<Deed> {
        let words: Vec<_> = self.spec.command.iter().filter_map(|it| it.literal()).collect();
        let is_stress =
            words.first().is_some_and(|it| Path::new(it).ends_with("ringkeeper-stress"));
        let obeys = is_stress && words.contains(&"--faults");
        require(obeys, "only `ringkeeper-stress --faults DIR` can be made to do that")?;
        require(self.job.ranks.len() > 1, "the job has only one rank")?;
        Ok(Deed::Ask {
            rank: victim.rank,
            pid: victim.pid.unwrap_or_default(),
            request: request.into(),
        })
    }

    fn slow(&self, victim: &Rank, shortest: Duration) -> Plan {
        let straggler = self.spec.timeouts.straggler;
        let Ok(deed) = self.ask(victim, &format!("slow {}", (shortest / 5).as_millis())) else {
            let deed = Deed::Throttle { pid: victim.pid.unwrap_or_default(), period: shortest / 5 };
            return harmless(target(victim), deed, (2 * shortest).min(straggler / 2));
        };
        if straggler > LONGEST_STRAGGLE || self.spec.evicts_stragglers {
            return harmless(target(victim), deed, (2 * shortest).min(straggler / 2));
        }
        // It is judged over a span of that length, which may have begun just before it slowed.
        let plan = fatal(victim, deed, &["straggler"], 2 * straggler);
        Plan { hold: Hold::UntilBlamed, allowance: Allowance::default(), ..plan }
    }

    fn lose(&self, node: &str) -> Planned {
        self.require_alone(|other| other.ranks.iter().any(|rank| rank.node == node))?;
        let gateway = self.job.gateway_pid.filter(|_| self.job.ranks[0].node == node);
        let pids = self.ranks_on(node).filter_map(|rank| rank.pid).chain(gateway).collect();
        let deed = Deed::LoseNode { node: node.into(), pids };
        Ok(self.against_node(node, deed, &["node-lost"], self.spec.timeouts.silent))
    }

    fn cut(&self, node: &str, cut: Cut) -> Planned {
        let (nodes, timeouts) = (self.nodes(), &self.spec.timeouts);
        require(nodes.len() > 1, "the job runs on one node, so it has no link")?;
        let address = |name: &str| {
            self.status.nodes.iter().find(|it| it.name == name)?.address.parse::<IpAddr>().ok()
        };
        let others = self.job.ranks.iter().filter(|rank| rank.node != node);
        let (near, far): (Vec<&Rank>, Vec<_>) =
            others.partition(|it| address(&it.node) == address(node));
        let mut far_addresses: Vec<_> = far.iter().filter_map(|rank| address(&rank.node)).collect();
        far_addresses.dedup();
        let deed = Deed::Cut(Link {
            node: node.into(),
            pids: self.ranks_on(node).filter_map(|rank| rank.pid).collect(),
            far_addresses,
            near_pids: near.iter().filter_map(|rank| rank.pid).collect(),
            cut,
        });

        if cut == Cut::RanksOnly {
            require(self.sees_progress, "the job shows no progress, so none could be missed")?;
            let within = timeouts.collective.max(timeouts.silent + BROKEN_RING_GRACE);
            let mut plan = self.against_node(node, deed, &["job-stalled", "rank-stuck"], within);
            plan.strikes[0].owed.iter_mut().for_each(|blow| blow.culprits.clear());
            plan.allowance.suspects.push(node.into());
            return Ok(plan);
        }
        // A node's probes speak for all its jobs.
        self.require_alone(|other| other.ranks.iter().any(|rank| rank.node == node))?;
        let mut plan = self.against_node(node, deed.clone(), &["link-down"], timeouts.silent);
        if let Cut::Flapping { down, up } = cut {
            plan = harmless(plan.target, deed, 4 * (down + up));
        } else if nodes.len() == 2 {
            plan.allowance.suspects = nodes;
        }
        Ok(plan)
    }

    fn against_node(
        &self,
        node: &str,
        deed: Deed,
        kinds: &[&'static str],
        within: Duration,
    ) -> Plan {
        let culprits = self.ranks_on(node).map(target).collect();
        let owed = Some(Blow { at: Duration::ZERO, within, kinds: kinds.into(), culprits });
        // The gateway lives on the first node, and moves if that is given up.
        let broken_streams = self.job.ranks[0].node == node;
        Plan {
            target: Target { node: node.into(), ..Target::default() },
            strikes: vec![Strike { node: node.into(), deed, owed }],
            hold: Hold::UntilBlamed,
            allowance: Allowance { restart: true, broken_streams, suspects: Vec::new() },
        }
    }

    fn controller(&self) -> Planned<Target> {
        self.require_alone(|_| true)?;
        let controller = self.status.controller.as_ref().ok_or("no controller answers")?;
        Ok(Target {
            node: controller.machine.clone(),
            pid: Some(controller.pid),
            ..Target::default()
        })
    }

    fn store(&self) -> Planned<PathBuf> {
        let job = self.status.jobs.iter().find(|it| it.run == self.job.run);
        require(
            job.is_some_and(|it| it.checkpoint.is_some()),
            "the job has reported no checkpoint",
        )?;
        let store = &self.spec.checkpoint_store;
        let folder = store.strip_prefix("file://").unwrap_or(store);
        require(
            folder.starts_with('/'),
            "its store is a bucket, which a drill does not tamper with",
        )?;
        Ok(folder.into())
    }

    fn require_alone(&self, would_suffer: impl Fn(&Job) -> bool) -> Planned<()> {
        let is_other = |it: &&Job| it.run != self.job.run && !is_errand(&it.name);
        match self
            .status
            .jobs
            .iter()
            .filter(is_other)
            .find(|it| !it.has_ended() && would_suffer(it))
        {
            Some(other) => Err(format!("it would touch the job {:?} too", other.name)),
            None => Ok(()),
        }
    }

    fn nodes(&self) -> Vec<String> {
        let mut nodes: Vec<_> = self.job.ranks.iter().map(|rank| rank.node.clone()).collect();
        nodes.sort();
        nodes.dedup();
        nodes
    }

    fn ranks_on(&self, node: &str) -> impl Iterator<Item = &Rank> {
        self.job.ranks.iter().filter(move |rank| rank.node == node)
    }
}

fn fatal(victim: &Rank, deed: Deed, kinds: &[&'static str], within: Duration) -> Plan {
    let owed =
        Blow { at: Duration::ZERO, within, kinds: kinds.into(), culprits: vec![target(victim)] };
    Plan {
        target: target(victim),
        strikes: vec![Strike { node: victim.node.clone(), deed, owed: Some(owed) }],
        hold: Hold::UntilRecovered,
        allowance: Allowance { restart: true, ..Allowance::default() },
    }
}

fn harmless(target: Target, deed: Deed, lasts: Duration) -> Plan {
    let strikes = vec![Strike { node: target.node.clone(), deed, owed: None }];
    Plan { target, strikes, hold: Hold::For(lasts), allowance: Allowance::default() }
}

fn target(rank: &Rank) -> Target {
    Target { rank: Some(rank.rank), node: rank.node.clone(), host: String::new(), pid: rank.pid }
}

fn require(holds: bool, otherwise: &str) -> Planned<()> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}
