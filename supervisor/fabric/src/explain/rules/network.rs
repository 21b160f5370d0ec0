//! Rules for interfaces, RDMA and the rendezvous.

use super::{Rule, fact, read, shows};
use crate::explain::Cause::*;
use crate::explain::evidence::Weight::*;
use crate::explain::evidence::{Clue, Evidence, Fact, Topic};
use crate::explain::line::{Line, leading, word};
use crate::host::is_local_interface;

pub const RULES: &[Rule] = &[
    fact(Fact::CannotOpenRdma, &["ibv_open_device failed", "NET/IB : Unable to open device"]),
    read(chosen_network, &["NCCL_NET set by environment to "]),
    read(absent_network, &["Error: network "]),
    read(no_network, &["Failed to initialize any NET plugin"]),
    shows(NetPluginMissing, Supporting, &["NET/Plugin: Could not find", "No plugin found ("]),
    read(adapter_event, &["async event", "async fatal event"]),
    fact(Fact::WantsRdma, &["NCCL_IB_HCA set to"]),
    fact(Fact::FindsNoRdma, &["NET/IB : No device found"]),
    shows(
        SocketFallback,
        Supporting,
        &["Failed to open libibverbs", "NCCL_IB_DISABLE set by environment to 1"],
    ),
    read(network, &["Using network "]),
    read(socket_channel, &["via NET/Socket"]),
    read(wrong_socket_type, &[": wrong type "]),
    read(registration, &["Call to ibv_reg_mr", "Call to ibv_create_cq", "Call to ibv_create_qp"]),
    read(queue_pair, &["ibv_modify_qp failed"]),
    read(completion, &["Got completion "]),
    shows(
        WrongInterface,
        Sure,
        &[
            "Unable to find address for",
            "Unable to find interface for",
            "no socket interface found",
            "Socket : no interface found",
            "No usable listening interface",
            "No interface found in the same subnet",
        ],
    ),
    fact(Fact::BindsLocally, &["Using the loopback address as fallback"]),
    read(bootstrap, &["Bootstrap : Using ", "Bootstrap: Using ", "; OOB "]),
    read(
        cannot_connect,
        &[
            "connectFullMesh failed",
            ": Connect to ",
            ": connect to ",
            "] connect [",
            "Connect: exceeded",
            ": connect returned ",
            "PollConnect to ",
            "Call to connect ",
        ],
    ),
    shows(
        RendezvousFailed,
        Survivable,
        &[
            "server socket has failed to listen",
            "RuntimeError: Address already in use",
            "name: EADDRINUSE",
        ],
    ),
    shows(RendezvousFailed, Supporting, &["server socket has failed to bind"]),
    read(
        store_unreachable,
        &[
            "client socket has timed out",
            "client socket has failed to connect to any",
            "seconds waiting for clients",
            "Timed out initializing process group",
            "connect() timed out",
            "RendezvousTimeoutError",
            "RendezvousConnectionError",
            "DistStoreError: wait timeout",
            "DistStoreError: Socket Timeout",
            "RuntimeError: Socket Timeout",
        ],
    ),
];

fn chosen_network(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let fact = match &*word(line.after).to_ascii_lowercase() {
        "ib" => Fact::WantsRdma,
        "socket" => return None,
        _ => Fact::WantsPlugin,
    };
    evidence.record(Clue::Fact(fact), line);
    Some(())
}

/// Error: network AWS Libfabric not found.
fn absent_network(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let cause = match &*line.after.split_once(" not found")?.0.to_ascii_lowercase() {
        "ib" => RdmaDeviceUnavailable,
        "socket" => WrongInterface,
        _ => NetPluginMissing,
    };
    evidence.record(Clue::Of(cause, Sure), line);
    Some(())
}

/// Reads the same failure as newer versions of NCCL word it, without the network's name.
fn no_network(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let clue = match evidence.has(Fact::WantsPlugin) {
        true => Clue::Of(NetPluginMissing, Sure),
        false => Clue::Of(RdmaDeviceUnavailable, Ambiguous),
    };
    evidence.record(clue, line);
    Some(())
}

/// Reads an adapter's event. Most are harmless, or are about one queue.
fn adapter_event(evidence: &mut Evidence, line: &Line) -> Option<()> {
    line.has_any(&["port error", "local catastrophic error"])
        .then(|| evidence.record(Clue::Of(RdmaLinkDown, Survivable), line))
}

fn network(evidence: &mut Evidence, line: &Line) -> Option<()> {
    evidence.record_value(Clue::Claim(Topic::Network), line, word(line.after));
    Some(())
}

fn socket_channel(evidence: &mut Evidence, line: &Line) -> Option<()> {
    if !evidence.has(Fact::SpansNodes) {
        evidence.record(Clue::Fact(Fact::SpansNodes), line);
    }
    evidence.record_value(Clue::Claim(Topic::Network), line, "Socket");
    Some(())
}

/// Reads a mismatch of socket types. Type 3 is the socket transport's, and 4 the RDMA transport's.
fn wrong_socket_type(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let is_mixed = line.after.starts_with("4 != 3") || line.after.starts_with("3 != 4");
    let cause = if is_mixed { Clue::Of(TransportMismatch, Sure) } else { Clue::Victim };
    evidence.record_value(cause, line, word(line.after));
    Some(())
}

/// Reads a failure to register memory. Old versions of NCCL do not say why it failed.
fn registration(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let is_about_memory =
        line.has("Cannot allocate memory") || (line.has("failed") && !line.has("failed with"));
    let weight =
        if is_about_memory { Sure } else { line.phrase.ends_with("mr").then_some(Ambiguous)? };
    evidence.record(Clue::Of(MemoryRegistrationFailed, weight), line);
    Some(())
}

fn queue_pair(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let is_empty = |label| line.text.split_once(label).is_some_and(|(_, gid)| word(gid).is_empty());
    let clue = if line.has_any(&["timed out", "unreachable", "No route"]) {
        evidence.record(Clue::Victim, line);
        Clue::Of(RdmaPeerUnreachable, Ambiguous)
    } else if is_empty("remote GID ::") && !is_empty("local GID ::") {
        Clue::Of(GidIndexWrong, Ambiguous)
    } else {
        Clue::Of(GidIndexWrong, if line.has("retrying") { Survivable } else { Sure })
    };
    evidence.record(clue, line);
    Some(())
}

/// …with error 12, …with status=12, or …with status=IBV_WC_RETRY_EXC_ERR(12)
fn completion(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let (_, status) = line.after.split_once("with error ").or(line.after.split_once("status="))?;
    match leading(status).or_else(|| leading(status.split_once('(')?.1))? {
        4 => evidence.record(Clue::Of(PcieAcsEnabled, Sure), line),
        12 => evidence.record(Clue::Of(RdmaPeerUnreachable, Ambiguous), line),
        0 => return None,
        _ => {}
    }
    evidence.record(Clue::Victim, line);
    Some(())
}

/// Bootstrap: Using eth0:10.0.0.1<0>, in old versions with [0] before the name
fn bootstrap(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let (interface, address) = line.after.trim_start_matches("[0]").split_once(':')?;
    let who = evidence.writer(line);
    // InfiniBand's interfaces often have no other address than a link-local one.
    let is_link_local = address.starts_with("fe80:") || address.starts_with("169.254.");
    if is_local_interface(interface) || (is_local(address) && !is_link_local) {
        evidence.record_for(Clue::Fact(Fact::BindsLocally), who, line, "");
    } else {
        evidence.rank_map.alias(word(address), who.host);
    }
    Some(())
}

fn cannot_connect(evidence: &mut Evidence, line: &Line) -> Option<()> {
    line.has_any(&["NCCL", "socket", "Socket", "loo"]).then_some(())?;
    evidence.record(Clue::Fact(Fact::CannotConnect), line);
    evidence.record(Clue::Victim, line);
    let peer = line.after.split_once("remote=[").map_or(line.after, |it| it.1);
    let cause = if is_local(peer) || line.has_any(&["Network is unreachable", "FullMesh"]) {
        WrongInterface
    } else {
        // NCCL before 2.24 reports a connection that failed twice as aborted.
        line.has_any(&["No route to host", "timed out", "connection abort"])
            .then_some(PeerUnreachable)?
    };
    evidence.record(Clue::Of(cause, Ambiguous), line);
    Some(())
}

/// Whether an address is on loopback, on one link only, or on Docker's or libvirt's default bridge.
fn is_local(address: &str) -> bool {
    ["127.", "169.254.", "fe80:", "172.17.", "192.168.122.1<"]
        .iter()
        .any(|it| address.starts_with(it))
}

fn store_unreachable(evidence: &mut Evidence, line: &Line) -> Option<()> {
    (!evidence.part().is_stopping).then_some(())?;
    // A torchrun agent also loses its store when the head has merely finished first.
    let had_met = evidence.part().progress > 0 || line.has_any(&["keep-alive", "to shutdown"]);
    let is_late = had_met && line.phrase == "RendezvousConnectionError";
    // A wait for one of the store's keys may also time out long after the ranks have met.
    if line.phrase.contains("Error: ") && evidence.has(Fact::Computes) {
        evidence.record(Clue::Of(RankStuck, Ambiguous), line);
    } else if !is_late {
        evidence.record(Clue::Of(RendezvousFailed, Ambiguous), line);
    }
    evidence.record(Clue::Victim, line);
    Some(())
}
