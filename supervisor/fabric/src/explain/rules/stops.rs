//! Rules for jobs that a user or a scheduler stops, and for nodes that are lost.

use super::{Rule, read, shows};
use crate::explain::Cause::*;
use crate::explain::evidence::Weight::*;
use crate::explain::evidence::{Clue, Evidence, Fact};
use crate::explain::line::{Line, word};

pub const RULES: &[Rule] = &[
    read(
        stop,
        &[
            "Shutting down FastAPI",
            "API server: shutdown triggered",
            "KeyboardInterrupt",
            "SIGTERM received. signum",
            // The ranks of this node have all succeeded by then.
            "waiting on exit barrier",
        ],
    ),
    read(
        next_run,
        &[
            "vLLM API server version",
            "non-default args: ",
            "server_args=",
            "Setting OMP_NUM_THREADS",
            "Application startup complete",
            "Init COMPLETE",
            "distributed processes registered",
        ],
    ),
    read(
        launcher_signal,
        &[" death signal, shutting down", " got signal: ", "closing signal SIGHUP"],
    ),
    read(slurm_cancellation, &[" CANCELLED AT "]),
    read(time_limit, &["job killed: walltime", "TERM_RUNLIMIT: ", "TERM_PREEMPT: "]),
    shows(
        NodeLost,
        Secondary,
        &[
            "been marked dead because",
            "marked as dead by the GCS",
            " marked as dead.",
            "Raylet is terminated. Termination is unexpected",
            "NodeDiedError: ",
            "because its node has died",
            "node was terminated unexpectedly",
            "node it was running on is dead",
            "error: Node failure on ",
            "lost communication with a remote daemon",
        ],
    ),
];

fn stop(evidence: &mut Evidence, _: &Line) -> Option<()> {
    evidence.part().is_stopping = !evidence.has_failed();
    Some(())
}

/// Reads the start of a run, which may be appended to the log of one that was stopped.
fn next_run(evidence: &mut Evidence, _: &Line) -> Option<()> {
    evidence.part().is_stopping = false;
    Some(())
}

fn stopped(evidence: &mut Evidence, line: &Line, fact: Fact) -> Option<()> {
    evidence.record(Clue::Fact(fact), line);
    stop(evidence, line)
}

fn time_limit(evidence: &mut Evidence, line: &Line) -> Option<()> {
    stopped(evidence, line, Fact::WasCutShort)
}

/// Reads the signal that torchrun got: "Received 1 death signal", "Received Signals.SIGHUP death
/// signal", or "Process 7 got signal: 1".
fn launcher_signal(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let signal = match line.phrase {
        " got signal: " => line.has("SignalException").then(|| word(line.after))?,
        "closing signal SIGHUP" => "SIGHUP",
        _ => line.before.rsplit([' ', '.']).next()?,
    };
    match signal {
        "1" | "SIGHUP" => stopped(evidence, line, Fact::WasCutShort),
        "2" | "SIGINT" => stop(evidence, line),
        _ => stopped(evidence, line, Fact::WasCancelled),
    }
}

/// *** JOB 7 ON node1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***
fn slurm_cancellation(evidence: &mut Evidence, line: &Line) -> Option<()> {
    if line.has_any(&["TIME LIMIT", "PREEMPTION", "JOB REQUEUE"]) {
        stopped(evidence, line, Fact::WasCutShort)
    } else if line.has("NODE FAILURE") {
        evidence.record(Clue::Of(NodeLost, Secondary), line);
        Some(())
    } else {
        // Slurm also cancels a step, though not its job, when one of its tasks has failed.
        line.before.contains("JOB ").then(|| stopped(evidence, line, Fact::WasCancelled))?
    }
}
