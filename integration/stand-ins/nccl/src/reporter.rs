//! Decides when the profiler plugin hears of what, as each version of NCCL does.
//!
//! The GPU counts the tasks that it has started and completed. The host keeps a count of its own,
//! and reports a task's kernel when the GPU's count has reached the host's. Where the host misses a
//! task, it stays behind for good, and from then on reports kernels before they have run.
//!
//! | NCCL | what the host's count misses |
//! |---|---|
//! | up to 2.30 | a send to the rank itself; a graph's replay, unless the latest launch was a capture |
//! | from 2.31 | a hidden broadcast |
//!
//! From 2.29.2 broadcasts are hidden from the plugin, unless `NCCL_ALLGATHERV_ENABLE` is 0.

use std::env;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;

use crate::collective::{FUNCTIONS, Function};
use crate::mesh::Card;
use crate::plan::{Plan, Task, Work};
use crate::profiler::{Call, Handle, MessageCall, Profiler};

const CHANNELS: u8 = 2;
/// The first version that reports a transfer's start at the enqueue, and not when it is under way.
const EARLY_TRANSFERS: i32 = 22700;
const HIDDEN_BROADCASTS: i32 = 22902;
/// The first version whose host counts a task each time that it is posted.
const PROFILER_THREAD: i32 = 23100;

pub struct Reporter {
    profiler: Profiler,
    rank: usize,
    /// By rank, whether that one is reached over the network.
    is_remote: Vec<bool>,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    host: u64,
    gpu_started: u64,
    gpu_completed: u64,
    was_latest_launch_captured: bool,
    kernels: Vec<Kernel>,
}

/// A task whose kernel has not been reported as ended.
struct Kernel {
    expected_count: u64,
    task: Handle,
    channels: Option<[Handle; CHANNELS as usize]>,
}

impl Reporter {
    pub fn new(profiler: Profiler, rank: usize, cards: &[Card]) -> Self {
        let is_remote = cards.iter().map(|card| card.host != cards[rank].host).collect();
        Self { profiler, rank, is_remote, counts: Mutex::default() }
    }

    /// The program launches a plan, or captures it.
    pub fn prepare(&self, plan: &Plan) {
        if crate::version() >= PROFILER_THREAD {
            return;
        }
        let mut counts = self.counts.lock().unwrap();
        counts.was_latest_launch_captured = plan.is_captured;
        for work in plan.work.iter().filter(|work| !self.is_to_self(work.task)) {
            if !plan.is_captured || is_hidden(work.task) {
                counts.count(work);
            }
        }
    }

    /// The host's part of each run of a plan, which comes before the kernel. `sequences` has each
    /// collective's number.
    pub fn post(&self, plan: &Plan, sequences: &[u64]) {
        let visible = || plan.work.iter().zip(sequences).filter(|(it, _)| !is_hidden(it.task));
        if visible().next().is_none() {
            return;
        }
        let mut counts = self.counts.lock().unwrap();
        let group = self.profiler.group_started();
        for (work, &sequence) in visible() {
            let task = self.enqueued(group, work.task, sequence);
            work.handles.lock().unwrap().0 = task;
            if crate::version() >= EARLY_TRANSFERS {
                self.start_transfers(work);
            }
            let is_counted_now = crate::version() >= PROFILER_THREAD
                || counts.was_latest_launch_captured && !self.is_to_self(work.task);
            if is_counted_now {
                counts.count(work);
            }
            if !self.is_to_self(work.task) {
                let expected_count = work.expected_count.load(SeqCst);
                counts.kernels.push(Kernel { expected_count, task, channels: None });
            }
        }
        self.profiler.stop(group);
        self.report_kernels(&mut counts);
    }

    pub fn kernel_started(&self, plan: &Plan) {
        let mut counts = self.counts.lock().unwrap();
        if crate::version() < EARLY_TRANSFERS {
            plan.work.iter().for_each(|work| self.start_transfers(work));
        }
        counts.gpu_started += plan.work.len() as u64;
        self.report_kernels(&mut counts);
    }

    /// An aborted kernel ends too, but its transfers never do.
    pub fn kernel_ended(&self, plan: &Plan, was_aborted: bool) {
        let mut counts = self.counts.lock().unwrap();
        counts.gpu_completed += plan.work.len() as u64;
        self.report_kernels(&mut counts);
        for work in plan.work.iter().filter(|_| !was_aborted) {
            let transfers = std::mem::take(&mut work.handles.lock().unwrap().1);
            transfers.into_iter().for_each(|transfer| self.profiler.transfer_stopped(transfer));
        }
    }

    pub fn finalize(&self) {
        self.profiler.finalize();
    }

    fn enqueued(&self, group: Handle, task: Task, sequence: u64) -> Handle {
        let (function, message) = match task {
            Task::Send(message) => (c"Send", message),
            Task::Receive(message) => (c"Recv", message),
            Task::Collective(it) => {
                let (function, data_type) = (FUNCTIONS[it.function as usize], it.element().0);
                let (count, root, channels) = (it.count, it.root, CHANNELS);
                let call = Call { sequence, function, count, data_type, root, channels };
                return self.profiler.collective_enqueued(group, &call);
            }
        };
        let (count, data_type, peer) = (message.count, message.element.0, message.peer);
        // NCCL may announce more channels for a message than it then reports.
        let call = MessageCall { function, count, data_type, peer, channels: 2 * CHANNELS };
        self.profiler.message_enqueued(group, &call)
    }

    /// A collective goes around a ring, so it has transfers only with neighbours on other hosts.
    fn start_transfers(&self, work: &Work) {
        let size = self.is_remote.len();
        let peers = match work.task {
            Task::Send(message) => vec![(message.peer, true)],
            Task::Receive(message) => vec![(message.peer, false)],
            Task::Collective(_) => {
                vec![((self.rank + size - 1) % size, false), ((self.rank + 1) % size, true)]
            }
        };
        let (task, transfers) = &mut *work.handles.lock().unwrap();
        for channel in 0..CHANNELS {
            for &(peer, is_send) in peers.iter().filter(|(peer, _)| self.is_remote[*peer]) {
                transfers.push(self.profiler.transfer_started(*task, channel, peer, is_send));
            }
        }
    }

    fn report_kernels(&self, counts: &mut Counts) {
        let Counts { gpu_started, gpu_completed, kernels, .. } = counts;
        kernels.retain_mut(|kernel| {
            if kernel.expected_count > *gpu_started {
                return true;
            }
            let start = |channel| self.profiler.channel_started(kernel.task, channel as u8);
            let channels = *kernel.channels.get_or_insert_with(|| std::array::from_fn(start));
            let has_ended = kernel.expected_count <= *gpu_completed;
            if has_ended {
                channels.into_iter().for_each(|channel| self.profiler.channel_stopped(channel));
            }
            !has_ended
        });
    }

    fn is_to_self(&self, task: Task) -> bool {
        matches!(task, Task::Send(it) | Task::Receive(it) if it.peer == self.rank)
    }
}

impl Counts {
    fn count(&mut self, work: &Work) {
        self.host += 1;
        work.expected_count.store(self.host, SeqCst);
    }
}

fn is_hidden(task: Task) -> bool {
    matches!(task, Task::Collective(it) if matches!(it.function, Function::Broadcast))
        && crate::version() >= HIDDEN_BROADCASTS
        && env::var_os("NCCL_ALLGATHERV_ENABLE").is_none_or(|value| value != "0")
}
