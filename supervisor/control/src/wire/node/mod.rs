//! Converts nodes' reports into the core's types, and the core's orders into messages.

#[cfg(test)]
mod tests;

use std::time::Duration;

use ringkeeper_core::signal::{
    Abandonment, Alarm, Breakage, Cause, Checkpoint, Counters, DeadChild, Diagnosis, Ending, Exit,
    Nccl, Offer, Peer, Process, Ras, Report, Sdk, Stopped, Suspect,
};
use ringkeeper_core::spec::{
    Container, ContainerOptions, Engine, JobSpec, KeySource, Mount, Parking,
};
use ringkeeper_core::{
    Ability, Cluster, Epoch, Launch, NodeName, NodeSoftware, Owner, Part, Rank, Ring, RunId, Slot,
    StartSignals, WallTime,
};
use ringkeeper_proto::millis;
use ringkeeper_proto::node::exit::How;
use ringkeeper_proto::node::{self as pb, alarm, container, gateway, slot};
use ringkeeper_proto::{env, operator, rank};
use serde_json::json;

use crate::store::Term;

pub(crate) fn report(report: pb::Report) -> Report {
    let processes =
        report.processes.into_iter().filter_map(|it| Some((slot_from(it.slot?), process(it))));
    Report {
        name: NodeName(report.name),
        host: report.host,
        pid: report.pid,
        incarnation: report.incarnation,
        address: report.address,
        free_ports: report.free_ports.into_iter().filter_map(|port| port.try_into().ok()).collect(),
        processes: processes.collect(),
        machine: report.machine,
        probe_port: report.probe_port.try_into().unwrap_or(0),
        gpus: report.gpus,
        is_spare: report.is_spare,
        peers: report.peers.into_iter().map(|(name, it)| (NodeName(name), peer(it))).collect(),
        owners: report.owners.into_iter().map(|(run, lives)| (RunId(run), lives)).collect(),
        unkillable: report.unkillable,
        parked: report.parked.into_iter().map(RunId).collect(),
        holdups: report.holdups.into_iter().map(|(run, why)| (RunId(run), why)).collect(),
        forbids_drills: report.forbids_drills,
        last_seen_age: report.last_seen_age_ms.map(Duration::from_millis),
    }
}

pub(crate) fn software(report: &pb::Report) -> NodeSoftware {
    let abilities = report.abilities().filter_map(|ability| match ability {
        pb::Ability::ParkedEngines => Some(Ability::ParkedEngines),
        pb::Ability::HttpReadiness => Some(Ability::HttpReadiness),
        pb::Ability::TypedLaunch => Some(Ability::TypedLaunch),
        pb::Ability::ContainerOptions => Some(Ability::ContainerOptions),
        pb::Ability::ServeOrigins => Some(Ability::ServeOrigins),
        pb::Ability::NumberedProbes => Some(Ability::NumberedProbes),
        pb::Ability::Tasks => Some(Ability::Tasks),
        pb::Ability::RasOnRequest => Some(Ability::RasOnRequest),
        pb::Ability::Unspecified => None,
    });
    let version = Some(report.version.clone()).filter(|version| !version.is_empty());
    NodeSoftware { version, abilities: abilities.collect() }
}

fn peer(peer: pb::Heard) -> Peer {
    Peer {
        silence: Duration::from_millis(peer.silence_ms),
        was_heard: peer.was_heard,
        hailed_for: Duration::from_millis(peer.hailed_for_ms),
    }
}

fn process(process: pb::Process) -> Process {
    Process {
        pid: process.pid,
        age: Duration::from_millis(process.age_ms),
        exit: process.exit.map(exit),
        stopped: process
            .stopped
            .map(|it| Stopped { pid: it.pid, age: Duration::from_millis(it.age_ms) }),
        stopped_title: process.stopped_title,
        dead_child: process.dead_child.map(dead_child),
        diagnosis: diagnosis(process.diagnosis.unwrap_or_default()),
        heartbeat_age: process.heartbeat_age_ms.map(Duration::from_millis),
        idle: Duration::from_millis(process.idle_ms),
        step: process.step,
        step_age: Duration::from_millis(process.step_age_ms),
        first_progress_age: process.first_progress_age_ms.map(Duration::from_millis),
        counters: process.counters.into_iter().map(counters).collect(),
        sdk: process.sdk.map(sdk),
        abandoned: process.abandoned.map(|pb::Abandonment { reason, lost, frozen }| Abandonment {
            reason,
            lost: lost.map(NodeName),
            frozen: frozen.map(Rank),
        }),
        alarm: process.alarm.map(alarm),
        listens: process.listens,
        start: start_signals(&process.start_marks, process.inactive_ms),
        waited: Duration::from_millis(process.waited_ms),
        gpu_idle: process.gpu_idle_ms.map(Duration::from_millis),
        long_work_age: process.long_work_age_ms.map(Duration::from_millis),
        notes: process.notes,
        warnings: process.warnings,
        started_warm: process.started_warm,
        own_pids: process.own_pids,
        ras: process.ras.map(ras),
        nccl: process.nccl.map(|pb::Nccl { age_ms, has_counted }| Nccl {
            age: Duration::from_millis(age_ms),
            has_counted,
        }),
        gpus_in_use: process.gpus_in_use,
    }
}

/// A phase that only a newer node knows counts as part of the one before it.
fn start_signals(marks: &[pb::StartMark], inactive_ms: u64) -> StartSignals {
    let mark = |it: &pb::StartMark| Some((it.phase.parse().ok()?, Duration::from_millis(it.at_ms)));
    let marks = marks.iter().filter_map(mark).collect();
    StartSignals { marks, inactive_for: Duration::from_millis(inactive_ms) }
}

fn counters(counters: pb::Counters) -> Counters {
    use pb::counters::{Kind, Source};
    use ringkeeper_core::signal::{CounterKind, CounterSource};
    Counters {
        source: match counters.source() {
            Source::Unknown => CounterSource::Unknown,
            Source::Sdk => CounterSource::Sdk,
            Source::Plugin => CounterSource::Plugin,
            Source::Hook => CounterSource::Hook,
        },
        kind: match counters.kind() {
            Kind::Collectives => CounterKind::Collectives,
            Kind::Sends => CounterKind::Sends,
            Kind::Receives => CounterKind::Receives,
            Kind::OtherWaits => CounterKind::OtherWaits,
        },
        pid: counters.pid,
        communicator: counters.communicator,
        enqueued: counters.enqueued,
        entered: counters.entered,
        synchronizing: counters.synchronizing,
        finished: counters.finished,
        latest: counters.latest,
        age: Duration::from_millis(counters.age_ms),
        finished_age: Duration::from_millis(counters.finished_age_ms),
    }
}

fn alarm(alarm: pb::Alarm) -> Alarm {
    let cause = match alarm.cause() {
        alarm::Cause::Memory => Cause::Memory,
        alarm::Cause::Gpu => Cause::Gpu,
    };
    Alarm { cause, reason: alarm.reason }
}

fn ras(pb::Ras { age_ms, summary, suspects, unheard }: pb::Ras) -> Ras {
    let suspect = |pb::ras::Suspect { rank, host, pid }| Suspect { rank, host, pid };
    let [suspects, unheard] = [suspects, unheard].map(|it| it.into_iter().map(suspect).collect());
    Ras { age: Duration::from_millis(age_ms), summary, suspects, unheard }
}

fn dead_child(child: pb::DeadChild) -> DeadChild {
    let pb::DeadChild { pid, title, exit, is_fatal, has_raised } = child;
    let pb::Exit { how, age_ms, .. } = exit.unwrap_or_default();
    let (how, age) = (how.map(ending), Duration::from_millis(age_ms));
    DeadChild { pid, title, how, age, is_fatal, has_raised }
}

fn diagnosis(diagnosis: pb::Diagnosis) -> Diagnosis {
    let pb::Diagnosis { errors, context, findings, has_own_error, lost_a_peer, killed_itself } =
        diagnosis;
    Diagnosis { errors, context, findings, has_own_error, lost_a_peer, killed_itself }
}

fn ending(how: How) -> Ending {
    match how {
        How::Code(code) => Ending::Code(code),
        How::Signal(signal) => Ending::Signal(signal),
        How::NotStarted(reason) => Ending::NotStarted(reason),
        How::KeeperLost(_) => Ending::KeeperLost,
    }
}

fn exit(exit: pb::Exit) -> Exit {
    Exit {
        how: exit.how.map_or(Ending::KeeperLost, ending),
        ordered: exit.ordered,
        age: Duration::from_millis(exit.age_ms),
        last_lines: exit.last_lines,
        findings: exit.findings,
    }
}

fn sdk(state: rank::RankState) -> Sdk {
    let offer =
        |rank::Offer { address, protocol, transports, memory, vendor, library, nccl_id }| Offer {
            address,
            protocol,
            transports,
            memory,
            vendor,
            library,
            nccl_id,
        };
    Sdk {
        epoch: Epoch(state.epoch),
        offer: state.offer.map(offer),
        ready: state.ready,
        breakage: state.breakage.map(|it| Breakage {
            reason: it.reason,
            peer: it.peer.map(Rank),
            mismatch: it.mismatch,
        }),
        waiting_for: state.waiting_for,
        checkpoint: state
            .checkpoint
            .map(|it| Checkpoint { step: it.step, at: WallTime(it.unix_ms) }),
    }
}

/// A node's orders, in the form that its version reads.
pub(crate) fn orders(cluster: &Cluster, node: &NodeName, term: Term) -> pb::Orders {
    let can = |node: &NodeName, ability| cluster.software(node).abilities.contains(&ability);
    let (orders, is_typed) = (cluster.orders(node), can(node, Ability::TypedLaunch));
    let peers = orders.peers.into_iter().map(|it| pb::Peer {
        numbers_probes: can(&it.name, Ability::NumberedProbes),
        name: it.name.0,
        address: it.address,
        port: it.probe_port.into(),
    });
    let vigils = orders.vigils.into_iter().map(|vigil| pb::Vigil {
        run: vigil.run.0,
        silent_ms: millis(vigil.silent),
        patience_ms: millis(vigil.patience),
        peers: vigil.peers.into_iter().map(|peer| peer.0).collect(),
    });
    let ras_queries = cluster.ras_queries().filter(|it| it.node == *node).map(|it| pb::RasQuery {
        slot: Some(slot_to(it.slot)),
        id: it.id,
        pause_ms: millis(it.pause),
        needs_2_29: it.needs_2_29,
    });
    pb::Orders {
        term: term.0,
        ras_queries: ras_queries.collect(),
        launches: orders.launches.into_iter().map(|it| launch(it, is_typed)).collect(),
        retire: false,
        runs: orders.runs.into_iter().map(|run| run.0).collect(),
        watch: Some(pb::Watch { peers: peers.collect(), vigils: vigils.collect() }),
        owners: orders.owners.into_iter().map(|(run, it)| (run.0, owner(it))).collect(),
    }
}

fn owner(Owner { boot_id, pid, start_ticks }: Owner) -> operator::Owner {
    operator::Owner { boot_id, pid, start_ticks }
}

fn launch(mut launch: Launch, is_typed: bool) -> pb::Launch {
    let (spec, table) = (&launch.spec, launch.spec.container.as_ref());
    // A job's name is the user's to choose, so only the command marks our own measurement.
    let is_measurement = launch.command.iter().take(2).eq(["supervisor", "measure"]);
    let gateway = match (launch.slot.part, is_typed) {
        (Part::Gateway, true) => launch.command.pop().and_then(|listen| gateway(listen, spec)),
        (Part::Gateway, false) => {
            let (serve, origins) = (&spec.serve, &spec.serve_options.origins);
            let settings = json!({ "serve": serve, "origins": origins, "timeouts": spec.timeouts });
            launch.env.insert(env::SERVE.into(), settings.to_string());
            None
        }
        _ => None,
    };
    let is_parked = spec.restarts_warm && launch.ring.is_some() && !launch.is_persistent;
    let parking = is_parked.then(|| spec.parking(&launch.command)).flatten();
    pb::Launch {
        slot: Some(slot_to(launch.slot)),
        job: launch.job,
        stop_within_ms: launch.stop_within.map(millis),
        command: launch.command,
        folder: launch.folder,
        env: launch.env,
        inherited: launch.inherited.map(|variables| pb::Environment { variables }),
        owner: launch.owner.map(owner),
        ring: launch.ring.map(ring),
        ports: launch.ports.into_iter().map(u32::from).collect(),
        awaited_port: launch.awaited_port.map(u32::from),
        awaited_path: launch.awaited_path,
        gpus: launch.gpus,
        container: table.filter(|_| !is_typed).map(|table| json!(table).to_string()),
        container_spec: table
            .filter(|_| is_typed)
            .cloned()
            .map(|it| container(it, spec.container_options)),
        gateway,
        memory_floor: spec.memory_floor,
        is_plugin_off: spec.is_plugin_off,
        spans_nodes: launch.spans_nodes,
        is_errand: is_measurement,
        restarts_warm: parking.is_some(),
        is_python_server: parking == Some(Parking::PythonServer),
        has_made_progress: launch.has_made_progress,
    }
}

fn container(table: Container, options: ContainerOptions) -> pb::Container {
    let mount = |Mount { outside, inside, is_read_only }| container::Mount {
        outside,
        inside,
        is_read_only,
    };
    pb::Container {
        image: table.image,
        mounts: table.mounts.into_iter().map(mount).collect(),
        devices: table.devices,
        has_gpus: table.has_gpus,
        ulimits: table.ulimits,
        entrypoint: table.entrypoint.map(|words| container::Entrypoint { words }),
        inherit: table.inherit,
        user: table.user,
        is_privileged: table.is_privileged,
        allows_io_uring: options.allows_io_uring,
        cache_limit: options.cache_limit,
    }
}

fn gateway(listen: String, spec: &JobSpec) -> Option<pb::Gateway> {
    let serve = spec.serve.clone()?;
    let engine = match serve.engine {
        Engine::Ringkeeper => gateway::Engine::Ringkeeper,
        Engine::Vllm => gateway::Engine::Vllm,
        Engine::Sglang => gateway::Engine::Sglang,
        Engine::Trtllm => gateway::Engine::Trtllm,
        Engine::LlamaCpp => gateway::Engine::LlamaCpp,
    };
    Some(pb::Gateway {
        listen,
        engine: engine.into(),
        api_keys: serve.api_keys.map(|source| match source {
            KeySource::Variable(name) => gateway::ApiKeys::KeyVariable(name),
            KeySource::File(path) => gateway::ApiKeys::KeyFile(path),
        }),
        origins: spec.serve_options.origins.clone(),
        hold_ms: millis(serve.hold),
        collective_ms: millis(spec.timeouts.collective),
        busy_ms: millis(spec.timeouts.busy),
    })
}

fn ring(ring: Ring) -> rank::RingOrder {
    let offer = |Offer { address, protocol, transports, memory, vendor, library, nccl_id }| {
        rank::Offer { address, protocol, transports, memory, vendor, library, nccl_id }
    };
    let secret = blake3::keyed_hash(&ring.secret, &ring.epoch.0.to_le_bytes());
    rank::RingOrder {
        epoch: ring.epoch.0,
        transport: ring.transport,
        secret: if ring.roster.is_empty() { Vec::new() } else { secret.as_bytes().into() },
        roster: ring.roster.into_iter().map(offer).collect(),
    }
}

fn slot_from(slot: pb::Slot) -> Slot {
    let part = match slot.part() {
        slot::Part::Rank => Part::Rank(Rank(slot.rank)),
        slot::Part::Prepare => Part::Prepare,
        slot::Part::BeforeLaunch => Part::BeforeLaunch,
        slot::Part::Gateway => Part::Gateway,
    };
    Slot { run: RunId(slot.run), part, launch: slot.launch }
}

fn slot_to(slot: Slot) -> pb::Slot {
    let (part, rank) = match slot.part {
        Part::Rank(rank) => (slot::Part::Rank, rank.0),
        Part::Prepare => (slot::Part::Prepare, 0),
        Part::BeforeLaunch => (slot::Part::BeforeLaunch, 0),
        Part::Gateway => (slot::Part::Gateway, 0),
    };
    pb::Slot { run: slot.run.0, part: part.into(), rank, launch: slot.launch }
}
