//! Plans the faults of a storm, which hit Ringkeeper's own processes as well as the ranks.

use std::time::Duration;

use fastrand::Rng;
use ringkeeper_core::Kind;
use ringkeeper_proto::fault::daemon::Which;
use ringkeeper_proto::fault::fault_request::Injection;
use ringkeeper_proto::fault::{Daemon, Process};
use ringkeeper_proto::operator::Rank;
use strum::Display;

use super::{Comeback, Plan, Planned, Planner, fatal, harmless, target, whole_node};
use crate::Fault;
use crate::trial_record::{ExpectedVerdict, Target};

/// The faults of a storm. One that is listed twice comes twice as often.
pub(crate) const FAULTS: [Fault; 6] = {
    use Fault::*;
    [Kill, Freeze, Pause, TwoAtOnce, TwoAtOnce, TwoAtOnce]
};
/// The processes that a storm hits, weighted likewise.
const VICTIMS: [Victim; 7] = {
    use Victim::*;
    [Rank, Rank, Keeper, NodeDaemon, Controller, Gateway, GatewayKeeper]
};
/// What each half of a pair may be.
const PAIRED: [Fault; 5] = [Fault::Kill, Fault::Kill, Fault::Freeze, Fault::Freeze, Fault::Pause];
/// The times from the first half of a pair to the second.
const GAPS_MS: [u64; 4] = [0, 0, 20, 300];
/// How long a daemon that was killed may take to be started again and to report.
const DAEMON_RESTART: Duration = Duration::from_secs(2);

/// A kind of process that a storm hits.
#[derive(Clone, Copy, PartialEq, Display)]
#[strum(serialize_all = "kebab-case")]
enum Victim {
    Rank,
    Keeper,
    NodeDaemon,
    Controller,
    Gateway,
    GatewayKeeper,
}

/// A kill, freeze or pause of one process.
#[derive(Clone, Copy)]
struct Hit<'a> {
    fault: Fault,
    victim: Victim,
    /// The rank that is hit, or whose keeper or node daemon is.
    rank: &'a Rank,
}

impl Planner<'_> {
    /// Plans one of [`FAULTS`] against any of the job's and the supervisor's processes.
    pub fn plan_storm(&self, fault: Fault, rng: &mut Rng) -> Planned {
        let rank = rng.choice(&self.job.ranks).ok_or("the job has no ranks")?;
        let first = self.draw(fault, rank, rng);
        let mut plan = self.plan_hit(first, rng)?;
        if fault != Fault::TwoAtOnce {
            return Ok(plan);
        }
        // Faults on the same node have the most to do with each other.
        let rank = if rng.bool() { rank } else { rng.choice(&self.job.ranks).unwrap_or(rank) };
        let draws = std::iter::repeat_with(|| self.draw(fault, rank, rng));
        let second = { draws }.find(|it| self.can_pair(first, *it)).expect("the draws never end");
        let Plan { injections, tolerance, .. } = self.plan_hit(second, rng)?;
        let delay = Duration::from_millis(GAPS_MS[rng.usize(..GAPS_MS.len())]);
        plan.injections.extend(injections);
        plan.injections[1].delay = delay;
        plan.tolerance.restart |= tolerance.restart;
        plan.tolerance.broken_streams |= tolerance.broken_streams;
        plan.tolerance.delay += tolerance.delay;
        plan.tolerance.one_verdict = true;
        if let Some(rank) = forgotten_rank(first, second).or(forgotten_rank(second, first)) {
            plan.injections[0].permitted =
                Some(node_lost(vec![Target { pid: None, ..target(rank) }]));
        }
        Ok(plan)
    }

    fn draw<'a>(&self, fault: Fault, rank: &'a Rank, rng: &mut Rng) -> Hit<'a> {
        let applies = |victim: &&Victim| match victim {
            Victim::Rank | Victim::Keeper => true,
            Victim::NodeDaemon => self.require_own_node(&rank.node).is_ok(),
            Victim::Controller => self.controller().is_ok(),
            Victim::Gateway | Victim::GatewayKeeper => self.job.gateway_pid.is_some(),
        };
        let victims: Vec<_> = VICTIMS.iter().filter(applies).collect();
        let victim = *victims[rng.usize(..victims.len())];
        match fault {
            Fault::TwoAtOnce => Hit { fault: PAIRED[rng.usize(..PAIRED.len())], victim, rank },
            fault => Hit { fault, victim, rank },
        }
    }

    /// Whether two hits are on different processes, and leave a daemon to start the others.
    fn can_pair(&self, first: Hit, second: Hit) -> bool {
        let address = |name: &str| {
            self.status.nodes.iter().find(|node| node.name == name).map(|node| &node.address)
        };
        let is_only_node = |rank: &Rank| {
            let nodes = self.status.nodes.iter();
            nodes.filter(|node| Some(&node.address) == address(&rank.node)).count() == 1
        };
        match (first.victim, second.victim) {
            (Victim::Rank, Victim::Rank) | (Victim::Keeper, Victim::Keeper) => {
                first.rank.rank != second.rank.rank
            }
            (Victim::NodeDaemon, Victim::NodeDaemon) => first.rank.node != second.rank.node,
            (Victim::Controller, Victim::NodeDaemon) => self.can_pair(second, first),
            (Victim::NodeDaemon, Victim::Controller) => {
                (first.fault, second.fault) != (Fault::Kill, Fault::Kill)
                    || !is_only_node(first.rank)
            }
            (one, other) => one != other,
        }
    }

    fn plan_hit(&self, hit: Hit, rng: &mut Rng) -> Planned {
        let mut plan = match (hit.fault, hit.victim) {
            (Fault::Kill | Fault::Freeze, Victim::Rank) => {
                self.plan_against(hit.fault, hit.rank, rng)?
            }
            (Fault::Kill, Victim::Keeper) => {
                let (_, injection) = self.aim(hit)?;
                fatal(hit.rank, injection, &[Kind::RankExited], Duration::ZERO)
            }
            _ => self.plan_harmless_hit(hit, rng)?,
        };
        plan.injections[0].label = Some(format!("{} {}", hit.fault, hit.victim));
        Ok(plan)
    }

    /// Plans a hit that the ranks should outlive.
    fn plan_harmless_hit(&self, hit: Hit, rng: &mut Rng) -> Planned {
        let ((target, injection), silent) = (self.aim(hit)?, self.spec.timeouts.silent);
        let if_killed = |pid: Option<u32>| pid.filter(|_| hit.fault == Fault::Kill);
        let (daemon, gateway) = (if_killed(target.pid), if_killed(self.job.gateway_pid));
        let mut plan = match hit.fault {
            Fault::Kill => harmless(target, injection, Duration::ZERO),
            Fault::Freeze => harmless(target, injection, silent * rng.u32(120..=250) / 100),
            _ => self.pause(target, injection, rng),
        };
        let (planned, node) = (&mut plan.injections[0], &hit.rank.node);
        planned.comeback = match hit.victim {
            Victim::Rank | Victim::Keeper => None,
            Victim::NodeDaemon => Some(Comeback::Node { name: node.clone(), killed: daemon }),
            Victim::Controller => Some(Comeback::Leader),
            Victim::Gateway | Victim::GatewayKeeper => Some(Comeback::Gateway { killed: gateway }),
        };
        match hit.victim {
            Victim::Rank => {}
            Victim::Gateway => plan.tolerance.broken_streams = hit.fault != Fault::Pause,
            Victim::GatewayKeeper => plan.tolerance.broken_streams = hit.fault == Fault::Kill,
            // These carry the news of a rank's fault, and time it afresh when they are back.
            Victim::Keeper | Victim::NodeDaemon | Victim::Controller => {
                plan.tolerance.delay = planned.hold.duration().unwrap_or(silent) + DAEMON_RESTART
            }
        }
        // A silent node is lost unless a counter shows that the ring moves.
        if (hit.fault, hit.victim) == (Fault::Freeze, Victim::NodeDaemon) {
            planned.permitted = Some(node_lost(self.ranks_on(node).map(super::target).collect()));
            plan.tolerance.broken_streams = self.job.ranks[0].node == *node;
        }
        Ok(plan)
    }

    /// Where a hit lands, and the injection that carries it out.
    fn aim(&self, Hit { fault, victim, rank }: Hit) -> Planned<(Target, Injection)> {
        let process = |pid| match fault {
            Fault::Kill => Injection::Kill(Process { pid }),
            _ => Injection::Freeze(Process { pid }),
        };
        let daemon = |which| match fault {
            Fault::Kill => Injection::KillDaemon(Daemon { which: Some(which) }),
            _ => Injection::FreezeDaemon(Daemon { which: Some(which) }),
        };
        let gateway_pid = self.job.gateway_pid();
        Ok(match victim {
            Victim::Rank => (target(rank), process(rank.pid())),
            Victim::Keeper => (whole_node(&rank.node), daemon(Which::KeeperOf(rank.pid()))),
            Victim::NodeDaemon => {
                let node = self.status.nodes.iter().find(|node| node.name == rank.node);
                let target = Target { pid: node.map(|node| node.pid), ..whole_node(&rank.node) };
                (target, daemon(Which::Node(rank.node.clone())))
            }
            Victim::Controller => (self.controller()?, daemon(Which::Controller(true))),
            Victim::Gateway => (self.gateway()?, process(gateway_pid)),
            Victim::GatewayKeeper => {
                (whole_node(&self.gateway()?.node), daemon(Which::KeeperOf(gateway_pid)))
            }
        })
    }
}

/// The rank that a pair ends together with both processes that know of it. Its node then comes back
/// without it, just as after a power cut.
fn forgotten_rank<'a>(keeper: Hit<'a>, daemon: Hit) -> Option<&'a Rank> {
    let kills = |hit: Hit, victim| (hit.fault, hit.victim) == (Fault::Kill, victim);
    let kills_both = kills(keeper, Victim::Keeper) && kills(daemon, Victim::NodeDaemon);
    (kills_both && keeper.rank.node == daemon.rank.node).then_some(keeper.rank)
}

fn node_lost(culprits: Vec<Target>) -> ExpectedVerdict {
    let kinds = vec![Kind::NodeLost];
    ExpectedVerdict { at: Duration::ZERO, within: Duration::ZERO, kinds, culprits }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use ringkeeper_core::spec::{FileContext, JobFile};
    use ringkeeper_proto::operator::{Controller, Job, Node, Status};

    use super::*;

    /// Plans many pairs for a server of two ranks, each on a machine of its own.
    fn pairs(other_jobs: Vec<Job>) -> Vec<Plan> {
        let context =
            FileContext { path: "/job.toml".into(), vars: [].into(), checkpoints: "/".into() };
        let spec = &JobFile::parse("command = ['true']", &context).unwrap().spec;
        let rank = |rank| Rank { rank, node: format!("n{rank}"), ..Rank::default() };
        let node = |n| Node { name: format!("n{n}"), address: format!("::{n}"), ..Node::default() };
        let ranks = vec![rank(0), rank(1)];
        let job = &Job { run: 1, ranks, gateway_pid: Some(9), ..Job::default() };
        let (controller, nodes) = (Some(Controller::default()), vec![node(0), node(1)]);
        let status = &Status { controller, nodes, jobs: other_jobs };
        let planner =
            Planner { spec, job, status, etcd: &[], sees_progress: true, saves_every: None };
        let plan = |seed| planner.plan_storm(Fault::TwoAtOnce, &mut Rng::with_seed(seed)).unwrap();
        (0..2000).map(plan).collect()
    }

    fn labels(plan: &Plan) -> BTreeSet<&str> {
        plan.injections.iter().filter_map(|it| it.label.as_deref()).collect()
    }

    #[test]
    fn every_process_is_hit_in_every_way_and_only_the_end_of_a_rank_calls_for_a_restart() {
        let plans = pairs(Vec::new());
        let all: BTreeSet<_> = plans.iter().flat_map(labels).collect();
        assert_eq!(all.len(), 3 * 6);
        for plan in &plans {
            let (labels, fatal) = (labels(plan), ["kill rank", "freeze rank", "kill keeper"]);
            assert_eq!(plan.tolerance.restart, fatal.iter().any(|it| labels.contains(it)));
            assert_ne!(labels, ["kill controller", "kill node-daemon"].into());
        }
    }

    #[test]
    fn the_daemons_of_another_job_are_spared() {
        let ranks = vec![Rank { node: "n1".into(), ..Rank::default() }];
        let other = Job { run: 2, state: "running".into(), ranks, ..Job::default() };
        for planned in pairs(vec![other]).into_iter().flat_map(|plan| plan.injections) {
            let label = planned.label.unwrap();
            assert!(!label.ends_with("controller"));
            assert!(!label.ends_with("node-daemon") || planned.node == "n0");
        }
    }
}
