//! The ranks' connections. They have no timeout and no keep-alive, so only an abort ends a wait.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, mpsc};
use std::time::{Duration, SystemTime};
use std::{array, env, thread};

use crate::{INVALID_USAGE, REMOTE_ERROR, Status};

/// How often a wait looks for an abort.
pub const GLANCE: Duration = Duration::from_millis(5);

/// Names a listener in the process that made it, which introduces the ranks once.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId([u8; 128]);

/// What a rank tells the others of itself.
#[derive(Clone, Copy)]
pub struct Card {
    pub rank: usize,
    pub size: usize,
    pub pid: u32,
    pub ras_port: u16,
    /// A hash of `NCCL_HOSTID`.
    pub host: u32,
    mesh_port: u16,
    version: u32,
}

/// A collective's tag, and the sender's bytes.
type Frame = (u64, Vec<u8>);
/// The tag of a send's frame, which no collective has.
const MESSAGE: u64 = u64::MAX;

pub struct Mesh {
    pub cards: Vec<Card>,
    /// By rank; `None` for our own.
    links: Vec<Option<Link>>,
    sent_to_self: Mutex<VecDeque<Vec<u8>>>,
}

struct Link {
    socket: TcpStream,
    inbox: Inbox,
    messages: Inbox,
}

struct Inbox(Mutex<mpsc::Receiver<Frame>>);

pub fn listen() -> io::Result<(TcpListener, u16)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let port = listener.local_addr()?.port();
    Ok((listener, port))
}

pub fn call(port: u16) -> io::Result<TcpStream> {
    TcpStream::connect((Ipv4Addr::LOCALHOST, port))
}

impl UniqueId {
    pub fn fresh() -> io::Result<Self> {
        let (listener, port) = listen()?;
        thread::spawn(move || introduce(&listener));
        let mut id = [0; 128];
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        id[..8].copy_from_slice(&(now << 16 | u64::from(port)).to_le_bytes());
        Ok(Self(id))
    }

    /// Its low bits are the listener's port.
    pub fn hash(self) -> u64 {
        u64::from_le_bytes(array::from_fn(|index| self.0[index]))
    }
}

fn introduce(listener: &TcpListener) -> io::Result<()> {
    let mut ranks = Vec::<(Card, TcpStream)>::new();
    while ranks.first().is_none_or(|(card, _)| ranks.len() < card.size) {
        let (socket, _) = listener.accept()?;
        ranks.push((Card::from_bytes(&receive(&socket)?.1), socket));
    }
    ranks.sort_by_key(|(card, _)| card.rank);
    let cards: Vec<_> = ranks.iter().flat_map(|(card, _)| card.to_bytes()).collect();
    ranks.iter().try_for_each(|(_, socket)| send(socket, 0, &cards))
}

impl Card {
    const BYTES: usize = 28;

    fn to_bytes(self) -> Vec<u8> {
        let ports = [self.ras_port, self.mesh_port].map(u32::from);
        let [rank, size] = [self.rank, self.size].map(|n| n as u32);
        let words = [rank, size, self.pid, ports[0], ports[1], self.version, self.host];
        words.map(u32::to_le_bytes).concat()
    }

    fn from_bytes(bytes: &[u8]) -> Self {
        let [rank, size, pid, ras_port, mesh_port, version, host] =
            array::from_fn(|index| u32::from_le_bytes(bytes.as_chunks().0[index]));
        let (ras_port, mesh_port) = (ras_port as u16, mesh_port as u16);
        Self { rank: rank as usize, size: size as usize, pid, ras_port, host, mesh_port, version }
    }
}

impl Mesh {
    pub fn form(
        id: UniqueId,
        [rank, size]: [usize; 2],
        ras_port: u16,
        aborted: &AtomicBool,
    ) -> Result<Self, Status> {
        let gone = |_| REMOTE_ERROR;
        let (listener, mesh_port) = listen().map_err(gone)?;
        let (pid, version) = (std::process::id(), crate::version() as u32);
        let root = Link::new(call(id.hash() as u16).map_err(gone)?);
        let mut host = DefaultHasher::new();
        env::var_os("NCCL_HOSTID").hash(&mut host);
        let card =
            Card { rank, size, pid, ras_port, host: host.finish() as u32, mesh_port, version };
        send(&root.socket, 0, &card.to_bytes()).map_err(gone)?;
        let cards: Vec<_> =
            root.inbox.next(aborted)?.1.chunks(Card::BYTES).map(Card::from_bytes).collect();
        if cards.iter().any(|card| card.version != version) {
            return Err(INVALID_USAGE);
        }

        let mut links: Vec<_> = cards.iter().map(|_| None).collect();
        for card in &cards[..rank] {
            let socket = call(card.mesh_port).map_err(gone)?;
            send(&socket, rank as u64, &[]).map_err(gone)?;
            links[card.rank] = Some(Link::new(socket));
        }
        listener.set_nonblocking(true).map_err(gone)?;
        while links.iter().flatten().count() < size - 1 {
            match listener.accept() {
                Ok((socket, _)) => {
                    let link = Link::new(socket);
                    let (peer, _) = link.inbox.next(aborted)?;
                    links[peer as usize] = Some(link);
                }
                Err(_) if aborted.load(SeqCst) => return Err(REMOTE_ERROR),
                Err(_) => thread::sleep(GLANCE),
            }
        }
        Ok(Self { cards, links, sent_to_self: Mutex::default() })
    }

    /// Every rank's bytes. `None` if some rank is in another collective.
    pub fn exchange(
        &self,
        tag: u64,
        own: Vec<u8>,
        aborted: &AtomicBool,
    ) -> Result<Option<Vec<Vec<u8>>>, Status> {
        for link in self.links.iter().flatten() {
            send(&link.socket, tag, &own).map_err(|_| REMOTE_ERROR)?;
        }
        let frame = |link: &Option<Link>| {
            link.as_ref().map_or_else(|| Ok((tag, own.clone())), |link| link.inbox.next(aborted))
        };
        let frames = self.links.iter().map(frame).collect::<Result<Vec<_>, _>>()?;
        Ok(frames.into_iter().map(|(theirs, bytes)| (theirs == tag).then_some(bytes)).collect())
    }

    /// As a small message does in NCCL, this returns before the peer has asked for it.
    pub fn send(&self, peer: usize, bytes: Vec<u8>) -> Result<(), Status> {
        let Some(link) = &self.links[peer] else {
            self.sent_to_self.lock().unwrap().push_back(bytes);
            return Ok(());
        };
        send(&link.socket, MESSAGE, &bytes).map_err(|_| REMOTE_ERROR)
    }

    pub fn receive(&self, peer: usize, aborted: &AtomicBool) -> Result<Vec<u8>, Status> {
        match &self.links[peer] {
            Some(link) => Ok(link.messages.next(aborted)?.1),
            None => self.sent_to_self.lock().unwrap().pop_front().ok_or(INVALID_USAGE),
        }
    }

    pub fn hang_up(&self) {
        for link in self.links.iter().flatten() {
            let _ = link.socket.shutdown(Shutdown::Both);
        }
    }
}

impl Link {
    fn new(socket: TcpStream) -> Self {
        let _ = socket.set_nodelay(true);
        let [(to_inbox, inbox), (to_messages, messages)] = [(); 2].map(|()| mpsc::channel());
        let deliver = move |frame: Frame| {
            if frame.0 == MESSAGE { &to_messages } else { &to_inbox }.send(frame)
        };
        let reader = socket.try_clone().expect("a descriptor");
        thread::spawn(move || while receive(&reader).is_ok_and(|it| deliver(it).is_ok()) {});
        Self { socket, inbox: Inbox(inbox.into()), messages: Inbox(messages.into()) }
    }
}

impl Inbox {
    fn next(&self, aborted: &AtomicBool) -> Result<Frame, Status> {
        loop {
            match self.0.lock().unwrap().recv_timeout(GLANCE) {
                Ok(frame) => return Ok(frame),
                Err(mpsc::RecvTimeoutError::Timeout) if !aborted.load(SeqCst) => {}
                Err(_) => return Err(REMOTE_ERROR),
            }
        }
    }
}

fn send(mut socket: &TcpStream, tag: u64, bytes: &[u8]) -> io::Result<()> {
    socket.write_all(&[&tag.to_le_bytes(), &bytes.len().to_le_bytes(), bytes].concat())
}

fn receive(mut socket: &TcpStream) -> io::Result<Frame> {
    let mut header = [[0; 8]; 2];
    socket.read_exact(header.as_flattened_mut())?;
    let mut bytes = vec![0; usize::from_le_bytes(header[1])];
    socket.read_exact(&mut bytes)?;
    Ok((u64::from_le_bytes(header[0]), bytes))
}
