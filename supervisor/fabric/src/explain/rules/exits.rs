//! Rules for processes that end, and for the peers that notice.

use super::{Rule, fact, note, read};
use crate::explain::evidence::{Clue, Death, Evidence, Fact};
use crate::explain::line::{Line, leading, trailing, word};
use crate::explain::phrases;
use crate::explain::rank_map::{CERTAIN, GUESSED, Identity};

pub const RULES: &[Rule] = &[
    note(
        Clue::Death(Death::Crashed),
        &["*** SIGSEGV received", "*** SIGBUS received", "Caught signal 11 ", "Caught signal 7 "],
    ),
    read(
        shell_report,
        &["Segmentation fault (core dumped)", "Segmentation fault      (core dumped)"],
    ),
    read(kernel_report, &["]: segfault at "]),
    read(exception, &["Error: ", "Exception: "]),
    fact(Fact::Traceback, &["Traceback (most recent call last)"]),
    fact(Fact::IgnoredException, &["Exception ignored "]),
    read(crash, phrases::CRASH),
    read(last_words, &["watchdog thread terminated with exception: "]),
    read(
        own_error,
        &[
            "illegal memory access was encountered",
            "illegal instruction was encountered",
            "device-side assert triggered",
            "unspecified launch failure",
            "CUDA error: misaligned address",
            "GGML_ASSERT(",
        ],
    ),
    read(deepspeed_report, &["exits with return code = "]),
    read(subprocess_report, &["died with <Signals.SIG"]),
    read(torchrun_failure, &["failed (exitcode: "]),
    read(torchrun_summary, &["  host      : ", "  rank      : ", "  exitcode  : "]),
    read(mpirun_report, &["noticed that process rank "]),
    read(
        spawn_report,
        &[
            " terminated with signal SIG",
            " terminated with exit code ",
            " terminated with the following error",
        ],
    ),
    read(slurm_report, &["srun: error: "]),
    read(ray_report, &["Worker PID: "]),
    read(compose_report, &[" exited with code 137", " exited with code 139"]),
    read(engine_report, phrases::DEAD_CHILD),
    read(hung_up, phrases::LOST_PEER),
    read(failure, phrases::FATAL_TRACEBACK),
    read(failure, phrases::WORKER_TRACEBACK),
    read(
        failure,
        &[
            "Test NCCL failure",
            "Test CUDA failure",
            "NCCL error",
            "NCCL Error ",
            "DistBackendError",
            "DistNetworkError: ",
            "DistStoreError: ",
            "ChildFailedError",
            "EngineDeadError",
            "ActorDiedError",
            "exited with non-zero status",
            "Engine core initialization failed",
            "Error executing method",
            "Received sigquit from a child",
            "It usually means one child failed",
        ],
    ),
];

fn failure(evidence: &mut Evidence, line: &Line) -> Option<()> {
    (!line.is_warning()).then(|| evidence.record_failure(line))
}

fn crash(evidence: &mut Evidence, line: &Line) -> Option<()> {
    match (line.phrase, word(line.after)) {
        ("Fatal Python error: ", "Segmentation" | "Bus" | "Illegal") => {
            evidence.record(Clue::Death(Death::Crashed), line);
            Some(())
        }
        ("what():", _) => last_words(evidence, line),
        // Compilers and Slurm write this too. The errors of arguments have rules of their own.
        (": error: ", _) => None,
        _ => failure(evidence, line),
    }
}

/// Reads the C++ exception that ends a process.
fn last_words(evidence: &mut Evidence, line: &Line) -> Option<()> {
    if !phrases::is_relayed(line.after) && !line.after.contains("timeout") {
        return own_error(evidence, line);
    }
    evidence.record(Clue::Victim, line);
    failure(evidence, line)
}

/// Reads an error that no process survives, and that no peer can have caused.
fn own_error(evidence: &mut Evidence, line: &Line) -> Option<()> {
    (!evidence.part().is_stopping).then_some(())?;
    evidence.record(Clue::Death(Death::Raised), line);
    evidence.record_failure(line);
    Some(())
}

/// ['python', 'train.py', '--local_rank=7'] exits with return code = -9
///
/// The command is that of the last rank to start, whichever has failed.
fn deepspeed_report(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let who = Identity { part: evidence.position(line).part, ..Identity::default() };
    exited(evidence, line, who, leading(line.after)?)
}

/// CalledProcessError: Command '[…]' died with <Signals.SIGKILL: 9>.
fn subprocess_report(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let signal: i32 = leading(line.after.split_once(':')?.1)?;
    let who = evidence.writer(line);
    line.is_error().then(|| exited(evidence, line, who, signal.wrapping_neg()))?
}

/// A worker died… Worker IP address: 10.0.0.2 Worker port: 10003 Worker PID: 742 …
fn ray_report(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let host = evidence.rank_map.host(line.word_after("Worker IP address: ")?);
    let who = Identity { host, ..evidence.writer(line).process(leading(line.after)) };
    exited(evidence, line, who, 1)
}

/// Reads a container's exit from Compose. It is weak evidence, since `docker stop` gives the same
/// code.
fn compose_report(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let name = line.before.rsplit(' ').next()?;
    let likely_rank = name.strip_prefix("rank").and_then(leading);
    let who = Identity { host: evidence.rank_map.host(name), likely_rank, ..evidence.writer(line) };
    evidence.record_for(Clue::Death(Death::Logged), who, line, "");
    Some(())
}

fn shell_report(evidence: &mut Evidence, line: &Line) -> Option<()> {
    (!line.has("srun")).then_some(())?;
    let who = Identity { pid: trailing(line.before), ..evidence.writer(line) };
    evidence.record_for(Clue::Death(Death::Crashed), who, line, "");
    Some(())
}

/// python3[4477]: segfault at 0 ip …, which may be of any program on the machine
fn kernel_report(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let who = evidence.writer(line).process(trailing(line.before));
    evidence.record_for(Clue::Death(Death::Logged), who, line, "");
    Some(())
}

fn exception(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let (start, class) = line.before.rsplit_once(' ').unwrap_or(("", line.before));
    (word(class) == class.trim_end_matches('.') && !class.ends_with("Signal")).then_some(())?;
    // PyTorch puts the rank before an exception only once nothing has caught it.
    let is_uncaught = start
        .strip_suffix("]:")
        .and_then(|it| it.rsplit_once('['))
        .is_some_and(|it| it.1.starts_with("rank"));
    let message = &line.text[start.len()..];
    (!evidence.part().is_stopping).then_some(())?;
    if is_uncaught {
        evidence.record_failure(line);
    } else if start.is_empty() || start.trim_end().ends_with([')', '|']) {
        evidence.record_value(Clue::Fact(Fact::BareException), line, message);
    }
    if phrases::is_relayed(message) {
        evidence.record(Clue::Victim, line);
    } else if is_uncaught {
        evidence.record(Clue::Death(Death::Raised), line);
    } else if !class.is_empty() && !line.has_any(&["APIServer", "Warning", "WARNING"]) {
        evidence.record(Clue::Death(Death::Logged), line);
    }
    Some(())
}

/// failed (exitcode: -9) local_rank: 1 (pid: 2251) of binary: …
fn torchrun_failure(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let who = evidence.writer(line).process(line.number_after("(pid: "));
    let who = Identity { likely_rank: line.number_after("local_rank: "), ..who };
    exited(evidence, line, who, leading(line.after)?)
}

fn torchrun_summary(evidence: &mut Evidence, line: &Line) -> Option<()> {
    match line.phrase.split_whitespace().next()? {
        "host" => evidence.summarised.host = evidence.rank_map.host(word(line.after)),
        "rank" => evidence.summarised.rank = leading(line.after),
        _ => {
            let (part, pid) = (evidence.position(line).part, line.number_after("(pid: "));
            let who = Identity { part, pid, ..evidence.summarised };
            evidence.rank_map.learn(who, who.rank?, CERTAIN);
        }
    }
    Some(())
}

/// …process rank 2 with PID 0 on node n1 exited on signal 9 (Killed).
fn mpirun_report(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let who =
        Identity { part: evidence.position(line).part, ..Identity::rank(leading(line.after)?) };
    exited(evidence, line, who, line.number_after::<i32>("on signal ").map_or(1, i32::wrapping_neg))
}

/// torch.multiprocessing: process 1 terminated with signal SIGKILL
fn spawn_report(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let who = Identity {
        likely_rank: Some(trailing(line.before)?),
        ..evidence.writer(line).process(None)
    };
    let code = match word(line.after) {
        "SEGV" | "KILL" | "BUS" => -9,
        "TERM" | "INT" => -15,
        _ => 1,
    };
    exited(evidence, line, who, code)
}

/// srun: error: n1: task 3: Segmentation fault
fn slurm_report(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let who = Identity {
        likely_rank: Some(line.number_after(": task ")?),
        ..evidence.writer(line).process(None)
    };
    // Slurm kills the rest once one has failed.
    let is_first = !evidence.has_failed();
    let code = if line.has_any(&["Segmentation", "Bus error"]) || (line.has("Killed") && is_first) {
        -9
    } else {
        line.has_any(&["Exited with", "Aborted"]).then_some(1)?
    };
    exited(evidence, line, who, code)
}

/// "Worker proc VllmWorker-0 died unexpectedly", or "Rank 0 scheduler is dead"
fn engine_report(evidence: &mut Evidence, line: &Line) -> Option<()> {
    // vLLM also prints this when a script ends normally. If it matters, an EngineDeadError follows.
    (!line.has("shutting down client")).then_some(())?;
    let who =
        Identity { likely_rank: trailing(line.before), ..evidence.writer(line).process(None) };
    let who = if line.has_any(&["VllmWorker-", "Rank "]) { who } else { who.process(None) };
    let is_first = !evidence.has_failed();
    exited(evidence, line, who, if is_first && who.likely_rank.is_some() { -9 } else { 1 })
}

/// Records an exit that a launcher reported. A negative code is a signal.
fn exited(evidence: &mut Evidence, line: &Line, who: Identity, code: i32) -> Option<()> {
    let death = match code {
        0 | -2 | -15 => return None,
        _ if evidence.part().is_stopping => return None,
        -4 | -7 | -8 | -9 | -11 => Death::Crashed,
        _ => Death::Reported,
    };
    if let Some(rank) = who.likely_rank.filter(|_| who.pid.is_some()) {
        evidence.rank_map.learn(who, rank, GUESSED);
    }
    evidence.record_for(Clue::Death(death), who, line, "");
    evidence.record_for(Clue::Failure, who, line, "");
    Some(())
}

/// Reads a lost connection. These lines also appear when a healthy job shuts down, but then not as
/// exceptions.
fn hung_up(evidence: &mut Evidence, line: &Line) -> Option<()> {
    evidence.record(Clue::Victim, line);
    if line.has("RuntimeError: ") || line.phrase.contains("crashed") {
        evidence.record_failure(line);
    }
    let peer = if line.phrase.contains("closed") {
        line.after
    } else {
        // `contains` is much the quicker, and most such lines name no peer.
        line.before.contains(" from").then(|| line.before.rsplit_once(" from"))??.1
    };
    let host = Some(evidence.rank_map.host(word(peer.trim_start_matches([' ', '['])))?);
    let who = Identity { host, part: evidence.position(line).part, ..Identity::default() };
    evidence.record_for(Clue::HungUp, who, line, "");
    Some(())
}
