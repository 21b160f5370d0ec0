//! Rules for lines that are no trouble in themselves: which process is which rank, and whether the
//! job makes progress.

use super::{Rule, read};
use crate::explain::evidence::{Clue, Evidence, Fact, Hit};
use crate::explain::line::{Line, leading, trailing, word};
use crate::explain::rank_map::{CERTAIN, GUESSED, Identity};

pub const RULES: &[Rule] = &[
    read(communicator, &[" nranks ", " nRanks "]),
    read(process_group, &["world_size="]),
    read(lightning_member, &["GLOBAL_RANK: "]),
    read(gloo_member, &["[Gloo] Rank "]),
    read(worker, &["(Worker_TP", "(Worker_PP", "(VllmWorker rank"]),
    read(section, &["==> "]),
    read(prompt, &["dmesg", "journalctl"]),
    read(test_command, &["_perf ", "_perf_mpi "]),
    read(test_name, &["Collective test starting: "]),
    read(test_rank, &[" Pid "]),
    read(test_result, &["Avg bus bandwidth"]),
    read(goes_on, &["Init COMPLETE", "distributed processes registered"]),
    read(ready, &["Application startup complete", "server is fired up", "server is listening on"]),
    read(throughput, &["generation throughput", "Decode batch"]),
    read(response, &["\" 200 OK"]),
    read(
        computes,
        &[
            "Processed prompts: 100%",
            "Training completed",
            "exits successfully.",
            "worker group successfully finished",
        ],
    ),
];

/// comm 0x… rank 2 nranks 4 cudaDev 2 busId b1000
fn communicator(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let (rank, size) = (trailing(line.before)?, leading(line.after)?);
    let who = evidence.writer(line);
    evidence.rank_map.learn(who, rank, size);
    evidence.rank_map.world_size = evidence.rank_map.world_size.max(size);
    if line.phrase == " nRanks " {
        let nodes: u32 = line.number_after("nNodes ")?;
        let fact = if nodes > 1 { Fact::SpansNodes } else { Fact::HasOneNode };
        evidence.record_for(Clue::Fact(fact), Identity::default(), line, "");
    } else {
        let bus = u64::from_str_radix(word(line.after.split_once("busId ")?.1), 16).ok()?;
        evidence.rank_map.learn_gpu(who, bus, rank);
    }
    Some(())
}

/// world_size=2 rank=1 local_rank=0 distributed_init_method=tcp://10.0.0.1:29500
fn process_group(evidence: &mut Evidence, line: &Line) -> Option<()> {
    evidence.rank_map.world_size = evidence.rank_map.world_size.max(leading(line.after)?);
    let (rank, mut who) = (line.number_after(" rank=")?, evidence.writer(line));
    if let Some(head) = line.word_after("tcp://").filter(|it| rank == 0 && !it.starts_with("127."))
    {
        evidence.rank_map.alias(head, who.host);
        who.host = who.host.or(evidence.rank_map.host(head));
    }
    evidence.rank_map.learn(who, rank, CERTAIN);
    Some(())
}

/// GLOBAL_RANK: 2, MEMBER: 3/4
fn lightning_member(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let who = evidence.writer(line);
    evidence.rank_map.learn(who, leading(line.after)?, CERTAIN);
    evidence.rank_map.world_size = leading(line.after.split_once('/')?.1)?;
    Some(())
}

/// [Gloo] Rank 0 is connected to 3 peer ranks
fn gloo_member(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let size = line.number_after::<u32>("connected to ")?.checked_add(1)?;
    evidence.rank_map.world_size = evidence.rank_map.world_size.max(size);
    Some(())
}

fn worker(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let who = evidence.writer(line);
    evidence.rank_map.learn(who, who.likely_rank?, GUESSED);
    Some(())
}

/// Reads the heading that `head` and `tail` put between files.
fn section(evidence: &mut Evidence, line: &Line) -> Option<()> {
    evidence.begin_section(line.after.strip_suffix(" <==").filter(|_| line.before.is_empty())?);
    Some(())
}

/// Reads the host from a shell prompt. The kernel's lines name no host, but the command that
/// printed them may.
fn prompt(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let host = line.before.split_once("ssh ").map_or(line.before, |it| it.1);
    let host = host.split_once('@').map(|it| it.1).or(line.has("ssh ").then_some(host))?;
    evidence.part().prompt_host = evidence.rank_map.host(word(host));
    Some(())
}

fn test_command(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let has_launcher = line.has_any(&["mpirun", "mpiexec", "srun"]);
    (has_launcher || line.after.trim_start().starts_with('-'))
        .then(|| evidence.nccl_tests.launched(has_launcher))
}

fn test_name(evidence: &mut Evidence, line: &Line) -> Option<()> {
    evidence.nccl_tests.began(word(line.after));
    Some(())
}

/// #  Rank  1 Group  0 Pid  7764 on  node1 device  0 [0x65] NVIDIA …
fn test_rank(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let (rank, at) = (line.number_after(" Rank ")?, evidence.position(line));
    let host = evidence.rank_map.host(word(line.after.split_once(" on ")?.1));
    let who =
        Identity { part: at.part, host, pid: Some(leading(line.after)?), ..Identity::default() };
    evidence.rank_map.learn(who, rank, CERTAIN);
    evidence.rank_map.world_size = evidence.rank_map.world_size.max(rank.saturating_add(1));
    evidence.nccl_tests.listed(rank, Hit::new(who, at, line, ""));
    Some(())
}

fn test_result(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let is_idle = line.word_after(": ")?.parse() == Ok(0.0);
    let idle = is_idle.then(|| Hit::new(Identity::default(), evidence.position(line), line, ""));
    evidence.nccl_tests.ended(idle);
    computes(evidence, line)
}

fn ready(evidence: &mut Evidence, line: &Line) -> Option<()> {
    if !evidence.has_failed() {
        evidence.part().ready = line.number;
    }
    computes(evidence, line)
}

fn throughput(evidence: &mut Evidence, line: &Line) -> Option<()> {
    // A dead engine's server goes on reporting, with no tokens.
    (!line.after.starts_with(": 0.0 ")).then_some(())?;
    evidence.part().step(line.number);
    computes(evidence, line)
}

fn response(evidence: &mut Evidence, line: &Line) -> Option<()> {
    // A dead engine's server still answers GET.
    line.has("POST").then(|| computes(evidence, line))?
}

/// Records a line that shows the job getting further, if only with its start.
fn goes_on(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let part = evidence.part();
    (part.progress, part.silent_minutes) = (line.number, 0);
    Some(())
}

/// Records a line that shows the job at its work.
pub fn computes(evidence: &mut Evidence, line: &Line) -> Option<()> {
    goes_on(evidence, line)?;
    (!evidence.has(Fact::Computes)).then(|| evidence.record(Clue::Fact(Fact::Computes), line))
}
