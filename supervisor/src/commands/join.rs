//! `supervisor join`

use std::io::{self, BufRead, IsTerminal, Read};
use std::net::SocketAddr;
use std::time::Duration;

use ringkeeper_control::{Membership, Role, Store, Welcome};
use ringkeeper_host::Home;
use ringkeeper_trust::{CallError, Caller, Token};
use tokio::net::lookup_host;
use tokio::time::timeout;

use crate::client::Client;
use crate::failure::Failure;
use crate::machine::flags::{MachineFlags, check_harmless, parse_name};
use crate::machine::{Change, Settings, network};
use crate::{daemons, print};

pub const TOKEN_VARIABLE: &str = "RINGKEEPER_TOKEN";
const LONGEST_LINE: u64 = 1024;
const RESOLVE_WITHIN: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
#[command(after_help = "Example: supervisor join 10.0.0.1:7400 --token rk1.…")]
pub struct Args {
    /// As `supervisor invite` printed it. A member needs none to start its daemons again
    address: Option<String>,
    /// As `supervisor invite` printed it [default: read from standard input]
    #[arg(long, env = TOKEN_VARIABLE, hide_env_values = true)]
    token: Option<String>,
    /// This machine's name in the cluster [default: its host name]
    #[arg(long, value_parser = parse_name)]
    name: Option<String>,
    /// Take ranks only in place of a node that has failed. --spare=false undoes it
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true")]
    spare: Option<bool>,
    #[command(flatten)]
    machine: MachineFlags,
}

pub async fn run(home: &Home, args: Args) -> Result<(), Failure> {
    let was_member = Settings::load(home)?.membership.is_some();
    // Before our turn, which must not last as long as someone takes to paste.
    let token = match (&args.token, &args.address) {
        (Some(text), _) => Some(text.parse().map_err(Failure::bad_input)?),
        (None, Some(_)) => read_token(!was_member)?,
        (None, None) => None,
    };
    let (client, mut change) = (Client::new(home), Change::begin(home).await?);
    args.machine.apply(&mut change.new)?;
    change.new.is_spare = args.spare.unwrap_or(change.old.is_spare);
    change.new.local_nodes = change.old.local_nodes.max(1);
    match (&change.old.membership, &args.address, token) {
        (Some(_), _, token) => rejoin(&mut change.new, &args, token).await?,
        (None, Some(address), Some(token)) if !client.has_live_jobs().await => {
            let listen = args.machine.listen.map(network::free_address).transpose()?;
            enrol(home, &mut change.new, name(&args)?, listen, address, &token).await?;
        }
        (None, Some(_), Some(_)) => {
            return Err(Failure::bad_input(
                "this machine is running jobs of its own\nStop them first with `supervisor down`.",
            ));
        }
        (None, ..) => {
            return Err(Failure::bad_input(
                "joining takes an address and a token\n\
                 Run `supervisor invite` on a machine of the cluster, and then here what it prints.",
            ));
        }
    }
    if was_member {
        check_harmless(&client, &change).await?;
    }
    let settings = client.settle(change).await?;
    daemons::stop_if_outdated(home, &settings).await?;
    client.await_own_nodes().await?;

    let (name, ring) = (settings.machine(), settings.ring_address());
    let news = if was_member { "is in the cluster" } else { "has joined" };
    print::line(format_args!("{name} {news}, with its ring address {ring}."));
    if !settings.has_service {
        print::to_stderr("To have it come back after a reboot: supervisor service install");
    }
    Ok(())
}

fn read_token(is_needed: bool) -> Result<Option<Token>, Failure> {
    match (io::stdin().is_terminal(), is_needed) {
        (true, true) => print::to_stderr("Paste the token that `supervisor invite` printed:"),
        (true, false) => return Ok(None),
        (false, _) => {}
    }
    let mut line = String::new();
    io::stdin().lock().take(LONGEST_LINE).read_line(&mut line).map_err(Failure::bad_input)?;
    (!line.trim().is_empty()).then(|| line.parse()).transpose().map_err(Failure::bad_input)
}

fn name(args: &Args) -> Result<String, Failure> {
    let name = args.name.clone().map_or_else(|| parse_name(&network::host_name()), Ok);
    name.map_err(|rule| {
        Failure::bad_input(format_args!(
            "the host name will not do: {rule}\nChoose one with --name."
        ))
    })
}

/// Shows the token at `address`, and makes `settings` those of a member.
pub async fn enrol(
    home: &Home,
    settings: &mut Settings,
    name: String,
    listen: Option<SocketAddr>,
    address: &str,
    token: &Token,
) -> Result<(), Failure> {
    let knock = async |door| ringkeeper_trust::join::<Welcome>(door, token, &name).await;
    let (door, (Welcome { credentials, etcd }, own_address)) = call(address, knock).await?;

    let own_address = listen.map_or(own_address, |listen| listen.ip());
    let role = if etcd.is_some() {
        Store::open(home, etcd.as_ref())?.check().await.map_err(|error| {
            Failure::failed(format_args!("every machine must reach the cluster's etcd: {error}"))
        })?;
        let listen = listen.map_or_else(|| network::free_address((own_address, 0).into()), Ok)?;
        Role::Candidate { listen }
    } else {
        Role::Relay { founder: door }
    };
    settings.ring_address.get_or_insert(own_address);
    settings.membership = Some(Membership { role, credentials });
    (settings.name, settings.etcd, settings.local_nodes) = (Some(name), etcd, 1);
    Ok(())
}

/// A member needs no token. An address tells it where the founder has moved.
async fn rejoin(settings: &mut Settings, args: &Args, token: Option<Token>) -> Result<(), Failure> {
    args.machine.found(settings)?;
    let machine = settings.machine();
    if args.name.as_ref().is_some_and(|name| *name != machine) {
        print::to_stderr(format_args!("A member keeps its name, here {machine}, until it leaves."));
    }
    let Membership { role, credentials } = settings.membership.as_mut().expect("it is a member");
    if token.is_some_and(|token| token.pin() != credentials.pin) {
        return Err(Failure::bad_input(
            "this machine is in another cluster\nTake it out first with `supervisor leave`.",
        ));
    }
    if let (Role::Relay { founder }, Some(address)) = (role, &args.address) {
        let caller = Caller::new(machine, credentials.clone());
        *founder = call(address, async |door| caller.connect(door).await).await?.0;
    }
    Ok(())
}

/// Tries each address that the name has, until one answers.
async fn call<T>(
    address: &str,
    knock: impl AsyncFn(SocketAddr) -> Result<T, CallError>,
) -> Result<(SocketAddr, T), Failure> {
    let doors = timeout(RESOLVE_WITHIN, lookup_host(address)).await.map_err(io::Error::from);
    let doors = doors.flatten().map_err(|error| {
        Failure::bad_input(format_args!(
            "cannot find {address:?}: {error}\nWrite HOST:PORT, as `supervisor invite` printed it."
        ))
    })?;
    let mut failure = CallError::Unreachable(io::ErrorKind::NotFound.into());
    for door in doors {
        match knock(door).await {
            Ok(answer) => return Ok((door, answer)),
            Err(error) => failure = error,
        }
        if !matches!(failure, CallError::Unreachable(_)) {
            break;
        }
    }
    let fix = match failure {
        CallError::Unreachable(_) => "Check the address, and that no firewall closes its port.",
        _ => {
            "`supervisor invite`, on a machine of the cluster, prints its address and a new token."
        }
    };
    Err(Failure::failed(format_args!(
        "cannot join {address}: {failure}\nNothing was changed. {fix}"
    )))
}
