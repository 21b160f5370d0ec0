//! Rules for ranks that disagree, or wait for each other.

use super::{Rule, read, shows};
use crate::explain::Cause::*;
use crate::explain::evidence::Weight::*;
use crate::explain::evidence::{Clue, Death, Evidence, Fact, Topic};
use crate::explain::line::{Line, leading, trailing, word};
use crate::explain::phrases;
use crate::explain::rank_map::Identity;
use crate::ras::Event;

pub const RULES: &[Rule] = &[
    read(version, &["NCCL version ", "is using nccl=="]),
    read(versions_compared, &["Mismatched NCCL version detected"]),
    shows(NcclVersionMismatch, Sure, &["version mismatch with remote peer"]),
    shows(NcclVersionMismatch, Ambiguous, &["is neither AF_INET", "Message truncated : received"]),
    read(fingerprint, &[" is running collective: ", " is running inconsistent collective: "]),
    shows(
        CollectiveMismatch,
        Sure,
        &[
            "Detected mismatch between collectives",
            "collective mismatch error",
            "message truncated : receiving",
            "DDP expects same model across all ranks",
            "appears not to match sizes of the same param",
            "op.preamble.length <= op.nbytes",
        ],
    ),
    read(watchdog, &["collective operation timeout: "]),
    read(
        told_of_timeout,
        &[
            "dump signal due to a collective timeout",
            "dump signal from another rank",
            "Received a global dump signal",
            "Received a global timeout from another rank",
        ],
    ),
    read(unique_id, &["retrieving ncclUniqueId from ["]),
    read(work, &["ast enqueued work: ", "ast enqueued NCCL work: "]),
    read(late_ranks, &["but didn't join collective", " failed to pass monitoredBarrier"]),
    read(gloo_timeout, &["ms for recv operation to complete", "ms for send operation to complete"]),
    shows(
        RankStuck,
        Ambiguous,
        &[
            "TimeoutError: RPC call to",
            "Watchdog timeout (",
            "watchdog timeout (",
            "watchdog got stuck",
            "Heartbeat monitor timed out",
            "RayChannelTimeoutError: ",
            "Engine iteration timed out",
        ],
    ),
    read(
        ras_text,
        &[
            "Communicators...",
            "considered dead (unreachable",
            "Missing communicator data",
            ") INCOMPLETE",
            ") MISMATCH",
            " ranks have ",
            " ranks reported ",
            "The missing rank",
            " managed by process ",
            "process information not found",
            " managing GPU",
        ],
    ),
    read(ras_json, &["\"communicators\":"]),
    read(ras_death, &["PEER_DEAD"]),
];

fn version(evidence: &mut Evidence, line: &Line) -> Option<()> {
    if line.after.starts_with("mismatch") {
        evidence.record(Clue::Of(NcclVersionMismatch, Ambiguous), line);
    }
    let version = line
        .after
        .split(|it: char| !it.is_ascii_digit() && it != '.')
        .next()?
        .trim_end_matches('.');
    (version.starts_with("2.") && !line.after.contains("compiled with")).then_some(())?;
    let topic =
        if line.phrase.ends_with('=') { Topic::EngineNcclVersion } else { Topic::NcclVersion };
    evidence.record_value(Clue::Claim(topic), line, version);
    Some(())
}

/// …: rank 0 version 22809 rank 1 version 23007
fn versions_compared(evidence: &mut Evidence, line: &Line) -> Option<()> {
    evidence.record(Clue::Of(NcclVersionMismatch, Sure), line);
    for claim in line.after.split("rank ").skip(1) {
        let code: u32 = leading(claim.split_once("version ")?.1)?;
        let version = format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
        let who = Identity::rank(leading(claim)?);
        evidence.record_for(Clue::Claim(Topic::NcclVersion), who, line, &version);
    }
    Some(())
}

/// Rank 3 is running collective: CollectiveFingerPrint(SequenceNumber=17, OpType=…
fn fingerprint(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let ends = [", TensorDeviceTypes", ", but Rank", ")"];
    let end = ends.iter().filter_map(|it| line.after.find(it)).min()?;
    let call = line.after[..end].trim_start_matches("CollectiveFingerPrint(");
    let who = Identity::rank(trailing(line.before)?);
    evidence.record_for(Clue::Claim(Topic::Fingerprint), who, line, call);
    Some(())
}

/// …timeout: WorkNCCL(SeqNum=5, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=…
fn watchdog(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let field = |label| line.word_after(label).unwrap_or("?");
    let mut call = field("SeqNum=").to_owned();
    // In a line that was cut short, the call would seem to differ from those of the other ranks.
    if line.has("NumelOut=") || line.has("Timeout(ms)") {
        call += &format!(" {} of {}", field("OpType="), field("NumelIn="));
    }
    evidence.record_value(Clue::Claim(Topic::TimedOut), line, &call);
    evidence.record(Clue::Victim, line);
    evidence.record(Clue::Failure, line);
    Some(())
}

fn told_of_timeout(evidence: &mut Evidence, line: &Line) -> Option<()> {
    evidence.record(Clue::Fact(Fact::ToldOfTimeout), line);
    evidence.record_failure(line);
    Some(())
}

/// [1] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value
/// store by key '0', but store->get('0') got error: …
///
/// The ranks have met by then. The one that is named has not come to its first collective, or is
/// gone.
fn unique_id(evidence: &mut Evidence, line: &Line) -> Option<()> {
    evidence.record(Clue::Victim, line);
    evidence.record_failure(line);
    let is_gone = line.has_any(phrases::LOST_PEER) || line.has("onnection");
    // Both numbers count within a group, which is the whole job only if the first is the writer's.
    let own = line.before.rsplit_once("] is setting up").and_then(|it| trailing(it.0));
    let writer = evidence.writer(line);
    if writer.rank.is_none() || writer.rank == own {
        let who = Identity { part: writer.part, ..Identity::rank(leading(line.after)?) };
        let clue = if is_gone { Clue::HungUp } else { Clue::Fact(Fact::NamedAsLate) };
        evidence.record_for(clue, who, line, "");
    } else if !is_gone {
        evidence.record(Clue::Of(RankStuck, Ambiguous), line);
    }
    Some(())
}

fn gloo_timeout(evidence: &mut Evidence, line: &Line) -> Option<()> {
    evidence.record(Clue::Claim(Topic::TimedOut), line);
    evidence.record(Clue::Victim, line);
    Some(())
}

/// last enqueued work: 9, last completed work: 8
fn work(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let completed = line.after.split_once("completed")?.1.split_once(':')?.1;
    let counts = format!("{} {}", word(line.after), word(completed));
    evidence.record_value(Clue::Claim(Topic::Work), line, &counts);
    Some(())
}

/// "[1, 5] finished collective #8, but didn't join…", or "Ranks 1, 5 failed to pass…"
fn late_ranks(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let list = match line.before.rsplit_once("] finished") {
        Some((start, _)) => start.rsplit_once('[')?.1,
        None => line.before.rsplit_once("Rank")?.1.trim_start_matches('s'),
    };
    for rank in list.split(',').filter_map(leading) {
        evidence.record_for(Clue::Fact(Fact::NamedAsLate), Identity::rank(rank), line, "");
    }
    Some(())
}

fn ras_text(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let at = evidence.position(line);
    (!line.has_any(&["PEER_", "NCCL INFO"])).then(|| evidence.ras.read_text(at, line))
}

fn ras_json(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let at = evidence.position(line);
    evidence.ras.begin_json(at);
    Some(())
}

/// Reads a RAS monitor's event. In JSON, the process is named on other lines.
fn ras_death(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let peer = Event::parse(line.text).map(|it| it.peer).unwrap_or_default();
    let host = peer.host.and_then(|it| evidence.rank_map.host(&it));
    let who = Identity { host, ..evidence.writer(line).process(peer.pid) };
    evidence.record_for(Clue::Death(Death::Crashed), who, line, "");
    Some(())
}
