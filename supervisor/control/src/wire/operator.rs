//! Converts the messages of the operator's API.

use std::collections::{BTreeMap, BTreeSet};

use ringkeeper_core::{
    Child, Cluster, Incident, IncidentOutcome, Job, JobStatus, Owner, PhaseTime, RunId,
};
use ringkeeper_proto::gateway::{GatewayState, Traffic};
use ringkeeper_proto::{is_system_job, millis, operator as pb};

use super::wall_time;
use crate::store::Leadership;

/// The status that a leader gives, which adds itself and what its gateways have reported.
pub(crate) fn live_status(
    cluster: &Cluster,
    controller: pb::Controller,
    gateways: &BTreeMap<RunId, GatewayState>,
    all_runs: bool,
) -> pb::Status {
    let mut status = status(cluster, all_runs);
    for job in status.jobs.iter_mut().filter(|job| job.url.is_some()) {
        let Some(gateway) = gateways.get(&RunId(job.run)) else { continue };
        let convert = |Traffic { active, queued, tokens }| pb::Traffic { active, queued, tokens };
        job.traffic = gateway.traffic.map(convert);
        job.warnings.extend_from_slice(&gateway.warnings);
    }
    pb::Status { controller: Some(controller), ..status }
}

/// Unless `all_runs` is set, this keeps only the newest run of each job, and no ended system job.
pub(crate) fn status(cluster: &Cluster, all_runs: bool) -> pb::Status {
    let mut names = BTreeSet::new();
    let newest_first = cluster.job_statuses().into_iter().rev();
    let mut is_shown = |job: &JobStatus| {
        names.insert(job.name.clone()) && !(is_system_job(&job.name) && job.state.is_final())
    };
    let mut jobs: Vec<_> = newest_first.filter(|job| all_runs || is_shown(job)).map(job).collect();
    jobs.reverse();
    let nodes = cluster.node_statuses().into_iter().map(|node| pb::Node {
        version: cluster.software(&node.name).version.clone(),
        name: node.name.0,
        state: node.state.to_string(),
        pid: node.pid,
        host: node.host,
        address: node.address,
        reason: node.reason,
        gpus: node.gpus,
        forbids_drills: node.forbids_drills,
    });
    pb::Status { controller: None, nodes: nodes.collect(), jobs }
}

pub(crate) fn controller(leadership: &Leadership, store_error: Option<String>) -> pb::Controller {
    let leader = leadership.leader.as_ref();
    let standbys = leadership.members.iter().filter(|member| Some(*member) != leader);
    pb::Controller {
        pid: std::process::id(),
        machine: leader.map(|leader| leader.machine.clone()).unwrap_or_default(),
        term: leadership.term.0,
        standbys: standbys
            .map(|it| pb::Standby { machine: it.machine.clone(), pid: it.pid })
            .collect(),
        store_error: store_error.or_else(|| leadership.trouble.clone()),
        ..pb::Controller::default()
    }
}

pub(crate) fn owner(pb::Owner { boot_id, pid, start_ticks }: pb::Owner) -> Owner {
    Owner { boot_id, pid, start_ticks }
}

pub(crate) fn jobs(cluster: &Cluster, runs: &[RunId]) -> Vec<pb::Job> {
    runs.iter().filter_map(|run| cluster.job_status(*run)).map(job).collect()
}

/// A run as its followers see it, without the fields that change all the time.
pub(crate) fn followed_job(cluster: &Cluster, run: RunId) -> Option<pb::Job> {
    let mut job = job(JobStatus { checkpoint: None, held_for: None, ..cluster.job_status(run)? });
    for it in &mut job.ranks {
        let pb::Rank { rank, role, node, pid, .. } = std::mem::take(it);
        *it = pb::Rank { rank, role, node, pid, ..pb::Rank::default() };
    }
    Some(job)
}

pub(crate) fn update(job: pb::Job, incidents: &[&Incident]) -> pb::Update {
    pb::Update { job: Some(job), incidents: incidents.iter().copied().map(incident).collect() }
}

fn job(job: JobStatus) -> pb::Job {
    let ranks = job.ranks.into_iter().map(|rank| pb::Rank {
        rank: rank.rank.0,
        role: rank.role,
        node: rank.node.0,
        pid: rank.pid,
        step: rank.step,
        state: rank.state.to_string(),
        lag: rank.lag,
        collectives: rank.collectives,
        late_ms: millis(rank.late_for),
        waits_for: rank.waits_for.iter().map(|rank| rank.0).collect(),
        waited_ms: millis(rank.waited),
    });
    pb::Job {
        name: job.name,
        run: job.run.0,
        state: job.state.to_string(),
        reason: job.reason,
        held_for_ms: job.held_for.map(millis),
        patience_ms: millis(job.patience),
        warnings: job.warnings,
        lacks_progress: job.lacks_progress,
        signals: job.signals.iter().map(ToString::to_string).collect(),
        ending: job.is_ending,
        epoch: job.epoch.0,
        url: job.url,
        gateway_pid: job.gateway_pid,
        ranks: ranks.collect(),
        start: job.start.map(|it| pb::Start {
            phase: it.phase.to_string(),
            estimate_ms: it.estimate.map(millis),
        }),
        last_start: phases(&job.last_start),
        traffic: None,
        checkpoint: job.checkpoint.map(|checkpoint| pb::Checkpoint {
            step: checkpoint.step,
            committed_at: checkpoint.at.to_string(),
            age_ms: wall_time().0.saturating_sub(checkpoint.at.0),
        }),
    }
}

fn phases(phases: &[PhaseTime]) -> Vec<pb::PhaseTime> {
    let convert =
        |it: &PhaseTime| pb::PhaseTime { name: it.phase.to_string(), ms: millis(it.took) };
    phases.iter().map(convert).collect()
}

pub(crate) fn description(job: &Job) -> pb::Description {
    let spec = serde_json::to_string(&job.spec).expect("it has been stored as JSON");
    pb::Description { spec, env: job.origin.env.clone() }
}

pub(crate) fn incident(incident: &Incident) -> pb::Incident {
    let culprits = incident.culprits.iter().map(|culprit| pb::Culprit {
        rank: culprit.rank.map(|rank| rank.0),
        node: culprit.node.to_string(),
        host: culprit.host.clone(),
        pid: culprit.pid,
    });
    let children = incident.culprits.iter().filter_map(|culprit| {
        let Child { pid, title, signal, exit_code, error } = culprit.child.clone()?;
        Some(pb::Child { rank: culprit.rank?.0, pid, title, signal, exit_code, error })
    });
    pb::Incident {
        id: incident.id,
        job: incident.job.clone(),
        run: incident.run.0,
        epoch: incident.epoch.0,
        kind: incident.kind.to_string(),
        culprits: culprits.collect(),
        children: children.collect(),
        phases: phases(&incident.phases),
        ras_suspects: incident
            .ras_suspects
            .iter()
            .map(|it| pb::RasSuspect { rank: it.rank, host: it.host.clone(), pid: it.pid })
            .collect(),
        detected_at: incident.detected_at.to_string(),
        detected_after_ms: millis(incident.detected_after),
        recovered_at: incident.recovered_at.map(|time| time.to_string()),
        recovered_after_ms: incident.recovered_after.map(millis),
        outage_ms: incident.outage().map(millis),
        restarted: incident.outcome == IncidentOutcome::Restarted,
        action: incident.action.clone(),
        outcome: incident.outcome.to_string(),
        evidence: incident.evidence.clone(),
    }
}
