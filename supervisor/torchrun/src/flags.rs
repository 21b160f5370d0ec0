//! torchrun's flags, in both spellings and as `PET_*` variables, and a few of our own.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::builder::FalseyValueParser;
use ringkeeper_core::spec::IdleTimeout;

use crate::output::Streams;

/// The arguments of `supervisor run`.
#[derive(clap::Args)]
#[command(infer_long_args = true, args_override_self = true)]
#[command(after_help = "Example: supervisor run --nproc-per-node 4 train.py --epochs 3")]
pub struct Args {
    /// The script, and then its own arguments
    #[arg(value_name = "SCRIPT", trailing_var_arg = true)]
    #[arg(required_unless_present = "print_completion")]
    pub script: Vec<String>,
    /// How many machines run this line: N, or MIN:MAX
    #[arg(long, env = "PET_NNODES", value_name = "N", default_value = "1")]
    pub nnodes: NodeRange,
    /// Ranks on each: a number, gpu, cpu or auto
    #[arg(long, alias = "nproc_per_node", env = "PET_NPROC_PER_NODE")]
    #[arg(value_name = "N", default_value = "1")]
    pub nproc_per_node: String,
    /// One machine, whatever the --rdzv flags say
    #[arg(long, env = "PET_STANDALONE", value_parser = FalseyValueParser::new())]
    pub standalone: bool,
    /// This machine's place, with the static backend
    #[arg(long, alias = "node_rank", env = "PET_NODE_RANK", value_name = "N", default_value = "0")]
    pub node_rank: usize,
    /// Where node 0 is, with the static backend [default: 127.0.0.1]
    #[arg(long, alias = "master_addr", env = "PET_MASTER_ADDR", value_name = "HOST")]
    pub master_addr: Option<String>,
    /// Its port [default: 29500, and a free one for a single machine]
    #[arg(long, alias = "master_port", env = "PET_MASTER_PORT", value_name = "PORT")]
    pub master_port: Option<u16>,
    /// static or c10d
    #[arg(long, alias = "rdzv_backend", env = "PET_RDZV_BACKEND")]
    #[arg(value_name = "NAME", default_value = "static")]
    pub rdzv_backend: String,
    /// Where the machines meet
    #[arg(long, alias = "rdzv_endpoint", env = "PET_RDZV_ENDPOINT")]
    #[arg(value_name = "HOST[:PORT]", default_value = "", hide_default_value = true)]
    pub rdzv_endpoint: String,
    /// The job's name [default: the script's]
    #[arg(long, alias = "rdzv_id", env = "PET_RDZV_ID", value_name = "ID")]
    pub rdzv_id: Option<String>,
    /// join_timeout, last_call_timeout and is_host
    #[arg(long, alias = "rdzv_conf", env = "PET_RDZV_CONF")]
    #[arg(value_name = "KEY=VALUE,...", default_value = "", hide_default_value = true)]
    pub rdzv_conf: String,
    /// The address at which other machines reach this one
    #[arg(long, alias = "local_addr", env = "PET_LOCAL_ADDR", value_name = "HOST")]
    pub local_addr: Option<String>,
    /// Restarts in all [default: 5 in a row without progress]
    #[arg(long, alias = "max_restarts", env = "PET_MAX_RESTARTS")]
    #[arg(value_name = "N", value_parser = clap::value_parser!(u32).range(..=1_000_000))]
    pub max_restarts: Option<u32>,
    /// The value of ROLE_NAME
    #[arg(long, env = "PET_ROLE", value_name = "NAME", default_value = "default")]
    pub role: String,
    /// SCRIPT is a module, as for python -m
    #[arg(long, short = 'm', env = "PET_MODULE", value_parser = FalseyValueParser::new())]
    pub module: bool,
    /// SCRIPT is a program of its own
    #[arg(long, alias = "no_python", env = "PET_NO_PYTHON")]
    #[arg(value_parser = FalseyValueParser::new())]
    pub no_python: bool,
    /// SCRIPT is a Python script, even with --no-python
    #[arg(long, alias = "run_path", env = "PET_RUN_PATH", value_parser = FalseyValueParser::new())]
    pub run_path: bool,
    /// Give each rank LOCAL_RANK=0 and only its own GPU
    #[arg(long, alias = "virtual_local_rank", env = "PET_VIRTUAL_LOCAL_RANK")]
    #[arg(value_parser = FalseyValueParser::new())]
    pub virtual_local_rank: bool,
    /// Where the files of --redirects and --tee go
    #[arg(long, alias = "log_dir", env = "PET_LOG_DIR", value_name = "FOLDER")]
    pub log_dir: Option<PathBuf>,
    /// Write to files in place of the terminal: 1 output, 2 errors, 3 both, or 0:1,1:3 by rank
    #[arg(long, short = 'r', env = "PET_REDIRECTS", value_name = "STREAMS", default_value = "0")]
    pub redirects: Streams,
    /// Write to both, in the same notation
    #[arg(long, short = 't', env = "PET_TEE", value_name = "STREAMS", default_value = "0")]
    pub tee: Streams,
    /// Put before lines under --tee [default: [${role_name}${local_rank}]:]
    #[arg(long, alias = "log_line_prefix_template", env = "PET_LOG_LINE_PREFIX_TEMPLATE")]
    #[arg(value_name = "TEXT")]
    pub log_line_prefix_template: Option<String>,
    /// Show only these local ranks
    #[arg(long, alias = "local_ranks_filter", env = "PET_LOCAL_RANKS_FILTER")]
    #[arg(value_name = "0,1,...", default_value = "", hide_default_value = true)]
    pub local_ranks_filter: String,
    /// Copy the lines under --tee that hold one of these to filtered_stdout.log
    #[arg(long, alias = "duplicate_stdout_filters", env = "PET_DUPLICATE_STDOUT_FILTERS")]
    #[arg(value_name = "A,B")]
    pub duplicate_stdout_filters: Option<String>,
    /// The same, to filtered_stderr.log
    #[arg(long, alias = "duplicate_stderr_filters", env = "PET_DUPLICATE_STDERR_FILTERS")]
    #[arg(value_name = "A,B")]
    pub duplicate_stderr_filters: Option<String>,
    /// The signals that are passed on to the ranks, and end the job
    #[arg(long, alias = "signals_to_handle", env = "PET_SIGNALS_TO_HANDLE")]
    #[arg(value_name = "LIST", default_value = "SIGTERM,SIGINT,SIGHUP,SIGQUIT")]
    pub signals_to_handle: String,
    /// From that signal to SIGKILL [default: 30]
    #[arg(long, alias = "shutdown_timeout", env = "PET_SHUTDOWN_TIMEOUT", value_name = "SECONDS")]
    pub shutdown_timeout: Option<u32>,

    /// Accepted for compatibility with torchrun, and ignored
    #[arg(long, alias = "monitor_interval", env = "PET_MONITOR_INTERVAL", hide = true)]
    pub monitor_interval: Option<f64>,
    /// Accepted for compatibility with torchrun, and ignored
    #[arg(long, alias = "start_method", env = "PET_START_METHOD")]
    #[arg(hide = true, value_parser = ["spawn", "fork", "forkserver"])]
    pub start_method: Option<String>,

    /// Accepted only so that it can be refused by name
    #[arg(long, alias = "event_log_handler", env = "PET_EVENT_LOG_HANDLER", hide = true)]
    pub event_log_handler: Option<String>,
    /// Accepted only so that it can be refused by name
    #[arg(long, alias = "exit_barrier_timeout", env = "PET_EXIT_BARRIER_TIMEOUT", hide = true)]
    pub exit_barrier_timeout: Option<f64>,
    /// Accepted only so that it can be refused by name
    #[arg(long, alias = "logs_specs", hide = true)]
    pub logs_specs: Option<String>,
    /// Accepted only so that it can be refused by name
    #[arg(long, alias = "numa_binding", hide = true)]
    pub numa_binding: Option<String>,
    /// Accepted only so that it can be refused by name
    #[arg(long, alias = "print_completion", hide = true)]
    pub print_completion: Option<String>,

    /// The flags that torchrun does not have.
    #[command(flatten)]
    pub extra: ExtraFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Beyond torchrun")]
pub struct ExtraFlags {
    /// How long a rank may be frozen, or a machine silent [default: 3s]
    #[arg(long, alias = "silent_timeout", value_name = "DURATION", value_parser = timeout)]
    pub silent_timeout: Option<Duration>,
    /// How long peers may wait for an idle rank [default: 60s]
    #[arg(long, alias = "collective_timeout", value_name = "DURATION", value_parser = timeout)]
    pub collective_timeout: Option<Duration>,
    /// How long they may wait for one that is working, compiling or saving [default: 10m]
    #[arg(long, alias = "busy_timeout", value_name = "DURATION", value_parser = timeout)]
    pub busy_timeout: Option<Duration>,
    /// How long all ranks may do nothing once they have made progress, or off [default: as busy]
    #[arg(long, alias = "idle_timeout", value_name = "DURATION", value_parser = idle_timeout)]
    pub idle_timeout: Option<IdleTimeout>,
    /// Keep no second process for each rank, so that a restart has to import torch
    #[arg(long, alias = "no_warm_restart", env = "RINGKEEPER_NO_WARM_RESTART")]
    #[arg(value_parser = FalseyValueParser::new())]
    pub no_warm_restart: bool,
    /// More modules for that process to import ahead, such as transformers
    #[arg(long, value_name = "A,B", conflicts_with = "no_warm_restart")]
    pub preload: Option<String>,
    /// For the Python SDK: a folder or a URL [default: checkpoints/NAME]
    #[arg(long, alias = "checkpoint_store", env = "RINGKEEPER_CHECKPOINT_STORE")]
    #[arg(value_name = "STORE")]
    pub checkpoint_store: Option<String>,
}

fn timeout(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(365 * 24 * 3600);
    let duration = humantime::parse_duration(text).ok().filter(|it| allowed.contains(it));
    duration.ok_or("write a duration from 1s to a year with its unit (ms, s, m or h), such as 30s")
}

fn idle_timeout(text: &str) -> Result<IdleTimeout, String> {
    if text.eq_ignore_ascii_case("off") {
        return Ok(IdleTimeout::Off);
    }
    timeout(text).map(IdleTimeout::Fixed).map_err(|advice| format!("{advice}, or off"))
}

/// The value of `--nnodes`: how many machines the job needs, and how many it can use.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct NodeRange {
    #[serde(rename = "least")]
    pub min: usize,
    #[serde(rename = "most")]
    pub max: usize,
}

impl FromStr for NodeRange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (min, max) = text.split_once(':').unwrap_or((text, text));
        match (min.trim().parse(), max.trim().parse()) {
            (Ok(min @ 1..), Ok(max @ ..=1024)) if min <= max => Ok(Self { min, max }),
            _ => Err("write a number from 1 to 1024, or a range such as 2:4"),
        }
    }
}
