//! The long-lived processes, which are hidden commands of this binary.
//!
//! The controller starts its machine's nodes, and each revives the other. On a lone machine they
//! exit with the last job. Under a service, reviving is left to systemd.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use ringkeeper_client::Failure;
use ringkeeper_host::{Home, Lock, program};
use ringkeeper_machine::daemons::{start, start_controller};
use ringkeeper_machine::{Settings, damaged_state, gpus};
use ringkeeper_monitor::daemon_log::{self, Timestamps};
use ringkeeper_proto::{env, local};
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};

#[derive(clap::Subcommand)]
pub enum Command {
    #[command(hide = true)]
    Controller {
        #[arg(long)]
        service: bool,
    },
    /// Runs a node's daemon, by default that of the machine's first node.
    #[command(hide = true)]
    Node {
        name: Option<String>,
        #[arg(long)]
        service: bool,
    },
    #[command(hide = true)]
    Keeper,
    #[command(hide = true)]
    TaskRunner { node: String, id: u64 },
    #[command(hide = true)]
    Gateway { run: u64, journal: PathBuf, listen: SocketAddr },
}

pub async fn run(home: Home, command: Command) -> Result<(), Failure> {
    // The path is read now, before an upgrade can replace the file.
    program::path();
    match command {
        Command::Gateway { .. } => ringkeeper_host::process::return_large_blocks(),
        _ => ringkeeper_host::process::raise_priority(),
    }
    match command {
        Command::Controller { service } => {
            let _log = daemon_log::init(&home, Timestamps::Own);
            run_controller(home, service).await
        }
        Command::Node { name, service } => {
            let _log = daemon_log::init(&home, Timestamps::Own);
            run_node(home, name, service).await
        }
        Command::Keeper => Ok(ringkeeper_node::keeper::run().await?),
        Command::TaskRunner { node, id } => match node_config(home, node, false)? {
            Some(config) => Ok(ringkeeper_node::tasks::run(config, id).await?),
            None => Ok(()),
        },
        Command::Gateway { run, journal, listen } => {
            let _log = daemon_log::init(&home, Timestamps::ByKeeper);
            let mut terminations = signal(SignalKind::terminate())?;
            let controller = local::channel(&home.controller_socket());
            let serve = std::env::var(env::SERVE).unwrap_or_default();
            let unreadable =
                |error| Failure::failed(format_args!("cannot read {}: {error}", env::SERVE));
            let job = serde_json::from_str(&serve).map_err(unreadable)?;
            let options = serde_json::from_str(&serve).map_err(unreadable)?;
            let config = ringkeeper_gateway::Config { run, listen, controller, journal, job };
            let terminated = async move { terminations.recv().await.unwrap_or(()) };
            Ok(ringkeeper_gateway::run_with(config, options, terminated).await?)
        }
    }
}

async fn run_controller(home: Home, is_service: bool) -> Result<(), Failure> {
    let Some(lock) = take_lock(&home, &home.controller_lock(), is_service)? else { return Ok(()) };
    let settings = Settings::load(&home)?;
    damaged_state::check_not_truncated(&home, &settings)?;
    let machine = settings.machine();
    let config = ringkeeper_control::Config {
        home: home.clone(),
        machine: machine.clone(),
        local_nodes: settings.nodes(),
        stays: is_service || settings.membership.is_some(),
        etcd: settings.etcd,
        membership: settings.membership,
    };
    // Only the first node has a unit.
    let revive_node = |name: &str| {
        if !is_service || name != machine {
            warn_unless(start(&home, &home.node_lock(name), &["node", name]));
        }
    };
    let mut terminations = signal(SignalKind::terminate())?;
    let terminated = async { terminations.recv().await.unwrap_or(()) };
    Ok(ringkeeper_control::run(config, lock, revive_node, terminated).await?)
}

async fn run_node(home: Home, name: Option<String>, is_service: bool) -> Result<(), Failure> {
    let name = name.map_or_else(|| Settings::load(&home).map(|it| it.machine()), Ok)?;
    let Some(_lock) = take_lock(&home, &home.node_lock(&name), is_service)? else { return Ok(()) };
    let Some(config) = node_config(home, name, is_service)? else { return Ok(()) };
    Ok(ringkeeper_node::run(config).await?)
}

/// Returns `None` if the machine no longer has a node of that name.
fn node_config(
    home: Home,
    name: String,
    is_service: bool,
) -> Result<Option<ringkeeper_node::Config>, Failure> {
    let settings = Settings::load(&home)?;
    let Some(index) = settings.nodes().iter().position(|node| *node == name) else {
        return Ok(None);
    };
    let is_on_call = !is_service && index > 0 && settings.membership.is_none();
    let may_revive = !is_service && index == 0 || is_on_call && !settings.has_service;
    Ok(Some(ringkeeper_node::Config {
        home: home.clone(),
        name,
        machine: settings.machine(),
        address: settings.ring_address().to_string(),
        probe_key: settings.secret().key_for("probes"),
        gpus: gpus::share(&gpus::of_machine(&settings), index, settings.local_nodes),
        is_spare: settings.is_spare,
        is_on_call,
        program: program::path().into(),
        controller: local::keepalive_channel(&home.controller_socket()),
        revive_controller: Box::new(move || {
            if may_revive {
                // The controller may merely be stopped.
                Lock::holder(&home.controller_lock()).inspect(|it| it.signal(Signal::CONT));
                warn_unless(start_controller(&home));
            }
        }),
    }))
}

/// A daemon takes its lock before it reads the settings, so a command that changes them finds every
/// daemon that has the old ones.
fn take_lock(home: &Home, lock: &Path, is_service: bool) -> io::Result<Option<Lock>> {
    home.create()?;
    if is_service { Lock::wait(lock).map(Some) } else { Lock::take(lock) }
}

fn warn_unless(started: io::Result<()>) {
    if let Err(error) = started {
        tracing::warn!("cannot start {}: {error}", program::path().display());
    }
}
