//! Keeps a gateway running for a job that serves, and records its failures as `gateway-failed`.
//!
//! Replacing a gateway touches no rank and costs no restart budget. Ranks move for a gateway's sake
//! only if it has never started on their first node, so that their engine has served nobody.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Reconciler;
use crate::job::{Assignment, GatewayOutage};
use crate::signal::{self, Ending, Exit, Process};
use crate::verdict::{Verdict, not_started};
use crate::{Incident, IncidentOutcome, Kind, NodeName, Part, Phase, Short};

/// The least time from one launch of a gateway to the next. Each failed start adds as much again.
const RELAUNCH_INTERVAL: Duration = Duration::from_secs(1);
const MAX_RELAUNCH_INTERVAL: Duration = Duration::from_secs(5);
/// How long a gateway that replaces another may take to listen.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// The most lines of evidence that are kept of the failure with which an outage began.
const MAX_FIRST_LINES: usize = 8;
const SUBJECT: &str = "the gateway on ";

impl Reconciler<'_> {
    pub(super) fn supervise_gateway(&mut self) {
        if self.job.spec.serve.is_none() {
            return;
        }
        self.store_gateway_reports();
        let head = self.job.nodes().next().cloned();
        let Some(assigned) = self.job.gateway.clone() else { return self.assign_gateway(head) };
        if head.as_ref().is_some_and(|head| *head != assigned.node) {
            return self.assign_gateway(head);
        }

        let is_due = match self.gateway_process().cloned() {
            None => self.is_gateway_forgotten(&assigned),
            Some(process) => match &process.exit {
                None => self.judge_live_gateway(&assigned, &process),
                Some(exit) => self.judge_ended_gateway(&assigned, &process, exit),
            },
        };
        if is_due {
            self.leave_node_without_gateway(&assigned.node);
            self.assign_gateway(Some(assigned.node));
        }
    }

    /// Whether a gateway has failed, and no other can be expected to listen in a moment.
    pub(super) fn is_gateway_down(&self) -> bool {
        let is_starting = self.gateway_process().is_some_and(Process::is_alive);
        let outage = self.job.gateway_outage.as_ref();
        outage.is_some_and(|it| !is_starting || !it.failed_starts.is_empty())
    }

    fn gateway_process(&self) -> Option<&Process> {
        let assigned = self.job.gateway.as_ref()?;
        self.nodes.process(&assigned.node, self.job.slot(Part::Gateway, assigned))
    }

    fn has_gateway_reported(&self) -> bool {
        self.tracker.gateway.url.is_some()
    }

    fn store_gateway_reports(&mut self) {
        let signal::Gateway { url, healthy_answers, .. } = &self.tracker.gateway;
        self.job.url = url.clone().and_then(|url| url.try_into().ok()).or(self.job.url);
        if self.job.healthy_answers.is_empty() {
            self.job.healthy_answers.clone_from(healthy_answers);
        }
    }

    /// Whether the gateway's node has come back without it.
    fn is_gateway_forgotten(&mut self, assigned: &Assignment) -> bool {
        let is_lost = |part, it| self.nodes.has_forgotten(it, self.job.slot(part, it));
        let is_forgotten = is_lost(Part::Gateway, assigned);
        // If ranks were lost with it, their incident tells of that, though it may be yet to come.
        if is_forgotten
            && self.job.phase == Phase::Running
            && !self.job.ranks().any(|(rank, it)| is_lost(Part::Rank(rank), it))
        {
            let detail = "was gone when its node came back";
            let verdict = self.blame_gateway(assigned, None, Duration::ZERO, detail);
            self.record_gateway_failure(assigned, verdict, false);
        }
        is_forgotten
    }

    /// Returns whether the gateway must be replaced.
    fn judge_live_gateway(&mut self, assigned: &Assignment, process: &Process) -> bool {
        let awaited = self.tracker.gateway_awaited_since.filter(|_| self.job.url.is_some());
        let unheard = awaited.map(|since| process.age.min(self.now.steady - since));
        let (silent, may_judge) = (self.job.spec.timeouts.silent, self.job.hold.is_none());
        let (detail, age, is_failed_start) = match (process.silence(), unheard) {
            (age, _) if may_judge && age >= silent => ("was frozen for", age, false),
            (_, Some(age)) if may_judge && age >= START_TIMEOUT => ("did not listen in", age, true),
            _ => {
                self.note_gateway_up(assigned, process);
                return false;
            }
        };
        let detail = format!("{detail} {}", Short(age));
        let verdict = self.blame_gateway(assigned, process.pid, age, &detail);
        self.record_gateway_failure(assigned, verdict, is_failed_start);
        true
    }

    /// Returns whether it is time for the next gateway.
    fn judge_ended_gateway(
        &mut self,
        assigned: &Assignment,
        process: &Process,
        exit: &Exit,
    ) -> bool {
        let culprit = self.nodes.culprit(&assigned.node, None, process.pid);
        let verdict = not_started(SUBJECT, culprit, exit);
        let is_error = matches!(exit.how, Ending::Code(1..) | Ending::NotStarted(_));
        if is_error && self.job.url.is_none() {
            // No gateway of the run has ever listened, so the job file is at fault.
            self.recover(verdict);
            return false;
        }
        if !exit.ordered {
            let verdict = Verdict { kind: Kind::GatewayFailed, ..verdict };
            let is_failed_start = is_error && !self.has_gateway_reported();
            self.record_gateway_failure(assigned, verdict, is_failed_start);
        }
        let outage = self.job.gateway_outage.as_ref();
        let failures = outage.and_then(|it| it.failed_starts.get(&assigned.node).copied());
        process.age >= MAX_RELAUNCH_INTERVAL.min(RELAUNCH_INTERVAL * failures.unwrap_or(1))
    }

    fn blame_gateway(
        &self,
        assigned: &Assignment,
        pid: Option<u32>,
        age: Duration,
        detail: &str,
    ) -> Verdict {
        let culprit = self.nodes.culprit(&assigned.node, None, pid);
        let evidence = vec![format!("{SUBJECT}{culprit} {detail}")];
        Verdict { culprits: vec![culprit], evidence, ..Verdict::new(Kind::GatewayFailed, age) }
    }

    /// Begins an outage, or adds the failure of one more launch to the one that lasts.
    fn record_gateway_failure(
        &mut self,
        assigned: &Assignment,
        verdict: Verdict,
        is_failed_start: bool,
    ) {
        let mut outage = match self.job.gateway_outage.take_if(|it| it.launch < assigned.launch) {
            Some(mut outage) => {
                let evidence = &mut outage.incident.evidence;
                let later = evidence.iter().skip(1).position(|line| line.starts_with(SUBJECT));
                evidence.truncate(later.map_or(MAX_FIRST_LINES, |at| at + 1));
                evidence.extend(verdict.evidence);
                GatewayOutage { launch: assigned.launch, ..outage }
            }
            None if self.job.gateway_outage.is_some() => return,
            None => {
                let incident = Incident {
                    outcome: IncidentOutcome::Tolerated,
                    action: "start the gateway again; the ranks go on".into(),
                    outage_began: Some(self.now.wall.earlier_by(verdict.age)),
                    ..self.incidents.create(self.job, verdict, self.now.wall)
                };
                self.tracker.detected.insert(incident.id, self.now.steady);
                GatewayOutage { incident, launch: assigned.launch, failed_starts: BTreeMap::new() }
            }
        };
        if is_failed_start {
            *outage.failed_starts.entry(assigned.node.clone()).or_default() += 1;
        }
        self.incidents.record(outage.incident.clone());
        self.job.gateway_outage = Some(outage);
        self.forget_gateway_reports();
    }

    /// Ends the outage once the gateway listens.
    fn note_gateway_up(&mut self, assigned: &Assignment, process: &Process) {
        if process.pid.is_none() || !self.has_gateway_reported() {
            return;
        }
        // A late report may be from the gateway before, but one that cannot start ends at once.
        if process.age >= RELAUNCH_INTERVAL || self.job.gateway_node.is_none() {
            self.job.gateway_node = Some(assigned.node.clone());
        }
        if let Some(GatewayOutage { incident, .. }) = self.job.gateway_outage.take() {
            let after = self.tracker.detected.remove(&incident.id).map(|at| self.now.steady - at);
            self.incidents.close(incident, self.now.wall, after);
        }
    }

    /// Moves a job whose gateway cannot start on the node to which it came, if another is left to
    /// try.
    fn leave_node_without_gateway(&mut self, node: &NodeName) {
        let is_starting = matches!(self.job.phase, Phase::Launching | Phase::AwaitingEngine);
        let has_another_head =
            || self.placer().choose().is_ok_and(|ring| !self.job.avoids_as_head(ring.head()));
        let may_move = is_starting && self.job.hold.is_none();
        if !(may_move && self.job.avoids_as_head(node) && has_another_head()) {
            return;
        }
        self.enter(Phase::Vacating(format!("its gateway cannot start on node {node}")));
        if let Some(GatewayOutage { incident, .. }) = &mut self.job.gateway_outage {
            incident.outcome = IncidentOutcome::Restarted;
            incident.action = format!("start the job again with a first node other than {node}");
            self.incidents.record(incident.clone());
        }
    }

    fn assign_gateway(&mut self, node: Option<NodeName>) {
        let Some(report) = node.and_then(|node| self.nodes.report(&node)) else { return };
        let launch = self.job.gateway.as_ref().map_or(1, |it| it.launch + 1);
        let (node, incarnation) = (report.name.clone(), report.incarnation);
        self.job.gateway = Some(Assignment { node, incarnation, launch, ..Assignment::default() });
        self.forget_gateway_reports();
        self.tracker.gateway_awaited_since = Some(self.now.steady);
    }

    /// Drops what a gateway that is gone said of the present, such as a stall that may have ended.
    fn forget_gateway_reports(&mut self) {
        self.tracker.gateway.update(signal::Gateway::default());
    }
}
