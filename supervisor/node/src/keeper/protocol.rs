//! What a node and a keeper say to each other, as lines of JSON.
//!
//! A keeper may be older than the daemon that adopts it. So fields and variants may be added to
//! these types, but never renamed or removed.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

use ringkeeper_core::StartPhase;
use ringkeeper_host::process::Identity;
use ringkeeper_proto::node::exit::How;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;

use crate::container::ContainerSpec;

/// What a keeper is to run. It is the first message that the keeper receives.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LaunchSpec {
    pub command: Vec<String>,
    pub folder: PathBuf,
    pub env: BTreeMap<String, String>,
    pub owner: Option<Identity>,
    pub log: PathBuf,
    /// The socket at which a restarted daemon finds the keeper.
    pub socket: PathBuf,
    /// Where the keeper links to the rank's cgroup. Without this it makes none.
    pub cgroup_link: Option<PathBuf>,
    /// A folder for this launch alone, which the keeper makes and removes.
    pub scratch: Option<PathBuf>,
    pub container: Option<ContainerSpec>,
    /// Whether to start the rank as a warm spare. A second launch spec wakes it.
    #[serde(default)]
    pub is_parked: bool,
    /// For the spare of a Python server, the log of its rank's imports. The spare gets a copy.
    pub import_log: Option<PathBuf>,
}

impl LaunchSpec {
    /// The variables that the launch gives the rank, whether that is in a container or not.
    pub fn variables(&self) -> BTreeMap<String, String> {
        self.container.as_ref().map_or_else(|| self.env.clone(), ContainerSpec::variables)
    }

    pub fn set_variable(&mut self, name: &str, value: &str) {
        match &mut self.container {
            Some(container) => container.set_variable(name, value),
            None => drop(self.env.insert(name.into(), value.into())),
        }
    }
}

/// All that a keeper knows, sent to each new daemon and on every change.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct State {
    /// The keeper's own pid.
    pub keeper: u32,
    pub pid: Option<u32>,
    pub age: Duration,
    /// The path of the rank's counter page.
    pub page: Option<PathBuf>,
    pub exit: Option<Exit>,
    /// Whether all processes of the rank's tree have ended.
    pub is_gone: bool,
    /// The process that the rank descends from, if that is not the keeper.
    pub ancestor: Option<u32>,
    pub notes: Option<PathBuf>,
    pub ras: Option<SocketAddr>,
    #[serde(default)]
    pub diagnosis: Diagnosis,
    /// Each phase of an engine's start that the output has shown, with the rank's age then.
    #[serde(default)]
    pub start_marks: Vec<(StartPhase, Duration)>,
    /// The file that the rank's output goes to.
    pub log: Option<PathBuf>,
}

/// What all of the rank's output says of its latest run of errors. Durations are ages.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Diagnosis {
    /// The error lines, with the root error first.
    pub errors: Vec<String>,
    /// The lines that end with the root error.
    pub context: Vec<String>,
    pub findings: Vec<String>,
    /// The age of the first error of this run of errors.
    pub began: Option<Duration>,
    /// The age of the last one.
    pub latest: Option<Duration>,
    /// Whether an engine has said that it cannot go on.
    pub is_fatal: bool,
    /// The engine's process that printed the root error, by the pid that it sees itself as.
    pub raiser: Option<u32>,
    pub has_own_error: bool,
    pub lost_a_peer: bool,
    /// The time since SGLang began to kill its own children.
    pub tree_kill: Option<Duration>,
    pub kills_itself: bool,
    /// The temporary file through which vLLM's workers met.
    pub rendezvous_file: Option<PathBuf>,
}

/// How a rank's own process ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Exit {
    pub how: Ending,
    /// Whether its keeper ended it.
    pub ordered: bool,
    pub age: Duration,
    pub last_lines: Vec<String>,
    #[serde(default)]
    pub findings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Ending {
    Code(i32),
    Signal(i32),
    NotStarted(String),
    KeeperLost,
}

impl From<Ending> for How {
    fn from(ending: Ending) -> Self {
        match ending {
            Ending::Code(code) => How::Code(code),
            Ending::Signal(signal) => How::Signal(signal),
            Ending::NotStarted(reason) => How::NotStarted(reason),
            Ending::KeeperLost => How::KeeperLost(true),
        }
    }
}

impl Ending {
    pub fn from_wait_status(status: i32) -> Option<Self> {
        let status = ExitStatus::from_raw(status);
        status.code().map(Self::Code).or(status.signal().map(Self::Signal))
    }

    /// Whether this is a signal other than those that a program brings on itself after an error.
    pub fn is_external_signal(&self) -> bool {
        matches!(self, Self::Signal(signal) if ![libc::SIGABRT, libc::SIGPIPE].contains(signal))
    }
}

/// One end of the socket between a node and a keeper.
pub(crate) struct Connection(Lines<BufReader<UnixStream>>);

impl Connection {
    pub fn new(stream: UnixStream) -> Self {
        Self(BufReader::new(stream).lines())
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.0.get_mut().write_all(&line).await
    }

    /// Whether the other side has read enough for a message to be sent without waiting.
    pub fn has_room(&mut self) -> bool {
        !self.poll_now().is_empty()
    }

    /// Whether the other side has closed the socket, even if messages from it are still unread.
    pub fn is_closed(&mut self) -> bool {
        self.poll_now().contains(PollFlags::HUP)
    }

    /// Whether the other side has yet to read something that we have sent.
    pub fn has_unread(&mut self) -> bool {
        let mut bytes: libc::c_int = 0;
        // SAFETY: the request writes one integer, which outlives the call.
        unsafe { libc::ioctl(self.stream().as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
        bytes > 0
    }

    /// The process that listened, connected or made the pair of sockets at the other end.
    pub fn peer_pid(&mut self) -> Option<u32> {
        self.stream().peer_cred().ok()?.pid()?.try_into().ok().filter(|pid| *pid != 0)
    }

    fn poll_now(&mut self) -> PollFlags {
        let mut socket = [PollFd::new(self.stream(), PollFlags::OUT)];
        let _ = poll(&mut socket, Some(&Timespec::default()));
        socket[0].revents()
    }

    fn stream(&mut self) -> &UnixStream {
        self.0.get_mut().get_ref()
    }

    /// Decodes the next line. Returns `None` once the other side is gone. Safe to cancel.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Option<serde_json::Result<T>> {
        Some(serde_json::from_str(&self.0.next_line().await.ok()??))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::launch_rules::Order;

    #[tokio::test]
    async fn a_peer_that_reads_nothing_or_has_gone_is_known_without_its_help() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let [mut ours, mut theirs] = [ours, theirs].map(Connection::new);
        ours.send(&Order::Dismiss).await.unwrap();
        assert!(ours.has_unread());
        theirs.receive::<Order>().await.unwrap().unwrap();
        assert!(!ours.has_unread() && !ours.is_closed());

        theirs.send(&Order::Dismiss).await.unwrap();
        // Unlike a drop, this also closes the copy that a fork in another test may hold.
        rustix::net::shutdown(theirs.stream(), rustix::net::Shutdown::Both).unwrap();
        assert!(ours.is_closed());
    }

    #[tokio::test]
    async fn a_line_that_cannot_be_decoded_is_an_error_and_the_next_still_arrives() {
        let (mut theirs, ours) = UnixStream::pair().unwrap();
        let lines = concat!(r#""Pause""#, "\n", r#"{"Stop":{"secs":1,"nanos":0}}"#, "\n");
        theirs.write_all(lines.as_bytes()).await.unwrap();
        drop(theirs);

        let mut connection = Connection::new(ours);
        assert!(matches!(connection.receive::<Order>().await, Some(Err(_))));
        let next: Order = connection.receive().await.unwrap().unwrap();
        assert_eq!(next, Order::Stop(Duration::from_secs(1)));
        assert!(connection.receive::<Order>().await.is_none());
    }
}
