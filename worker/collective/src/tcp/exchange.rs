//! The one thing that ranks do on the wire: each sends every other a frame, and takes one from it.
//!
//! A frame is the collective's signature and then a payload, whose length follows from the
//! signature. Ranks with nothing to say send a frame too, so every rank sees every mismatch.

use std::io::{IoSlice, IoSliceMut};

use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, readv};
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};

use super::{Call, Link};
use crate::{Element, Error, Signature};

type Header = [[u8; 8]; 2];
const HEADER_BYTES: usize = size_of::<Header>();

/// `outgoing` and `incoming` have a payload for each rank in order. This rank's own is skipped.
pub fn exchange<'a, 'b, T: Element>(
    links: &[Link],
    call: Call,
    outgoing: impl IntoIterator<Item = &'a [T]>,
    incoming: impl IntoIterator<Item = &'b mut [T]>,
) -> Result<(), Error> {
    let mut payloads = outgoing.into_iter().zip(incoming).enumerate();
    let mut transfers: Vec<_> = (links.iter())
        .map(|link| {
            let (_, (outgoing, incoming)) =
                payloads.find(|&(rank, _)| rank == link.peer).expect("a payload for every rank");
            Transfer::new(link, bytemuck::cast_slice(outgoing), bytemuck::cast_slice_mut(incoming))
        })
        .collect();

    loop {
        // Sending comes first, so that peers get our signature even if theirs ends this call.
        transfers.iter_mut().try_for_each(|transfer| transfer.send(call.signature))?;
        transfers.iter_mut().try_for_each(|transfer| transfer.receive(call.signature))?;
        transfers.retain(|transfer| !transfer.awaited().is_empty());
        if transfers.is_empty() {
            return Ok(());
        }
        let sockets = transfers.iter().map(|left| PollFd::new(&left.link.socket, left.awaited()));
        call.abort.wait_for(sockets, call.deadline)?;
    }
}

/// One frame each way on one link. `sent` and `received` count the header too.
struct Transfer<'a> {
    link: &'a Link,
    outgoing: &'a [u8],
    sent: usize,
    header: Header,
    incoming: &'a mut [u8],
    received: usize,
}

impl<'a> Transfer<'a> {
    fn new(link: &'a Link, outgoing: &'a [u8], incoming: &'a mut [u8]) -> Self {
        Self { link, outgoing, sent: 0, header: Header::default(), incoming, received: 0 }
    }

    fn awaited(&self) -> PollFlags {
        let mut events = PollFlags::empty();
        events.set(PollFlags::OUT, self.sent < HEADER_BYTES + self.outgoing.len());
        events.set(PollFlags::IN, self.received < HEADER_BYTES + self.incoming.len());
        events
    }

    fn send(&mut self, ours: Signature) -> Result<(), Error> {
        if !self.awaited().contains(PollFlags::OUT) {
            return Ok(());
        }
        let header: Header = ours.to_words().map(u64::to_le_bytes);
        let (in_header, in_payload) = position(self.sent);
        let rest = [&header.as_flattened()[in_header..], &self.outgoing[in_payload..]];
        let nothing_else = &mut SendAncillaryBuffer::default();
        match sendmsg(&self.link.socket, &rest.map(IoSlice::new), nothing_else, SendFlags::NOSIGNAL)
        {
            Ok(bytes) => self.sent += bytes,
            Err(error) => self.unless_transient(error)?,
        }
        Ok(())
    }

    fn receive(&mut self, ours: Signature) -> Result<(), Error> {
        if !self.awaited().contains(PollFlags::IN) {
            return Ok(());
        }
        let peer = self.link.peer;
        let (in_header, in_payload) = position(self.received);
        let rest =
            [&mut self.header.as_flattened_mut()[in_header..], &mut self.incoming[in_payload..]];
        match readv(&self.link.socket, &mut rest.map(IoSliceMut::new)) {
            Ok(0) => return Err(Error::lost(peer, "it closed the connection")),
            Ok(bytes) => self.received += bytes,
            Err(error) => self.unless_transient(error)?,
        }
        let theirs = Signature::from_words(self.header.map(u64::from_le_bytes));
        if self.received >= HEADER_BYTES && theirs != ours {
            return Err(Error::Mismatch { peer, ours, theirs });
        }
        Ok(())
    }

    fn unless_transient(&self, error: Errno) -> Result<(), Error> {
        match error {
            Errno::AGAIN | Errno::INTR => Ok(()),
            error => Err(Error::lost(self.link.peer, error)),
        }
    }
}

/// How far `bytes` of a frame reach into its header and into its payload.
fn position(bytes: usize) -> (usize, usize) {
    (bytes.min(HEADER_BYTES), bytes.saturating_sub(HEADER_BYTES))
}
