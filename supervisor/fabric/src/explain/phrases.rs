//! The phrases that say who failed. The follower, on which live blame rests, and the rules of
//! `explain` both read them from here.

pub use ringkeeper_core::signal::LOST_PEER_PHRASES as LOST_PEER;

/// An engine's process cannot go on, and is about to print a traceback.
pub const FATAL_TRACEBACK: &[&str] = &[
    "WorkerProc failed",
    "EngineCore failed to start",
    "EngineCore encountered a fatal error",
    "Scheduler hit an exception",
    "DetokenizerManager hit an exception",
    "DataParallelController hit an exception",
];

/// A call has failed in a vLLM worker, which lives on. So may its engine.
pub const WORKER_TRACEBACK: &[&str] = &["WorkerProc hit an exception"];

/// An engine's launcher has noticed that one of its children is dead.
pub const DEAD_CHILD: &[&str] = &[
    " died unexpectedly",
    "engine core exited unexpectedly",
    " crashed with exit code ",
    " scheduler is dead",
    "Scheduler or DataParallelController ",
];

/// A runtime, a parser of arguments or llama.cpp states why it is ending its process.
pub const CRASH: &[&str] = &[
    "what():",
    "Fatal Python error: ",
    ": error: ",
    "failed to open GGUF file",
    "error loading model",
];

/// An exception with any of these only passes on what happened elsewhere.
const RELAYED_ERROR: &[&str] = &[
    "NCCL",
    "nccl",
    "gloo",
    "Gloo",
    "distributed.",
    "c10d",
    "socket",
    "Socket",
    "onnection",
    "imed out",
    "Timeout",
    "EOFError",
    "Barrier",
    "ChildFailed",
    "EngineDead",
    "initialization failed",
    "ancelled",
    "ray.exceptions",
];

/// Whether an error's message only passes on what happened in another process.
pub fn is_relayed(message: &str) -> bool {
    RELAYED_ERROR.iter().chain(LOST_PEER).any(|it| message.contains(it))
}
