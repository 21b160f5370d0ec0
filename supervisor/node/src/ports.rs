//! Finds free ports for the controller to give to jobs, so that planning needs no round trip.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::ops::Range;

use procfs::net::{self, TcpState};

/// The range of jobs' ports. It is below the kernel's range for outgoing connections, one of which
/// could otherwise take a port while an engine is still loading.
const RANGE: Range<u64> = 20_000..32_768;
const OFFERED_PORTS: usize = 12;
/// The range of RAS ports. It is separate, since NCCL binds such a port long after it was chosen.
const RAS_RANGE: Range<u64> = 12_000..20_000;

#[derive(Default)]
pub(crate) struct FreePorts(pub Vec<u32>);

impl FreePorts {
    /// Replaces the ports that jobs have taken, and any that something else has.
    pub fn refresh(&mut self, is_taken: impl Fn(u32) -> bool) {
        let is_free = |port: u32| !is_taken(port) && can_bind(port as u16);
        self.0.retain(|port| is_free(*port));
        for _ in 0..100 {
            if self.0.len() == OFFERED_PORTS {
                break;
            }
            let port = (RANGE.start + crate::random() % (RANGE.end - RANGE.start)) as u32;
            if !self.0.contains(&port) && is_free(port) {
                self.0.push(port);
            }
        }
    }
}

/// Hands out ports for NCCL's RAS in turn, so that no two ranks of a node get the same.
pub(crate) struct RasPorts(u64);

impl RasPorts {
    pub fn new() -> Self {
        Self(crate::random() >> 1)
    }

    pub fn next(&mut self) -> Option<u16> {
        let turns = (0..100).map(|_| {
            self.0 += 1;
            (RAS_RANGE.start + self.0 % (RAS_RANGE.end - RAS_RANGE.start)) as u16
        });
        turns.into_iter().find(|port| can_bind(*port))
    }
}

fn can_bind(port: u16) -> bool {
    TcpListener::bind(("0.0.0.0", port)).is_ok()
}

/// The address at which this machine reaches whatever listens on a TCP port. A test connection
/// would not do to find it, since a server may accept only one client.
pub(crate) fn listener_on(port: u32) -> Option<SocketAddr> {
    let sockets = [net::tcp, net::tcp6].into_iter().flat_map(|read| read()).flatten();
    let mut bound = sockets.filter(|it| it.state == TcpState::Listen).map(|it| it.local_address);
    let address = bound.find(|address| u32::from(address.port()) == port)?;
    let ip = match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    };
    Some(SocketAddr::new(ip, address.port()))
}

#[cfg(test)]
mod tests {
    use std::net::TcpStream;

    use super::*;

    #[test]
    fn a_listening_port_is_told_from_a_connected_one() {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(server.local_addr().unwrap()).unwrap();
        let address = server.local_addr().unwrap();
        assert_eq!(listener_on(address.port().into()), Some(address));
        assert_eq!(listener_on(client.local_addr().unwrap().port().into()), None);
    }
}
