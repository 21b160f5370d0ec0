//! The test plays NCCL, through the C interface.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ffi::CStr;
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::ptr;
use std::sync::{LazyLock, Mutex};

use ringkeeper_page::{CounterKind, Counters, Reader, SELF_COUNTED, Writer};

use crate::descriptor::{
    Aligned, COLL, Coll, Descriptor, GROUP, KERNEL_CH, P2P, P2p, PROXY_OP, ProxyOp,
};
use crate::handle::Handle;
use crate::profiler::ncclProfiler_v6 as PLUGIN;
use crate::tracker::MAX_UNFINISHED;

static READER: LazyLock<Reader> = LazyLock::new(|| {
    let page = ringkeeper_page::create().unwrap();
    let path = PathBuf::from(format!("/proc/self/fd/{}", page.as_raw_fd()));
    crate::PAGE.set(Writer::open(&path).ok()).unwrap();
    Reader::open(&path).unwrap()
});

/// Keeps apart the tests that could disturb each other: the slots of messages do not say whose they
/// are, and a late event takes a lock that must be free when another test forks.
static ALONE: Mutex<()> = Mutex::new(());

/// Tests share the page, so each has an id of its own.
struct Communicator {
    id: u64,
    rank: i32,
    context: Handle,
    mask: i32,
}

impl Communicator {
    fn new(id: u64, name: &CStr) -> Self {
        LazyLock::force(&READER);
        let (mut context, mut mask) = Default::default();
        // SAFETY: the name is a C string.
        unsafe { (PLUGIN.init)(Some(&mut context), id, Some(&mut mask), name.as_ptr()) };
        Self { id, rank: 0, context, mask }
    }

    fn start<Detail>(&self, kind: u64, parent: Handle, detail: Detail) -> Handle {
        let descriptor = Descriptor { kind, parent, rank: self.rank, detail: Aligned(detail) };
        let mut handle = Handle::default();
        // SAFETY: the descriptor is of this version.
        unsafe { (PLUGIN.start)(self.context, Some(&mut handle), (&raw const descriptor).cast()) };
        handle
    }

    fn launch(&self) {
        (PLUGIN.stop)(self.start(GROUP, Handle::default(), ()));
    }

    fn enqueue(&self, count: usize, channels: u8) -> Handle {
        self.enqueue_with(c"RING", count, channels)
    }

    fn enqueue_with(&self, algorithm: &'static CStr, count: usize, channels: u8) -> Handle {
        let detail = Coll {
            sequence: 0,
            function: c"AllReduce".into(),
            buffers: [0; 2],
            count,
            root: 3,
            data_type: c"ncclBfloat16".into(),
            channels,
            warps: 0,
            algorithm: algorithm.into(),
        };
        let collective = self.start(COLL, Handle::default(), detail);
        (PLUGIN.stop)(collective);
        collective
    }

    fn message(&self, function: &'static CStr, peer: i32) -> Handle {
        let (function, data_type) = (function.into(), c"ncclInt8".into());
        self.start(P2P, Handle::default(), P2p { function, buffer: 0, data_type, count: 1, peer })
    }

    fn channel(&self, operation: Handle) -> Handle {
        self.start(KERNEL_CH, operation, 0_u8)
    }

    fn transfer(&self, operation: Handle, pid: u32, is_send: i32) -> Handle {
        let detail = ProxyOp { pid, channel: 0, peer: 1, steps: 1, chunk_bytes: 1, is_send };
        self.start(PROXY_OP, operation, detail)
    }

    fn receive_transfer(&self, operation: Handle) -> Handle {
        self.transfer(operation, crate::pid(), 0)
    }

    fn run_one(&self) {
        self.launch();
        let collective = self.enqueue(8, 2);
        for channel in [self.channel(collective), self.channel(collective)] {
            (PLUGIN.record)(channel, 0, ptr::null());
            (PLUGIN.stop)(channel);
        }
    }

    fn counters(&self) -> Option<Counters> {
        READER.snapshot().counters.into_iter().find(|it| it.communicator == self.id)
    }

    fn counts(&self) -> Option<(u64, u64)> {
        self.counters().map(|it| (it.entered, it.finished))
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        (PLUGIN.finalize)(self.context);
    }
}

#[test]
fn a_collective_is_entered_with_its_first_channel_and_finished_with_its_last() {
    let ring = Communicator::new(1, c"");
    let collective = ring.enqueue(1024, 2);
    assert_eq!(ring.counts(), Some((0, 0)));
    (PLUGIN.stop)(ring.channel(collective));
    let last = ring.channel(collective);
    assert_eq!(ring.counts(), Some((1, 0)));
    assert_eq!(ring.counters().unwrap().latest.unwrap().to_string(), "all-reduce of 1024 bf16");
    (PLUGIN.stop)(last);
    assert_eq!(ring.counts(), Some((1, 1)));
}

#[test]
fn collectives_that_share_a_kernel_are_counted_in_the_order_of_their_calls() {
    let ring = Communicator::new(2, c"");
    ring.launch();
    let (first, second) = (ring.enqueue(1, 1), ring.enqueue(2, 1));
    (PLUGIN.stop)(ring.channel(second));
    assert_eq!(ring.counts(), Some((2, 0)));
    (PLUGIN.stop)(ring.channel(first));
    assert_eq!(ring.counts(), Some((2, 2)));
    assert_eq!(ring.counters().unwrap().latest.unwrap().count(), 2);
}

#[test]
fn a_kernel_that_reports_no_channels_never_looks_like_a_wait() {
    let ring = Communicator::new(3, c"");
    ring.launch();
    ring.enqueue(1, 0);
    assert_eq!(ring.counts(), Some((0, 0)));
    ring.run_one();
    assert_eq!(ring.counts(), Some((2, 2)));
}

#[test]
fn a_collective_that_the_gpu_has_not_reached_shows_as_enqueued() {
    let ring = Communicator::new(8, c"");
    ring.enqueue(1, 1);
    assert_eq!(ring.counters().map(|it| (it.enqueued, it.entered)), Some((1, 0)));
}

#[test]
fn a_kernel_whose_end_is_reported_early_is_unfinished_until_its_transfers_end() {
    let ring = Communicator::new(9, c"");
    ring.launch();
    let collective = ring.enqueue(1, 1);
    let transfers = [ring.receive_transfer(collective), ring.receive_transfer(collective)];
    (PLUGIN.stop)(ring.channel(collective));
    ring.run_one();
    for transfer in transfers {
        assert_eq!(ring.counts(), Some((2, 0)));
        (PLUGIN.stop)(transfer);
    }
    assert_eq!(ring.counts(), Some((2, 2)));
}

#[test]
fn a_rank_that_only_sends_waits_for_its_sends() {
    let ring = Communicator::new(10, c"");
    let collective = ring.enqueue(1, 1);
    let send = ring.transfer(collective, crate::pid(), 1);
    (PLUGIN.stop)(ring.channel(collective));
    assert_eq!(ring.counts(), Some((1, 0)));
    (PLUGIN.stop)(send);
    assert_eq!(ring.counts(), Some((1, 1)));
}

#[test]
fn a_transfer_that_will_never_be_reported_as_ended_is_no_wait() {
    let ring = Communicator::new(11, c"");
    let through_a_switch = ring.enqueue_with(c"COLLNET_DIRECT", 1, 1);
    ring.receive_transfer(through_a_switch);
    (PLUGIN.stop)(ring.channel(through_a_switch));
    let own = ring.enqueue(1, 1);
    ring.transfer(own, crate::pid() + 1, 0);
    (PLUGIN.stop)(ring.channel(own));
    assert_eq!(ring.counts(), Some((2, 2)));
}

#[test]
fn a_kernel_and_a_transfer_that_end_on_two_threads_finish_their_collective() {
    let ring = Communicator::new(12, c"");
    let collectives: Vec<_> = (0..MAX_UNFINISHED).map(|_| ring.enqueue(1, 1)).collect();
    let transfers: Vec<_> = collectives.iter().map(|it| ring.receive_transfer(*it)).collect();
    let both_ready = std::sync::Barrier::new(2);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            both_ready.wait();
            transfers.iter().for_each(|it| _ = (PLUGIN.stop)(*it));
        });
        both_ready.wait();
        collectives.iter().for_each(|it| _ = (PLUGIN.stop)(ring.channel(*it)));
    });
    assert_eq!(ring.counts(), Some((MAX_UNFINISHED, MAX_UNFINISHED)));
}

#[test]
fn both_ends_of_a_pair_count_under_one_id_and_further_peers_share_a_slot() {
    let messages = |kind| {
        let counters = READER.snapshot().counters.into_iter().filter(|it| it.kind == kind);
        counters.map(|it| (it.communicator, it.entered, it.finished)).collect::<Vec<_>>()
    };
    let _alone = ALONE.lock();
    let (sender, mut receiver) = (Communicator::new(13, c""), Communicator::new(13, c""));
    receiver.rank = 1;
    (PLUGIN.stop)(sender.channel(sender.message(c"Send", 0)));
    (PLUGIN.stop)(sender.channel(sender.message(c"Send", 1)));
    (PLUGIN.stop)(receiver.channel(receiver.message(c"Recv", 0)));
    receiver.channel(receiver.message(c"Recv", 0));
    let [(pair, 1, 1)] = messages(CounterKind::Sends)[..] else { panic!("one message was sent") };
    assert_eq!(messages(CounterKind::Receives), [(pair, 2, 1)]);
    assert_eq!(sender.counts(), Some((0, 0)));

    (2..20).for_each(|peer| _ = sender.channel(sender.message(c"Send", peer)));
    assert_eq!(messages(CounterKind::Sends).len(), 14);
    assert!(matches!(messages(CounterKind::OtherWaits)[..], [(_, 5, 0)]));
}

#[test]
fn too_long_a_backlog_ends_the_counting() {
    let ring = Communicator::new(4, c"");
    let oldest = ring.enqueue(1, 1);
    (0..MAX_UNFINISHED).for_each(|_| _ = ring.enqueue(1, 1));
    (PLUGIN.stop)(ring.channel(oldest));
    assert_eq!(ring.counts(), None);
}

#[test]
fn the_sdks_communicator_costs_nothing_and_is_not_counted_twice() {
    let ring = Communicator::new(5, SELF_COUNTED);
    ring.run_one();
    assert_eq!((ring.mask, ring.counts()), (0, None));
}

#[test]
fn null_and_late_events_count_for_nothing() {
    let _alone = ALONE.lock();
    for _ in 0..200 {
        let old = Communicator::new(6, c"");
        let late = old.channel(old.enqueue(1, 1));
        drop(old);
        let new = Communicator::new(6, c"");
        (PLUGIN.stop)(late);
        (PLUGIN.stop)(new.channel(Handle::default()));
        // SAFETY: null is what is being tested.
        unsafe { (PLUGIN.start)(new.context, None, ptr::null()) };
        assert_eq!(new.counts(), Some((0, 0)));
    }
}

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it is the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Whether `work` neither allocates nor makes a system call, in a child that dies if it makes one.
fn is_self_contained(work: impl FnOnce()) -> bool {
    use libc::*;
    let rule = |code: u32, k: u32, jf: u8| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut rules = [
        rule(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        rule(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group as u32, 1),
        rule(BPF_RET | BPF_K, SECCOMP_RET_ALLOW, 0),
        rule(BPF_RET | BPF_K, SECCOMP_RET_KILL_THREAD, 0),
    ];
    let only_exit = sock_fprog { len: rules.len() as u16, filter: rules.as_mut_ptr() };
    let (before, mut status) = (ALLOCATIONS.get(), 0);
    // SAFETY: the child needs no lock of another thread, and never returns.
    unsafe {
        match fork() {
            0 => {
                prctl(PR_SET_DUMPABLE, 0_u64);
                prctl(PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64);
                prctl(PR_SET_SECCOMP, c_ulong::from(SECCOMP_MODE_FILTER), &raw const only_exit);
                work();
                _exit((ALLOCATIONS.get() != before).into())
            }
            child => assert_eq!(waitpid(child, &mut status, 0), child),
        }
    }
    status == 0
}

#[test]
fn counting_makes_no_system_call_and_no_allocation() {
    let _alone = ALONE.lock();
    let ring = Communicator::new(7, c"");
    let run_across_nodes = |_| {
        ring.launch();
        let collective = ring.enqueue(8, 1);
        let transfer = ring.receive_transfer(collective);
        (PLUGIN.stop)(ring.channel(collective));
        (PLUGIN.stop)(transfer);
    };
    assert!(is_self_contained(|| (0..3 * MAX_UNFINISHED).for_each(run_across_nodes)));
    assert_eq!(ring.counts(), Some((3 * MAX_UNFINISHED, 3 * MAX_UNFINISHED)));

    // A peer's first message takes a slot. The child closes the communicator, which frees that slot.
    let pipeline = ManuallyDrop::new(Communicator::new(14, c""));
    assert!(is_self_contained(|| {
        (PLUGIN.stop)(pipeline.channel(pipeline.message(c"Send", 1)));
        (PLUGIN.finalize)(pipeline.context);
    }));

    assert!(!is_self_contained(std::thread::yield_now), "a system call must show");
    assert!(!is_self_contained(|| drop(std::hint::black_box(Box::new(1)))), "and so must this");
}
