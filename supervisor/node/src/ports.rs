//! Ports for the controller to hand to jobs, so that planning needs no round trip.

use std::net::TcpListener;
use std::ops::Range;

/// Below the kernel's range for outgoing connections, one of which could otherwise take a port
/// while an engine is still loading.
const RANGE: Range<u64> = 20_000..32_768;
const OFFERED: usize = 8;

#[derive(Default)]
pub(crate) struct FreePorts(pub Vec<u32>);

impl FreePorts {
    /// Replaces the ports that jobs have taken, and any that something else has.
    pub fn refresh(&mut self, is_taken: impl Fn(u32) -> bool) {
        let is_free =
            |port: u32| !is_taken(port) && TcpListener::bind(("0.0.0.0", port as u16)).is_ok();
        self.0.retain(|port| is_free(*port));
        for _ in 0..100 {
            if self.0.len() == OFFERED {
                break;
            }
            let port = (RANGE.start + crate::random() % (RANGE.end - RANGE.start)) as u32;
            if !self.0.contains(&port) && is_free(port) {
                self.0.push(port);
            }
        }
    }
}
