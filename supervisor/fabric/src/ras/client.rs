//! The line protocol of the RAS port.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, ToSocketAddrs};
use tokio::time::timeout;

use super::{Event, Report};

/// Where NCCL listens unless `NCCL_RAS_ADDR` says otherwise.
pub const DEFAULT_ADDRESS: &str = "localhost:28028";

const MAX_REPORT_BYTES: usize = 16 << 20;
const MAX_MESSAGE_BYTES: usize = 16 << 10;
/// RAS may gather for 5 s beyond the timeout that it is given, and must then still write its answer.
const OVERRUN: Duration = Duration::from_secs(6);

/// Why RAS gave no usable answer.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Nothing listens. RAS does so only from the first communicator on, and since NCCL 2.24.
    #[error("cannot connect: {0}")]
    Absent(io::Error),
    /// No answer came in this time. The process that owns the port is probably frozen.
    #[error("no answer within {0:?}")]
    Silent(Duration),
    /// The connection broke.
    #[error("the connection broke: {0}")]
    Broken(#[from] io::Error),
    /// The answer has more than this many bytes.
    #[error("the answer is larger than {} KiB", .0 >> 10)]
    TooLarge(usize),
    /// NCCL rejected a command, usually because it is too old to know it.
    #[error("this NCCL refused {command}: {answer:?}")]
    Refused {
        /// The command that was sent.
        command: String,
        /// What NCCL answered.
        answer: String,
    },
    /// What listens there is not RAS.
    #[error("what answers there does not speak RAS")]
    Foreign,
}

/// The format in which RAS is asked to answer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    /// Text, for a person.
    Text,
    /// JSON. An NCCL before 2.28.7 answers in text all the same.
    Json,
}

/// The oldest NCCL that may be asked. A query can crash the ranks of an older one.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum MinVersion {
    /// NCCL 2.28.7, the first that writes JSON. A query crashes 2.26 while a communicator forms,
    /// and the text report is built from the wrong memory in the case below.
    V2_28_7,
    /// NCCL 2.29, the first that has monitors. Earlier ones read the wrong memory if a rank is
    /// missing from a job with several communicators.
    V2_29,
}

/// Like [`status`], but an NCCL older than `oldest` is not asked, and gives [`Error::Refused`].
///
/// RAS tells its version only in a report. So this first tries the commands that came with that
/// version, which touch no communicator.
pub async fn status_if_at_least(
    oldest: MinVersion,
    address: SocketAddr,
    within: Duration,
) -> Result<Report, Error> {
    let exchange = async {
        let command = match oldest {
            MinVersion::V2_28_7 => "SET FORMAT json",
            MinVersion::V2_29 => "MONITOR",
        };
        Session::open(address, Format::Text).await?.command(command).await?;
        status(address, within).await
    };
    timeout(within, exchange).await.unwrap_or(Err(Error::Silent(within)))
}

/// Asks for the job's state. RAS answers no sooner than about 5 s after a rank has frozen.
pub async fn status(address: impl ToSocketAddrs, within: Duration) -> Result<Report, Error> {
    Report::parse(&ask(address, Format::Json, within).await?).ok_or(Error::Foreign)
}

/// Asks for the status report, and returns it as NCCL wrote it.
pub async fn ask(
    address: impl ToSocketAddrs,
    format: Format,
    within: Duration,
) -> Result<String, Error> {
    let exchange = async {
        let mut session = Session::open(address, format).await?;
        let seconds = within.saturating_sub(OVERRUN).as_secs().clamp(1, 30);
        session.command(&format!("TIMEOUT {seconds}")).await?;
        session.send("VERBOSE STATUS").await?;
        let mut report = Vec::new();
        session.0.take(MAX_REPORT_BYTES as u64 + 1).read_to_end(&mut report).await?;
        if report.len() > MAX_REPORT_BYTES {
            return Err(Error::TooLarge(MAX_REPORT_BYTES));
        }
        Ok(String::from_utf8_lossy(&report).into_owned())
    };
    timeout(within, exchange).await.unwrap_or(Err(Error::Silent(within)))
}

/// A subscription to RAS's events, which needs NCCL 2.29.
pub struct Monitor(Session);

impl Monitor {
    /// Subscribes to all groups of events, since `PEER_UNRESPONSIVE` is only in `trace`.
    pub async fn open(
        address: impl ToSocketAddrs,
        format: Format,
        within: Duration,
    ) -> Result<Self, Error> {
        let exchange = async {
            let mut session = Session::open(address, format).await?;
            session.command("MONITOR all").await?;
            Ok(Self(session))
        };
        timeout(within, exchange).await.unwrap_or(Err(Error::Silent(within)))
    }

    /// Waits for the next event, or returns `None` once the process has gone. A healthy job has no
    /// events, so this has no deadline.
    pub async fn next(&mut self) -> Result<Option<Event>, Error> {
        let mut message = String::new();
        while let Some(line) = self.0.line().await? {
            message += &line;
            if message.len() > MAX_MESSAGE_BYTES {
                return Err(Error::TooLarge(MAX_MESSAGE_BYTES));
            } else if message.starts_with('{') && !line.starts_with('}') {
                continue;
            } else if let Some(event) = Event::parse(&message) {
                return Ok(Some(event));
            }
            message.clear();
        }
        Ok(None)
    }
}

/// A connection to the RAS port.
struct Session(BufReader<TcpStream>);

impl Session {
    async fn open(address: impl ToSocketAddrs, format: Format) -> Result<Self, Error> {
        let stream = TcpStream::connect(address).await.map_err(Error::Absent)?;
        let mut session = Self(BufReader::new(stream));
        session.send("CLIENT PROTOCOL 2").await?;
        let greeting = session.line().await?.unwrap_or_default();
        if !greeting.to_uppercase().starts_with("SERVER PROTOCOL") {
            return Err(Error::Foreign);
        }
        if format == Format::Json {
            match session.command("SET FORMAT json").await {
                Ok(()) | Err(Error::Refused { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(session)
    }

    async fn command(&mut self, command: &str) -> Result<(), Error> {
        self.send(command).await?;
        let answer = self.line().await?.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?;
        match answer.trim() {
            "OK" => Ok(()),
            answer => Err(Error::Refused { command: command.into(), answer: answer.into() }),
        }
    }

    async fn send(&mut self, command: &str) -> io::Result<()> {
        self.0.write_all(format!("{command}\n").as_bytes()).await
    }

    async fn line(&mut self) -> Result<Option<String>, Error> {
        let mut line = Vec::new();
        match (&mut self.0).take(MAX_MESSAGE_BYTES as u64).read_until(b'\n', &mut line).await? {
            0 => Ok(None),
            MAX_MESSAGE_BYTES => Err(Error::TooLarge(MAX_MESSAGE_BYTES)),
            _ => Ok(Some(String::from_utf8_lossy(&line).into_owned())),
        }
    }
}
