use std::time::Duration;

use ringkeeper_core::signal::{
    Abandonment, Breakage, Checkpoint, Counters, Ending, Exit, Offer, Peer, Process, Report, Sdk,
    Stopped,
};
use ringkeeper_core::{
    Epoch, Launch, NodeName, Orders, Owner, Part, Rank, Ring, RunId, Slot, WallTime,
};
use ringkeeper_proto::node::exit::How;
use ringkeeper_proto::node::{self as pb, slot};
use ringkeeper_proto::{operator, rank};

use super::millis;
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
    }
}

fn peer(peer: pb::Heard) -> Peer {
    Peer {
        silence: Duration::from_millis(peer.silence_ms),
        was_heard: peer.was_heard,
        hailed_for: Duration::from_millis(peer.hailed_for_ms),
    }
}

fn process(process: pb::Process) -> Process {
    let counters = process.counters.into_iter().map(|it| Counters {
        communicator: it.communicator,
        entered: it.entered,
        finished: it.finished,
        latest: it.latest,
        age: Duration::from_millis(it.age_ms),
        finished_age: Duration::from_millis(it.finished_age_ms),
    });
    Process {
        pid: process.pid,
        age: Duration::from_millis(process.age_ms),
        exit: process.exit.map(exit),
        stopped: process
            .stopped
            .map(|it| Stopped { pid: it.pid, age: Duration::from_millis(it.age_ms) }),
        heartbeat_age: process.heartbeat_age_ms.map(Duration::from_millis),
        idle: Duration::from_millis(process.idle_ms),
        step: process.step,
        counters: counters.collect(),
        sdk: process.sdk.map(sdk),
        abandoned: process.abandoned.map(|pb::Abandonment { reason, lost, frozen }| Abandonment {
            reason,
            lost: lost.map(NodeName),
            frozen: frozen.map(Rank),
        }),
    }
}

fn exit(exit: pb::Exit) -> Exit {
    let how = match exit.how {
        Some(How::Code(code)) => Ending::Code(code),
        Some(How::Signal(signal)) => Ending::Signal(signal),
        Some(How::NotStarted(reason)) => Ending::NotStarted(reason),
        Some(How::KeeperLost(_)) | None => Ending::KeeperLost,
    };
    Exit {
        how,
        ordered: exit.ordered,
        age: Duration::from_millis(exit.age_ms),
        last_lines: exit.last_lines,
    }
}

fn sdk(state: rank::RankState) -> Sdk {
    Sdk {
        epoch: Epoch(state.epoch),
        offer: state.offer.map(|rank::Offer { address, protocol, transports, memory, .. }| Offer {
            address,
            protocol,
            transports,
            memory,
        }),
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

pub(crate) fn orders(orders: Orders, term: Term) -> pb::Orders {
    let peers = orders.peers.into_iter().map(|it| pb::Peer {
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
    pb::Orders {
        term: term.0,
        launches: orders.launches.into_iter().map(launch).collect(),
        retire: false,
        runs: orders.runs.into_iter().map(|run| run.0).collect(),
        watch: Some(pb::Watch { peers: peers.collect(), vigils: vigils.collect() }),
        owners: orders.owners.into_iter().map(|(run, it)| (run.0, owner(it))).collect(),
    }
}

fn owner(Owner { boot_id, pid, start_ticks }: Owner) -> operator::Owner {
    operator::Owner { boot_id, pid, start_ticks }
}

fn launch(launch: Launch) -> pb::Launch {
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
    }
}

fn ring(ring: Ring) -> rank::RingOrder {
    let offer = |Offer { address, protocol, transports, memory }| rank::Offer {
        address,
        protocol,
        transports,
        memory,
        ..Default::default()
    };
    let secret = blake3::keyed_hash(&ring.secret, &ring.epoch.0.to_le_bytes());
    rank::RingOrder {
        epoch: ring.epoch.0,
        transport: "tcp".into(),
        secret: if ring.roster.is_empty() { Vec::new() } else { secret.as_bytes().into() },
        roster: ring.roster.into_iter().map(offer).collect(),
    }
}

fn slot_from(slot: pb::Slot) -> Slot {
    let part = match slot.part() {
        slot::Part::Rank => Part::Rank(Rank(slot.rank)),
        slot::Part::Prepare => Part::Prepare,
        slot::Part::Gateway => Part::Gateway,
    };
    Slot { run: RunId(slot.run), part, launch: slot.launch }
}

fn slot_to(slot: Slot) -> pb::Slot {
    let (part, rank) = match slot.part {
        Part::Rank(rank) => (slot::Part::Rank, rank.0),
        Part::Prepare => (slot::Part::Prepare, 0),
        Part::Gateway => (slot::Part::Gateway, 0),
    };
    pb::Slot { run: slot.run.0, part: part.into(), rank, launch: slot.launch }
}
