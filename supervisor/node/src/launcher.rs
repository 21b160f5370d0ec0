//! Starts keepers, and finds those that an earlier daemon started.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{fs, io};

use ringkeeper_host::Home;
use ringkeeper_host::process::text_variables;
use ringkeeper_proto::node::Launch;
use ringkeeper_proto::node::slot::Part;
use ringkeeper_proto::{env, local};

use crate::keeper::protocol::{Charge, Link};
use crate::owners::identity;
use crate::shared_memory::SharedMemory;
use crate::token::Token;

const KEEPER_SUFFIX: &str = ".keeper";

/// By their sockets. Those of keepers that were killed count until the node's daemon has seen them.
pub fn has_keepers(home: &Home, node: &str) -> bool {
    let mut entries = fs::read_dir(home.node_folder(node)).into_iter().flatten().flatten();
    entries.any(|entry| entry.file_name().to_string_lossy().ends_with(KEEPER_SUFFIX))
}

pub(crate) struct Launcher {
    pub home: Home,
    pub node: String,
    pub address: String,
    pub program: PathBuf,
    pub shared_memory: SharedMemory,
}

impl Launcher {
    pub fn socket(&self) -> PathBuf {
        self.home.node_folder(&self.node).join("node.sock")
    }

    fn keeper_socket(&self, token: Token) -> PathBuf {
        self.home.node_folder(&self.node).join(format!("{token}{KEEPER_SUFFIX}"))
    }

    pub async fn launch(&self, token: Token, launch: &Launch) -> io::Result<Link> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(&self.program);
        command.arg("keeper").process_group(0).stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        // The runtime reaps a child that it has let go of.
        tokio::process::Command::from(command).spawn()?;
        ours.set_nonblocking(true)?;
        let mut link = Link::new(ours.try_into()?);
        link.send(&self.charge(token, launch)).await?;
        Ok(link)
    }

    /// Every keeper that left a socket, with a link to it if it lives.
    pub fn find_keepers(&self) -> io::Result<Vec<(Token, Option<Link>)>> {
        let found =
            fs::read_dir(self.home.node_folder(&self.node))?.flatten().filter_map(|entry| {
                let token = Token::parse(entry.file_name().to_str()?.strip_suffix(KEEPER_SUFFIX)?)?;
                Some((token, local::connect(&entry.path()).ok().map(Link::new)))
            });
        Ok(found.collect())
    }

    /// Removes what a keeper that was killed could not.
    pub fn clear(&self, token: Token) {
        let _ = fs::remove_file(self.keeper_socket(token));
    }

    fn charge(&self, token: Token, launch: &Launch) -> Charge {
        let slot = token.slot;
        let text = |path: PathBuf| path.display().to_string();
        let mut env = launch.inherited.clone().map_or_else(text_variables, |it| it.variables);
        env.extend(launch.env.clone());
        let beside_us = self.program.parent().map(|folder| text(folder.into()));
        let path = env.remove("PATH").or_else(|| std::env::var("PATH").ok());
        let path: Vec<_> = path.into_iter().chain(beside_us).collect();
        let mut set = |name: &str, value| env.insert(name.into(), value);
        set("PATH", path.join(":"));
        set(Home::VARIABLE, text(self.home.root().into()));
        set(env::SLOT, token.to_string());

        let (log, command) = match slot.part() {
            Part::Rank => {
                set(env::NODE_SOCKET, text(self.socket()));
                set(env::ADDRESS, self.address.clone());
                self.shared_memory
                    .folder(slot.run)
                    .map(|folder| set(env::SHARED_MEMORY, text(folder)));
                // Or a Python program's last lines would die in its buffer.
                env.entry("PYTHONUNBUFFERED".into()).or_insert("1".into());
                (format!("rank-{}", slot.rank), launch.command.clone())
            }
            Part::Prepare => (format!("prepare-{}", self.node), launch.command.clone()),
            Part::Gateway => {
                let own = [text(self.program.clone()), "gateway".into(), slot.run.to_string()];
                let journal = text(self.home.journal(&launch.job));
                (
                    "gateway".into(),
                    own.into_iter().chain([journal]).chain(launch.command.clone()).collect(),
                )
            }
        };
        // A job that needs no file of its own need not be copied to every machine.
        let folder = PathBuf::from(&launch.folder);
        let is_elsewhere = launch.inherited.is_none() && !folder.is_dir();
        Charge {
            command,
            folder: if is_elsewhere { self.home.root().into() } else { folder },
            env,
            owner: launch.owner.clone().map(identity),
            log: self.home.run_logs(slot.run).join(format!("{log}.log")),
            socket: self.keeper_socket(token),
        }
    }
}
