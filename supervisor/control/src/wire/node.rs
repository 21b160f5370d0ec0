use std::time::Duration;

use ringkeeper_core::signal::{
    Breakage, Checkpoint, Counters, Ending, Exit, Offer, Process, Report, Sdk, Stopped,
};
use ringkeeper_core::{
    Cluster, Epoch, Launch, NodeName, Owner, Part, Rank, Ring, RunId, Slot, WallTime,
};
use ringkeeper_proto::node::exit::How;
use ringkeeper_proto::node::{self as pb, slot};
use ringkeeper_proto::rank;

use super::millis;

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
    }
}

fn process(process: pb::Process) -> Process {
    let counters = process.counters.into_iter().map(|it| Counters {
        communicator: it.communicator,
        entered: it.entered,
        finished: it.finished,
        latest: it.latest,
        age: Duration::from_millis(it.age_ms),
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
        offer: state.offer.map(|rank::Offer { address, protocol, transports, memory }| Offer {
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

pub(crate) fn orders(cluster: &Cluster, node: &NodeName) -> pb::Orders {
    pb::Orders {
        launches: cluster.orders(node).into_iter().map(launch).collect(),
        retire: false,
        runs: cluster.live_jobs().map(|job| job.run.0).collect(),
    }
}

fn launch(launch: Launch) -> pb::Launch {
    pb::Launch {
        slot: Some(slot_to(launch.slot)),
        job: launch.job,
        stop_within_ms: launch.stop_within.map(millis),
        command: launch.command,
        folder: launch.folder,
        env: launch.env,
        owner: launch.owner.map(|Owner { boot_id, pid, start_ticks }| pb::Owner {
            boot_id,
            pid,
            start_ticks,
        }),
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
    };
    let secret = blake3::keyed_hash(&ring.secret, &ring.epoch.0.to_le_bytes());
    rank::RingOrder {
        epoch: ring.epoch.0,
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
