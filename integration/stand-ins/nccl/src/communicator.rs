//! A communicator's life, and the rules of calling it.

use std::ffi::CString;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;
use std::{env, fs, thread};

use crate::collective::FUNCTIONS;
use crate::driver::{self, Stream};
use crate::mesh::{GLANCE, Mesh, UniqueId};
use crate::plan::{Plan, Task};
use crate::profiler::Profiler;
use crate::reporter::Reporter;
use crate::tuner::Tuner;
use crate::{IN_PROGRESS, SUCCESS, Status, ras};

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
    launches: AtomicU64,
    pub aborted: AtomicBool,
    pub ended: AtomicBool,
    /// Background jobs and kernels, for which an abort waits.
    at_work: AtomicUsize,
    in_call: Mutex<()>,
}

pub struct Formed {
    pub hash: u64,
    pub mesh: Mesh,
    reporter: Option<Reporter>,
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
            let reporter = profiler.map(|it| Reporter::new(it, self.rank, &mesh.cards));
            let tuner = env::var_os("NCCL_TUNER_PLUGIN");
            let tuner = tuner.and_then(|path| Tuner::load(path.as_ref(), self.size));
            self.formed.get_or_init(|| Formed { hash: id.hash(), mesh, reporter, tuner });
            Ok(())
        })
    }

    pub fn state(&self) -> Status {
        let _call = self.enter();
        self.state.load(SeqCst)
    }

    pub fn launch(&'static self, tasks: Vec<Task>, stream: Stream) -> Status {
        let _call = self.enter();
        let is_slow = self.launches.fetch_add(1, SeqCst).is_multiple_of(SLOW_LAUNCHES);
        self.job(is_slow, move || {
            for task in &tasks {
                if let (Task::Collective(collective), Some(tuner)) = (task, &self.formed().tuner) {
                    tuner.ask(collective);
                }
            }
            let plan = Arc::new(Plan::new(tasks, driver::is_capturing(stream)));
            self.reporter().inspect(|reporter| reporter.prepare(&plan));
            if plan.is_captured {
                let same = plan.clone();
                let on_host = Box::new(move || self.post(&same));
                driver::capture(stream, on_host, Box::new(move || self.kernel(&plan)));
            } else {
                self.post(&plan);
                driver::enqueue(stream, move || self.kernel(&plan));
            }
            Ok(())
        })
    }

    /// The host's part of each run of a plan. Replays are counted only for a profiler.
    fn post(&self, plan: &Plan) {
        self.at_work.fetch_add(1, SeqCst);
        let is_counted = !plan.is_captured || self.reporter().is_some();
        let sequence = |task| match task {
            Task::Collective(it) => {
                self.counts[it.function as usize].fetch_add(is_counted.into(), SeqCst)
            }
            Task::Send(_) | Task::Receive(_) => 0,
        };
        let sequences: Vec<_> = plan.work.iter().map(|work| sequence(work.task)).collect();
        self.reporter().inspect(|reporter| reporter.post(plan, &sequences));
    }

    fn kernel(&self, plan: &Plan) {
        self.reporter().inspect(|reporter| reporter.kernel_started(plan));
        plan.work.iter().for_each(|work| self.run(work.task));
        let cut = env::var_os("STAND_IN_NCCL_CUT");
        self.wait_while(|| cut.as_ref().is_some_and(|file| Path::new(file).exists()));
        self.reporter().inspect(|reporter| reporter.kernel_ended(plan, self.aborted.load(SeqCst)));
        self.at_work.fetch_sub(1, SeqCst);
    }

    /// A task whose peer has gone, or has made another call, hangs until the abort.
    fn run(&self, task: Task) {
        let mesh = &self.formed().mesh;
        let (to, length, outcome) = match task {
            Task::Send(it) => {
                let sent = mesh.send(it.peer, driver::read(it.address, it.bytes()));
                (it.address, 0, sent.map(|()| Some(Vec::new())))
            }
            Task::Receive(it) => {
                let bytes = mesh.receive(it.peer, &self.aborted);
                (it.address, it.bytes(), bytes.map(|got| (got.len() == it.bytes()).then_some(got)))
            }
            Task::Collective(it) => {
                let (source, destination) = it.bytes(self.size);
                let all = mesh.exchange(it.tag(), driver::read(it.from, source), &self.aborted);
                (it.to, destination, all.map(|all| Some(it.result(self.rank, &all?))))
            }
        };
        let result = outcome.inspect_err(|status| self.state.store(*status, SeqCst)).ok().flatten();
        self.wait_while(|| result.is_none());
        driver::write(to, &result.unwrap_or_else(|| vec![0x7b; length]));
    }

    fn wait_while(&self, is_held_up: impl Fn() -> bool) {
        while is_held_up() && !self.aborted.load(SeqCst) {
            thread::sleep(GLANCE);
        }
    }

    fn formed(&self) -> &Formed {
        self.formed.get().expect("a communicator that has formed")
    }

    /// A communicator of one rank launches no kernel of NCCL's, and so has no events.
    fn reporter(&self) -> Option<&Reporter> {
        self.formed().reporter.as_ref().filter(|_| self.size > 1)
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
        self.formed.get().iter().flat_map(|formed| &formed.reporter).for_each(Reporter::finalize);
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
