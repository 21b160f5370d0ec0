//! A communicator's life, and the rules of calling it.

use std::ffi::CString;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Duration;
use std::{env, fs, thread};

use crate::collective::{Collective, FUNCTIONS};
use crate::driver::{self, Stream};
use crate::mesh::{GLANCE, Mesh, UniqueId};
use crate::profiler::{Call, Handle, Profiler};
use crate::tuner::Tuner;
use crate::{IN_PROGRESS, SUCCESS, Status, ras};

const CHANNELS: u8 = 2;
/// Of a non-blocking communicator's launches, one in so many returns "in progress".
const SLOW_LAUNCHES: u64 = 5;

#[derive(Default)]
pub struct Communicator {
    pub rank: usize,
    pub size: usize,
    blocks: bool,
    pub formed: OnceLock<Formed>,
    pub state: AtomicI32,
    /// Launches, by function.
    pub counts: [AtomicU64; FUNCTIONS.len()],
    pub aborted: AtomicBool,
    pub ended: AtomicBool,
    /// Background jobs and kernels, for which an abort waits.
    at_work: AtomicUsize,
    in_call: Mutex<()>,
}

pub struct Formed {
    pub hash: u64,
    pub mesh: Mesh,
    profiler: Option<Profiler>,
    tuner: Option<Tuner>,
}

impl Communicator {
    pub fn new(rank: usize, size: usize, blocks: bool) -> &'static Self {
        Box::leak(Box::new(Self { rank, size, blocks, ..Self::default() }))
    }

    pub fn init(&'static self, id: UniqueId, name: Option<CString>) -> Status {
        let _call = self.enter();
        assert!(driver::has_context(), "ncclCommInitRank with no current CUDA context");
        self.job(true, move || {
            let place = [self.rank, self.size];
            let mesh = Mesh::form(id, place, ras::register(self), &self.aborted)?;
            let plugin = env::var_os("NCCL_PROFILER_PLUGIN").filter(|name| name != "none");
            let profiler = plugin.and_then(|path| {
                Profiler::load(path.as_ref(), crate::version(), id.hash(), name.as_deref(), place)
            });
            let tuner = env::var_os("NCCL_TUNER_PLUGIN");
            let tuner = tuner.and_then(|path| Tuner::load(path.as_ref(), self.size));
            self.formed.get_or_init(|| Formed { hash: id.hash(), mesh, profiler, tuner });
            Ok(())
        })
    }

    pub fn state(&self) -> Status {
        let _call = self.enter();
        self.state.load(SeqCst)
    }

    pub fn launch(&'static self, collective: Collective, stream: Stream) -> Status {
        let _call = self.enter();
        let sequence = self.counts[collective.function as usize].fetch_add(1, SeqCst);
        self.job(sequence.is_multiple_of(SLOW_LAUNCHES), move || {
            let formed = self.formed.get().expect("a communicator that has formed");
            formed.tuner.iter().for_each(|tuner| tuner.ask(&collective));
            let call = Call {
                sequence,
                function: FUNCTIONS[collective.function as usize],
                count: collective.count,
                data_type: collective.element().0,
                root: collective.root,
                channels: CHANNELS,
            };
            let profiler = formed.profiler.as_ref().filter(|_| self.size > 1);
            let profiled = profiler.map(|profiler| (profiler, profiler.enqueued(&call)));
            self.at_work.fetch_add(1, SeqCst);
            driver::enqueue(stream, move || {
                self.kernel(collective, &formed.mesh, profiled);
                self.at_work.fetch_sub(1, SeqCst);
            });
            Ok(())
        })
    }

    fn kernel(&self, collective: Collective, mesh: &Mesh, profiled: Option<(&Profiler, Handle)>) {
        let channels = profiled.map(|(profiler, parent)| {
            (profiler, [(); CHANNELS as usize].map(|()| profiler.channel_started(parent)))
        });
        let (source, destination) = collective.bytes(self.size);
        let own = driver::read(collective.from, source);
        let result = match mesh.exchange(collective.tag(), own, &self.aborted) {
            Ok(Some(sources)) => collective.result(self.rank, &sources),
            failure => {
                if let Err(status) = failure {
                    self.state.store(status, SeqCst);
                }
                while !self.aborted.load(SeqCst) {
                    thread::sleep(GLANCE);
                }
                vec![0x7b; destination]
            }
        };
        driver::write(collective.to, &result);
        if let Some((profiler, channels)) = channels {
            channels.into_iter().for_each(|channel| profiler.channel_stopped(channel));
        }
    }

    pub fn finalize(&'static self) -> Status {
        let _call = self.enter();
        self.job(true, || Ok(()))
    }

    pub fn end(&self, abort: bool) -> Status {
        let _call = self.enter();
        let trap = env::var_os("STAND_IN_NCCL_HANG_IN_ABORT");
        if abort && trap.is_some_and(|file| fs::remove_file(file).is_ok()) {
            loop {
                thread::park();
            }
        }
        self.aborted.store(abort, SeqCst);
        let hang_up = || self.formed.get().map(|formed| formed.mesh.hang_up());
        while self.at_work.load(SeqCst) != 0 {
            abort.then(hang_up);
            thread::sleep(GLANCE);
        }
        hang_up();
        if let Some(profiler) = self.formed.get().and_then(|formed| formed.profiler.as_ref()) {
            profiler.finalize();
        }
        self.formed.get().iter().flat_map(|formed| &formed.tuner).for_each(Tuner::destroy);
        self.ended.store(true, SeqCst);
        SUCCESS
    }

    /// Does `work` now, or if `is_slow` and the communicator does not block, a little later.
    fn job(
        &'static self,
        is_slow: bool,
        work: impl FnOnce() -> Result<(), Status> + Send + 'static,
    ) -> Status {
        match self.state.load(SeqCst) {
            IN_PROGRESS => panic!("a call was made while the one before was in progress"),
            SUCCESS if self.blocks || !is_slow => return work().err().unwrap_or(SUCCESS),
            SUCCESS => self.state.store(IN_PROGRESS, SeqCst),
            failure => return failure,
        }
        self.at_work.fetch_add(1, SeqCst);
        thread::spawn(move || {
            thread::sleep(Duration::from_millis(1));
            let outcome = work().err().unwrap_or(SUCCESS);
            let _ = self.state.compare_exchange(IN_PROGRESS, outcome, SeqCst, SeqCst);
            self.at_work.fetch_sub(1, SeqCst);
        });
        IN_PROGRESS
    }

    fn enter(&self) -> MutexGuard<'_, ()> {
        let call = self.in_call.try_lock().expect("two calls overlap on one communicator");
        assert!(!self.ended.load(SeqCst), "a communicator was used after its end");
        call
    }
}
