//! The environment variables through which a rank learns who and where it is.

/// The rank's number, from 0.
pub const RANK: &str = "RANK";
/// How many ranks the job has.
pub const WORLD_SIZE: &str = "WORLD_SIZE";
/// How many of the job's ranks run on this node.
pub const LOCAL_WORLD_SIZE: &str = "LOCAL_WORLD_SIZE";
/// The node's Unix socket, which serves [`crate::rank`].
pub const NODE_SOCKET: &str = "RINGKEEPER_NODE_SOCKET";
/// Names this launch of the rank to its node.
pub const SLOT: &str = "RINGKEEPER_SLOT";
/// The path of the rank's counter page.
pub const PAGE: &str = "RINGKEEPER_PAGE";
/// The IP address to listen on for peers.
pub const ADDRESS: &str = "RINGKEEPER_ADDRESS";
/// The job's checkpoint store: a folder or a URL.
pub const CHECKPOINT_STORE: &str = "RINGKEEPER_CHECKPOINT_STORE";
/// A step that the run has saved, so that a store which looks empty is the wrong one.
pub const CHECKPOINT_STEP: &str = "RINGKEEPER_CHECKPOINT_STEP";
/// A private folder in the node's shared memory that outlives ranks and ends with the job.
pub const SHARED_MEMORY: &str = "RINGKEEPER_SHARED_MEMORY";
/// A file in which the rank keeps lines for an incident's evidence, such as its stack.
pub const NOTES: &str = "RINGKEEPER_NOTES";
/// Marks a warm spare, a process that is started ahead of a fault. It does what needs no rank or
/// ring, and then reads one line of standard input: a JSON object of its whole environment. If the
/// input ends instead, it exits.
pub const PARKED: &str = "RINGKEEPER_PARKED";
/// For the hook in a Python server that restarts warm: the launch's command, as a JSON list.
pub const PYTHON_SERVER: &str = "RINGKEEPER_PYTHON_SERVER";
/// Set to 1 by a job file: the hook completes the arguments of vLLM or SGLang for a fast load.
pub const FAST_LOAD: &str = "RINGKEEPER_FAST_LOAD";
/// For a gateway: its job's `[serve]` table and timeouts, as JSON.
pub const SERVE: &str = "RINGKEEPER_SERVE";
/// The job's `timeouts.collective`, in milliseconds.
pub const COLLECTIVE_TIMEOUT: &str = "RINGKEEPER_COLLECTIVE_TIMEOUT_MS";
/// Where NCCL's RAS listens. Each rank gets a port of its own.
pub const RAS: &str = "NCCL_RAS_ADDR";
