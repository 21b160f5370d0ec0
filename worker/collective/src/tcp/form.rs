//! Builds the mesh: a rank calls each rank below it, then answers those above.
//!
//! ```text
//! host  -> guest   challenge
//! guest -> host    rank, challenge, proof
//! host  -> guest   proof
//! ```
//! A proof is a hash, keyed with the secret, of both challenges, both ranks and the prover's part,
//! so it is of no use on another connection. A host hears all its callers at once, so one that
//! stays silent delays nobody.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};

use bytemuck::{Pod, Zeroable};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType};

use super::Link;
use crate::abort::Deadline;
use crate::{Abort, Error, PROTOCOL};

/// Callers that have proved nothing yet. One more pushes out the oldest.
const LOBBY: usize = 64;
/// A guest that strangers pushed out of the lobby calls again.
const CALLS: usize = 8;

type Challenge = [u8; 32];
type Proof = [u8; 32];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Answer {
    rank: [u8; 4],
    challenge: Challenge,
    proof: Proof,
}

#[derive(Clone, Copy)]
enum Part {
    Host,
    Guest,
}

pub fn form(
    listener: TcpListener,
    rank: usize,
    addresses: &[SocketAddr],
    secret: &[u8; 32],
    abort: &Abort,
) -> Result<Vec<Link>, Error> {
    abort.check()?;
    let deadline = Deadline::after(Deadline::BACKSTOP);
    let forming = Forming { rank, size: addresses.len(), secret, abort, deadline };
    let mut links = (addresses[..rank].iter().enumerate())
        .map(|(host, &address)| forming.visit(host, address))
        .collect::<Result<Vec<_>, _>>()?;
    links.extend(forming.host(&listener)?);
    links.sort_by_key(|link| link.peer);
    for link in &links {
        link.socket.set_nodelay(true).map_err(Error::transport)?;
    }
    Ok(links)
}

struct Forming<'a> {
    rank: usize,
    size: usize,
    secret: &'a [u8; 32],
    abort: &'a Abort,
    deadline: Deadline,
}

impl Forming<'_> {
    fn visit(&self, host: usize, address: SocketAddr) -> Result<Link, Error> {
        for _ in 0..CALLS {
            let socket = self.connect(host, address)?;
            if self.introduce(host, &socket)? {
                return Ok(Link { peer: host, socket });
            }
        }
        Err(Error::lost(host, format_args!("what listens at {address} does not share our secret")))
    }

    fn connect(&self, host: usize, address: SocketAddr) -> Result<TcpStream, Error> {
        let unreachable =
            |error| Error::lost(host, format_args!("cannot connect to {address}: {error}"));
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket =
            net::socket_with(family, SocketType::STREAM, flags, None).map_err(Error::transport)?;
        loop {
            // Asking again is how a non-blocking connect reports its outcome.
            match net::connect(&socket, &address) {
                Ok(()) | Err(Errno::ISCONN) => return Ok(socket.into()),
                Err(Errno::INPROGRESS | Errno::ALREADY | Errno::INTR) => {}
                Err(error) => return Err(unreachable(error)),
            }
            self.abort.wait_for([PollFd::new(&socket, PollFlags::OUT)], self.deadline)?;
        }
    }

    /// False if the host hung up or is not one of us.
    fn introduce(&self, host: usize, socket: &TcpStream) -> Result<bool, Error> {
        let Some(theirs) = self.receive::<Challenge>(socket)? else { return Ok(false) };
        let ours = challenge()?;
        let proof = |part| self.proof(part, [host, self.rank], [theirs, ours]);
        let rank = (self.rank as u32).to_le_bytes();
        if send(socket, &Answer { rank, challenge: ours, proof: proof(Part::Guest).into() })
            .is_err()
        {
            return Ok(false);
        }
        Ok(self.receive::<Proof>(socket)?.is_some_and(|given| proof(Part::Host) == given))
    }

    fn receive<M: Pod>(&self, socket: &TcpStream) -> Result<Option<M>, Error> {
        let mut message = Partial::default();
        loop {
            match message.read(socket) {
                Ok(None) => {
                    self.abort.wait_for([PollFd::new(socket, PollFlags::IN)], self.deadline)?
                }
                whole_or_broken => return Ok(whole_or_broken.ok().flatten()),
            }
        }
    }

    fn host(&self, listener: &TcpListener) -> Result<Vec<Link>, Error> {
        listener.set_nonblocking(true).map_err(Error::transport)?;
        let (mut guests, mut lobby) = (Vec::<Link>::new(), VecDeque::<Caller>::new());
        while self.rank + 1 + guests.len() < self.size {
            let callers = lobby.iter().map(|caller| PollFd::new(&caller.socket, PollFlags::IN));
            self.abort
                .wait_for(callers.chain([PollFd::new(listener, PollFlags::IN)]), self.deadline)?;

            for mut caller in std::mem::take(&mut lobby) {
                match caller.answer.read(&caller.socket) {
                    Ok(None) => lobby.push_back(caller),
                    Ok(Some(answer)) => guests.extend(self.admit(caller, &answer, &guests)),
                    Err(_) => {}
                }
            }
            lobby.extend(Caller::accept(listener)?);
            if lobby.len() > LOBBY {
                lobby.pop_front();
            }
        }
        Ok(guests)
    }

    fn admit(&self, caller: Caller, answer: &Answer, guests: &[Link]) -> Option<Link> {
        let peer = u32::from_le_bytes(answer.rank) as usize;
        let proof =
            |part| self.proof(part, [self.rank, peer], [caller.challenge, answer.challenge]);
        let expected = (self.rank + 1..self.size).contains(&peer)
            && guests.iter().all(|guest| guest.peer != peer);
        if !expected || proof(Part::Guest) != answer.proof {
            return None;
        }
        send(&caller.socket, proof(Part::Host).as_bytes()).ok()?;
        Some(Link { peer, socket: caller.socket })
    }

    /// Both pairs have the host's first. A `Hash` compares in constant time.
    fn proof(
        &self,
        part: Part,
        [host, guest]: [usize; 2],
        challenges: [Challenge; 2],
    ) -> blake3::Hash {
        let facts = [PROTOCOL, part as u32, host as u32, guest as u32, self.size as u32];
        blake3::Hasher::new_keyed(self.secret)
            .update(facts.map(u32::to_le_bytes).as_flattened())
            .update(challenges.as_flattened())
            .finalize()
    }
}

/// Someone who has connected and been challenged.
struct Caller {
    socket: TcpStream,
    challenge: Challenge,
    answer: Partial<Answer>,
}

impl Caller {
    fn accept(listener: &TcpListener) -> Result<Option<Self>, Error> {
        let socket = match net::accept_with(listener, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC)
        {
            Ok(socket) => TcpStream::from(socket),
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => return Ok(None),
            Err(error) => return Err(Error::transport(error)),
        };
        let challenge = challenge()?;
        let greeted = send(&socket, &challenge).is_ok();
        Ok(greeted.then(|| Self { socket, challenge, answer: Partial::default() }))
    }
}

/// A message of which some bytes have arrived.
struct Partial<M> {
    message: M,
    filled: usize,
}

impl<M: Pod> Default for Partial<M> {
    fn default() -> Self {
        Self { message: M::zeroed(), filled: 0 }
    }
}

impl<M: Pod> Partial<M> {
    /// Takes what has arrived, and gives the message once it is whole.
    fn read(&mut self, mut socket: &TcpStream) -> io::Result<Option<M>> {
        match socket.read(&mut bytemuck::bytes_of_mut(&mut self.message)[self.filled..]) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(bytes) => self.filled += bytes,
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(error),
        }
        Ok((self.filled == size_of::<M>()).then_some(self.message))
    }
}

/// These messages are far smaller than a new socket's buffer, so they go out whole or not at all.
fn send(socket: &TcpStream, message: &impl Pod) -> io::Result<usize> {
    Ok(net::send(socket, bytemuck::bytes_of(message), SendFlags::NOSIGNAL)?)
}

fn challenge() -> Result<Challenge, Error> {
    let mut challenge = Challenge::default();
    getrandom::fill(&mut challenge).map_err(Error::transport)?;
    Ok(challenge)
}
