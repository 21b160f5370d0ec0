//! Connects every rank to rank 0 over TCP, for NCCL's ids and for barriers that no counter sees.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

use super::variable;

const CONNECT_PAUSE: Duration = Duration::from_millis(20);

pub enum Peers {
    /// Rank 0 has a connection to each other rank, in their order.
    Root(Vec<TcpStream>),
    Leaf {
        root: TcpStream,
        size: usize,
    },
}

impl Peers {
    /// Waits for the other ranks for as long as it takes. The check's deadline ends the wait.
    pub fn connect(rank: usize, size: usize) -> Result<Self> {
        let (host, port): (String, u16) = (variable("MASTER_ADDR")?, variable("MASTER_PORT")?);
        if rank == 0 {
            let listener = TcpListener::bind((&*host, port));
            let listener = listener.with_context(|| format!("cannot listen at {host}:{port}"))?;
            let greet = |stream: io::Result<TcpStream>| {
                let mut stream = stream?;
                Ok((usize::from_le_bytes(read(&mut stream)?), stream))
            };
            let leaves = listener.incoming().take(size - 1).map(greet);
            let mut leaves = leaves.collect::<io::Result<Vec<_>>>()?;
            leaves.sort_by_key(|(rank, _)| *rank);
            return Ok(Self::Root(leaves.into_iter().map(|(_, stream)| stream).collect()));
        }
        let mut root = loop {
            match TcpStream::connect((&*host, port)) {
                Err(it) if it.kind() == io::ErrorKind::ConnectionRefused => {
                    thread::sleep(CONNECT_PAUSE);
                }
                outcome => break outcome.with_context(|| format!("rank 0 at {host}:{port}"))?,
            }
        };
        root.write_all(&rank.to_le_bytes())?;
        Ok(Self::Leaf { root, size })
    }

    /// Returns every rank's bytes, in the order of the ranks.
    pub fn all_gather<const N: usize>(&mut self, own: [u8; N]) -> Result<Vec<[u8; N]>> {
        let mut exchange = || match self {
            Self::Root(leaves) => {
                let all = [Ok(own)].into_iter().chain(leaves.iter_mut().map(read));
                let all = all.collect::<io::Result<Vec<_>>>()?;
                leaves.iter_mut().try_for_each(|it| it.write_all(all.as_flattened())).map(|()| all)
            }
            Self::Leaf { root, size } => {
                root.write_all(&own).and_then(|()| (0..*size).map(|_| read(root)).collect())
            }
        };
        exchange().context("the connection was closed by a peer")
    }

    /// Whether `holds` is true on every rank.
    pub fn all(&mut self, holds: bool) -> Result<bool> {
        Ok(!self.all_gather([holds.into()])?.contains(&[0]))
    }

    pub fn barrier(&mut self) -> Result<()> {
        self.all(true).map(drop)
    }
}

fn read<const N: usize>(stream: &mut TcpStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}
