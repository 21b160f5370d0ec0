//! A model of the store and its election, which guarantees no more than the real ones do.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use ringkeeper_core::{Commit, Incident, StoredState};

use super::{Leader, Machine};
use crate::env::{Env, Event, LeaderEvent};
use crate::{Plane, Sabotage, ms};

const LEASE: Duration = ms(2500);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CommitId {
    pub term: u64,
    pub serial: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Reply {
    /// The store has accepted or refused the commit.
    Answered,
    Failed,
}

pub(crate) struct Store {
    pub candidates: usize,
    pub state: StoredState,
    pub incidents: BTreeMap<u64, Incident>,
    pub down_until: Duration,
    pub fence: CommitId,
    pub commits: usize,
    /// The last serial taken in each term.
    taken: BTreeMap<u64, u64>,
    /// The machine that won the last election, and when its lease runs out.
    lease: (usize, Duration),
}

impl Store {
    pub fn new(candidates: usize) -> Self {
        Self {
            candidates,
            state: StoredState::default(),
            incidents: BTreeMap::new(),
            down_until: Duration::ZERO,
            fence: CommitId::default(),
            commits: 0,
            taken: BTreeMap::new(),
            lease: (0, Duration::ZERO),
        }
    }

    pub fn has_job(&self, name: &str) -> bool {
        self.state.jobs.values().any(|job| job.spec.name == name)
    }

    pub fn has_taken(&self, commit_id: CommitId) -> bool {
        self.taken.get(&commit_id.term) == Some(&commit_id.serial)
    }

    /// Whether a machine reaches the store. etcd has a member beside each candidate, and serves the
    /// machines that reach most of them.
    pub fn serves(&self, env: &Env, machine: usize) -> bool {
        let reached = (0..self.candidates).filter(|it| env.connects(Plane::Control, machine, *it));
        env.now >= self.down_until && 2 * reached.count() > self.candidates
    }

    /// Decides whether and when a commit lands, and schedules that and its reply.
    pub fn send(&self, env: &mut Env, from: usize, commit_id: CommitId, commit: Rc<Commit>) {
        let usual = env.rng.up_to(env.conditions.commit_latency);
        let (lands, replies, reply) = if !self.serves(env, from) {
            (None, env.rng.up_to(ms(1000)), Reply::Failed)
        } else if env.rng.percent(env.conditions.commit_trouble) {
            let long = env.rng.up_to(ms(2000));
            env.rng.one_of([
                (Some(long), long, Reply::Answered),
                (Some(usual), usual + long, Reply::Answered),
                (None, usual, Reply::Failed),
                (Some(usual), usual + long, Reply::Failed),
                (Some(usual + long), usual, Reply::Failed),
            ])
        } else {
            (Some(usual), usual, Reply::Answered)
        };
        if let Some(lands) = lands {
            env.after(lands, Event::Land(commit_id, commit));
        }
        env.after(replies, Event::Leader { term: commit_id.term, news: LeaderEvent::Reply(reply) });
    }

    pub fn take(&mut self, env: &mut Env, commit_id: CommitId, commit: &Commit) {
        if commit_id < self.fence && !env.is_sabotaged(Sabotage::NoFence) {
            return env
                .log(format_args!("the store refuses a late commit of term {}", commit_id.term));
        }
        self.fence = self.fence.max(commit_id);
        self.commits += 1;
        self.taken.insert(commit_id.term, commit_id.serial);
        for job in &commit.jobs {
            let layout = env.checker.on_stored(env.now, commit_id, job);
            let nodes: Vec<_> = layout.iter().map(|node| &node.0).collect();
            env.log(format_args!(
                "stored run {} epoch {} {:?} on {nodes:?}",
                job.run, job.epoch, job.phase
            ));
            self.state.jobs.insert(job.run, job.clone());
        }
        for incident in &commit.incidents {
            let Incident { id, run, kind, evidence, action, .. } = incident;
            if incident.recovered_at.is_none() {
                env.log(format_args!(
                    "stored incident {id} of run {run}, {kind}: {evidence:?} -> {action}"
                ));
            }
            env.checker.on_incident(self.incidents.get(id), incident);
            self.state.last_incident = self.state.last_incident.max(*id);
            self.incidents.insert(*id, incident.clone());
        }
        for member in commit.members.iter().filter(|member| member.quarantine.is_some()) {
            env.log(format_args!("stored {} in quarantine", member.name));
            env.checker.count("node quarantined");
        }
        self.state.jobs.retain(|run, _| !commit.forgotten.contains(run));
        self.state.members.extend(commit.members.iter().map(|it| (it.name.clone(), it.clone())));
        self.state.members.retain(|name, _| !commit.departed.contains(name));
    }

    /// Tells the controllers of the current term. Where only one machine can lead, the others need
    /// no store for that.
    pub fn announce_term(&self, env: &Env, machines: &mut [Machine]) {
        for machine in machines.iter_mut().filter(|machine| machine.runs_controller(env.now)) {
            if self.candidates == 1 || self.serves(env, machine.id) {
                machine.known_term = self.fence.term;
            }
        }
    }

    /// Elects a leader if one is needed. One that cannot reach the store goes on until it learns of
    /// another term.
    pub fn hold_election(
        &mut self,
        env: &mut Env,
        machines: &[Machine],
        leaders: &mut Vec<Leader>,
    ) {
        let is_in_touch = |machine: usize| {
            machines[machine].runs_controller(env.now) && self.serves(env, machine)
        };
        leaders.retain(|leader| leader.term == self.fence.term || !is_in_touch(leader.machine));
        let (holder, expiry) = self.lease;
        let is_leading = leaders.last().is_some_and(|leader| leader.term == self.fence.term);
        let winner = match (is_in_touch(holder), is_leading) {
            (true, true) => return self.lease.1 = env.now + LEASE,
            // A new controller succeeds a dead one of its own machine at once.
            (true, false) => Some(holder),
            (false, _) if env.now < expiry => None,
            (false, _) => {
                let candidates: Vec<_> =
                    (0..self.candidates).filter(|it| is_in_touch(*it)).collect();
                env.rng.pick(candidates)
            }
        };
        let Some(machine) = winner else { return };
        self.fence = CommitId { term: self.fence.term + 1, serial: 0 };
        self.lease = (machine, env.now + LEASE);
        env.log(format_args!("n{machine} leads in term {}", self.fence.term));
        leaders.push(Leader::new(env, self.fence, machine, self.state.clone()));
    }
}
