//! The long-lived processes, which are hidden commands of this binary, and how they are started.
//!
//! The controller starts its machine's node, and each revives the other. Both exit with the last job.

use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::LazyLock;

use ringkeeper_host::{Home, Lock};
use ringkeeper_proto::local;
use tokio::signal::unix::{SignalKind, signal};

use crate::failure::Failure;

pub const LOCAL_NODE: &str = "n0";
/// A daemon's log starts over when it has outgrown this.
const LARGEST_LOG: u64 = 8 << 20;

#[derive(clap::Subcommand)]
pub enum Command {
    #[command(hide = true)]
    Controller,
    #[command(hide = true)]
    Node { name: String },
    #[command(hide = true)]
    Keeper,
    #[command(hide = true)]
    Gateway { run: u64, journal: PathBuf, listen: SocketAddr },
}

/// Our own path, as it was before any upgrade replaced the file.
pub fn program() -> &'static Path {
    static PROGRAM: LazyLock<PathBuf> =
        LazyLock::new(|| std::env::current_exe().unwrap_or_else(|_| "supervisor".into()));
    &PROGRAM
}

pub async fn run(home: Home, command: Command) -> Result<(), Failure> {
    let program = program().to_owned();
    let log = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    match command {
        Command::Controller => {
            log.init();
            let Some(_lock) = Lock::take(&home.controller_lock())? else { return Ok(()) };
            let config = ringkeeper_control::Config {
                home: home.clone(),
                local_nodes: vec![LOCAL_NODE.into()],
                revive_node: Box::new(move |name| warn_unless(start_node(&home, name))),
            };
            Ok(ringkeeper_control::run(config).await?)
        }
        Command::Node { name } => {
            log.init();
            let Some(_lock) = Lock::take(&home.node_lock(&name))? else { return Ok(()) };
            let config = ringkeeper_node::Config {
                home: home.clone(),
                name,
                machine: LOCAL_NODE.into(),
                address: "127.0.0.1".into(),
                probe_key: [0; 32],
                gpus: Vec::new(),
                is_spare: false,
                program,
                controller: local::channel(&home.controller_socket()),
                revive_controller: Box::new(move || warn_unless(start_controller(&home))),
            };
            Ok(ringkeeper_node::run(config).await?)
        }
        Command::Keeper => Ok(ringkeeper_node::keeper::run().await?),
        Command::Gateway { run, journal, listen } => {
            // Its keeper stamps the lines.
            log.without_time().init();
            let mut terminations = signal(SignalKind::terminate())?;
            let controller = local::channel(&home.controller_socket());
            let config = ringkeeper_gateway::Config { run, listen, controller, journal };
            Ok(ringkeeper_gateway::run(
                config,
                async move { terminations.recv().await.unwrap_or(()) },
            )
            .await?)
        }
    }
}

pub fn start_controller(home: &Home) -> io::Result<()> {
    start(home, &home.controller_lock(), &["controller"])
}

fn start_node(home: &Home, name: &str) -> io::Result<()> {
    start(home, &home.node_lock(name), &["node", name])
}

pub fn any_runs(home: &Home) -> bool {
    Lock::is_held(&home.controller_lock()) || Lock::is_held(&home.node_lock(LOCAL_NODE))
}

/// Starting one too many is harmless: it finds the lock taken and exits.
fn start(home: &Home, lock: &Path, arguments: &[&str]) -> io::Result<()> {
    if Lock::is_held(lock) {
        return Ok(());
    }
    let log =
        File::options().create(true).append(true).open(home.daemon_log(&arguments.join("-")))?;
    if log.metadata()?.len() > LARGEST_LOG {
        log.set_len(0)?;
    }
    let mut command = tokio::process::Command::new(program());
    command.args(arguments).env(Home::VARIABLE, home.root()).current_dir("/");
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
    // A session of its own keeps the terminal's signals away, so that it can end things in order.
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.as_std_mut().pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
    command.spawn().map(drop)
}

fn warn_unless(started: io::Result<()>) {
    if let Err(error) = started {
        tracing::warn!("cannot start {}: {error}", program().display());
    }
}
