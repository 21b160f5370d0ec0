//! Rules for the errors with which vLLM, SGLang and llama.cpp refuse to start.

use super::{Rule, fact, raises, read, shows};
use crate::explain::Cause::*;
use crate::explain::evidence::Weight::*;
use crate::explain::evidence::{Clue, Evidence, Fact};
use crate::explain::line::Line;

pub const RULES: &[Rule] = &[
    raises(
        ModelNotFound,
        &[
            "Invalid repository ID or local directory",
            "is not a local folder",
            "Repo id must ",
            "Incorrect path_or_model_id",
            "does not appear to have a file named",
            "Error no file named",
            "load the configuration of",
            "Unrecognized model in ",
            "Could not detect config format",
            "No supported config format found",
            "Cannot find any model weights",
            "access a gated repo",
            "GatedRepoError: ",
            "RepositoryNotFoundError: ",
            "LocalEntryNotFoundError: ",
            "to load the files, and couldn",
            "to load this file, couldn",
        ],
    ),
    shows(ModelNotFound, Survivable, &["failed to open GGUF file"]),
    raises(
        ModelUnsupported,
        &[
            "are not supported for now",
            "does not recognize this architecture",
            "has no SGlang implementation",
            "Unknown quantization method",
            "is not supported for the current GPU",
            "Bfloat16 is only supported on",
        ],
    ),
    shows(ModelUnsupported, Survivable, &["unknown model architecture: "]),
    shows(
        InvalidArguments,
        Survivable,
        &[
            "error: unrecognized arguments: ",
            "error: argument ",
            "error: the following arguments are required",
            "error: invalid argument: ",
            "error while handling argument ",
        ],
    ),
    raises(
        InvalidArguments,
        &[
            "greater than the derived ",
            "is smaller than max_model_len",
            "is larger than max_num_batched_tokens",
            "must be divisible by tensor parallel size",
            "invalid tool call parser",
            "requires --tool-call-parser",
            "contains custom code which must be executed",
            "requires you to execute the configuration file",
        ],
    ),
    raises(
        PortInUse,
        &["[Errno 98]", "ZMQError: Address already in use", "Port is already in use"],
    ),
    shows(
        PortInUse,
        Survivable,
        &["error while attempting to bind on address", "t bind HTTP server socket"],
    ),
    shows(
        GpuOutOfMemory,
        Survivable,
        &["less than desired GPU memory utilization", "memory capacity is unbalanced"],
    ),
    read(
        small_kv_cache,
        &[
            "No available memory for the cache blocks",
            "larger than the available KV cache memory",
            "tokens that can be stored in KV cache",
            "Not enough memory. Please try to increase",
            "Not enough GPU memory for hybrid",
            "leave no GPU memory for the KV cache",
        ],
    ),
    raises(
        TooFewGpus,
        &[
            "required GPUs exceeds the total",
            "larger than the number of available GPUs",
            "Cannot provide a placement group",
            "Current node has no GPU available",
            "adjusted local rank ",
        ],
    ),
    fact(
        Fact::AwaitsGpus,
        &["Waiting for creating a placement group", "No available node types can fulfill"],
    ),
    fact(
        Fact::HasWorkers,
        &["distributed_init_method=", "Starting to load model", "Loading weights"],
    ),
    read(silent_workers, &["No available shared memory broadcast block"]),
];

fn small_kv_cache(evidence: &mut Evidence, line: &Line) -> Option<()> {
    evidence.record(Clue::Of(GpuOutOfMemory, Survivable), line);
    evidence.record(Clue::Fact(Fact::KvCacheTooSmall), line);
    Some(())
}

/// Reads the line that vLLM prints for each minute in which its workers do not answer.
fn silent_workers(evidence: &mut Evidence, line: &Line) -> Option<()> {
    const MAX_SILENT_MINUTES: u32 = 3;
    evidence.part().silent_minutes += 1;
    (evidence.part().silent_minutes >= MAX_SILENT_MINUTES)
        .then(|| evidence.record(Clue::Fact(Fact::AwaitsWorkers), line))
}
