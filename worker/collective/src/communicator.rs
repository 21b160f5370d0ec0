//! What holds for every transport: checked arguments, counters, and failure that lasts.

use std::fmt;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use ringkeeper_page::{Function, Signature, Tally};

use crate::abort::Deadline;
use crate::tcp::{self, Call, Tcp};
use crate::{Abort, Buffer, BufferMut, Element, Error, Summable};

/// One rank's end of a ring. Every collective blocks until all ranks have entered it.
///
/// A failed communicator keeps its connections until it is dropped, so that its peers see the
/// first fault and not this rank's reaction to it.
pub struct Communicator {
    rank: usize,
    size: usize,
    transport: Tcp,
    abort: Abort,
    deadline: Duration,
    tally: Option<Tally>,
    failure: Option<Error>,
}

impl Communicator {
    /// Connects to the ranks at `addresses`, admitting only holders of `secret`, and returns once
    /// all are there. `listener` is the one at `addresses[rank]`. Traffic is not encrypted.
    pub fn over_tcp(
        listener: TcpListener,
        rank: usize,
        addresses: &[SocketAddr],
        secret: &[u8; 32],
        abort: Abort,
    ) -> Result<Self, Error> {
        let size = addresses.len();
        if rank >= size {
            return Err(Error::Usage(format!("a ring of {size} has no rank {rank}")));
        }
        let links = tcp::form(listener, rank, addresses, secret, &abort)?;
        Ok(Self::new(rank, size, Tcp::new(rank, links), abort))
    }

    /// A ring of one, which needs no network.
    pub fn alone(abort: Abort) -> Self {
        Self::new(0, 1, Tcp::new(0, Vec::new()), abort)
    }

    fn new(rank: usize, size: usize, transport: Tcp, abort: Abort) -> Self {
        let deadline = Deadline::BACKSTOP;
        Self { rank, size, transport, abort, deadline, tally: None, failure: None }
    }

    /// Publishes each collective on a counter page.
    #[must_use]
    pub fn counted_by(self, tally: Tally) -> Self {
        Self { tally: Some(tally), ..self }
    }

    /// How long one collective may take. The default of 24 hours is only a backstop.
    #[must_use]
    pub fn with_deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks the ring has.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The switch that ends this communicator, and shows other threads whether it has ended.
    pub fn abort_handle(&self) -> &Abort {
        &self.abort
    }

    /// Fails as the next collective would: with the first error, or because of an abort.
    pub fn check(&self) -> Result<(), Error> {
        self.failure.clone().map_or_else(|| self.abort.check(), Err)
    }

    /// Replaces each element by its sum over all ranks.
    pub fn all_reduce<'a, T: Summable>(
        &mut self,
        data: impl Into<BufferMut<'a, T>>,
    ) -> Result<(), Error> {
        let data = data.into();
        let signature = signature::<T>(Function::AllReduce, data.count());
        self.run(signature, |tcp, call| tcp.all_reduce(call, data.on_host()))
    }

    /// Fills `whole` with every rank's `share`, in rank order.
    pub fn all_gather<'a, T: Element>(
        &mut self,
        share: impl Into<Buffer<'a, T>>,
        whole: impl Into<BufferMut<'a, T>>,
    ) -> Result<(), Error> {
        let (share, whole) = (share.into(), whole.into());
        let signature = signature::<T>(Function::AllGather, share.count());
        self.require_shares(signature, share.count(), whole.count())?;
        self.run(signature, |tcp, call| tcp.all_gather(call, share.on_host(), whole.on_host()))
    }

    /// Sums `whole` over all ranks, and leaves this rank's part of the sum in `share`.
    pub fn reduce_scatter<'a, T: Summable>(
        &mut self,
        whole: impl Into<Buffer<'a, T>>,
        share: impl Into<BufferMut<'a, T>>,
    ) -> Result<(), Error> {
        let (whole, share) = (whole.into(), share.into());
        let signature = signature::<T>(Function::ReduceScatter, share.count());
        self.require_shares(signature, share.count(), whole.count())?;
        self.run(signature, |tcp, call| tcp.reduce_scatter(call, whole.on_host(), share.on_host()))
    }

    /// Gives every rank the `data` of rank `root`. It must have the same length on all.
    pub fn broadcast<'a, T: Element>(
        &mut self,
        data: impl Into<BufferMut<'a, T>>,
        root: usize,
    ) -> Result<(), Error> {
        if root >= self.size {
            let problem = format!("cannot broadcast from rank {root} in a ring of {}", self.size);
            return Err(self.fail(Error::Usage(problem)));
        }
        let data = data.into();
        let signature = signature::<T>(Function::Broadcast, data.count()).with_root(root as u32);
        self.run(signature, |tcp, call| tcp.broadcast(call, data.on_host(), root))
    }

    pub fn barrier(&mut self) -> Result<(), Error> {
        self.run(Signature::BARRIER, Tcp::barrier)
    }

    fn require_shares(&mut self, call: Signature, share: usize, whole: usize) -> Result<(), Error> {
        let (size, needed) = (self.size, share * self.size);
        if whole == needed {
            return Ok(());
        }
        Err(self.fail(Error::Usage(format!(
            "{call} in a ring of {size} needs a whole buffer of {needed} elements, not {whole}"
        ))))
    }

    fn run(
        &mut self,
        signature: Signature,
        collective: impl FnOnce(&mut Tcp, Call) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.check()?;
        if let Some(tally) = &mut self.tally {
            tally.enter(signature);
        }
        let call = Call { signature, abort: &self.abort, deadline: Deadline::after(self.deadline) };
        collective(&mut self.transport, call).map_err(|error| self.fail(error))?;
        if let Some(tally) = &mut self.tally {
            tally.finish(signature);
        }
        Ok(())
    }

    /// What goes wrong after an abort or an earlier failure is only its echo.
    fn fail(&mut self, error: Error) -> Error {
        let first = self.check().err().unwrap_or(error);
        self.abort.abort();
        self.failure.insert(first).clone()
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank)
            .field("size", &self.size)
            .field("failure", &self.failure)
            .finish_non_exhaustive()
    }
}

fn signature<T: Element>(function: Function, count: usize) -> Signature {
    Signature::new(function, T::DATA_TYPE, count as u64)
}
