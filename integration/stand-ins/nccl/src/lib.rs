//! A stand-in for `libnccl.so.2`, for tests. It moves real bytes between processes over loopback.
//!
//! Like the real one, it hangs on a peer that is frozen or in another collective, returns "in
//! progress", leaves garbage after an abort, can be captured in a graph, calls the plugins and
//! answers RAS. Ranks whose `NCCL_HOSTID` differs count as being on different nodes. A call that
//! breaks NCCL's rules panics, which ends the process.
//!
//! | variable | effect |
//! |---|---|
//! | `STAND_IN_NCCL_VERSION` | the version code, which also picks the plugin's interface; 23007 |
//! | `STAND_IN_NCCL_HANG_IN_ABORT` | a file: the abort that manages to remove it never returns |
//! | `STAND_IN_NCCL_CUT` | a file: while it exists, no kernel or transfer ends |
//! | `STAND_IN_NCCL_LOSES_A_TERM` | an all-reduce leaves out rank 0, and reports success |

#![allow(non_snake_case, reason = "the names are nccl.h's")]

mod collective;
mod communicator;
mod driver;
mod mesh;
mod plan;
mod profiler;
mod ras;
mod reporter;
mod tuner;

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_uint};
use std::{env, ptr};

use collective::{Collective, Function};
use communicator::Communicator;
use driver::Stream;
use mesh::UniqueId;
use plan::{Message, Task};

type Status = c_int;
const SUCCESS: Status = 0;
const SYSTEM_ERROR: Status = 2;
const INVALID_ARGUMENT: Status = 4;
const INVALID_USAGE: Status = 5;
const REMOTE_ERROR: Status = 6;
const IN_PROGRESS: Status = 7;

/// Communicators are never freed, so that a use after the end is caught.
type Comm = &'static Communicator;

/// `ncclConfig_t`, as far as we read it.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    _between: [c_int; 7],
    name: *const c_char,
}

/// The calls that a thread has made since `ncclGroupStart`.
#[derive(Default)]
struct Group {
    depth: usize,
    launches: Vec<(Comm, Stream, Vec<Task>)>,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

fn version() -> c_int {
    env::var("STAND_IN_NCCL_VERSION").map_or(23007, |code| code.parse().expect("a version code"))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(code: &mut c_int) -> Status {
    *code = version();
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(status: Status) -> *const c_char {
    let text = match status {
        SUCCESS => c"no error",
        INVALID_ARGUMENT => c"invalid argument",
        INVALID_USAGE => c"invalid usage",
        REMOTE_ERROR => c"a peer has gone",
        IN_PROGRESS => c"in progress",
        _ => c"system error",
    };
    text.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_comm: usize) -> *const c_char {
    c"".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: &mut UniqueId) -> Status {
    UniqueId::fresh().map(|fresh| *id = fresh).map_or(SYSTEM_ERROR, |()| SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(
    comm: &mut Option<Comm>,
    size: c_int,
    id: UniqueId,
    rank: c_int,
) -> Status {
    ncclCommInitRankConfig(comm, size, id, rank, None)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    comm: &mut Option<Comm>,
    size: c_int,
    id: UniqueId,
    rank: c_int,
    config: Option<&Config>,
) -> Status {
    let is_malformed = |it: &Config| it.magic != 0xcafe_beef || it.size < size_of::<Config>();
    if !(0..size).contains(&rank) || config.is_some_and(is_malformed) {
        return INVALID_ARGUMENT;
    }
    let name = config.map_or(ptr::null(), |config| config.name);
    // SAFETY: a name is a C string.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_owned());
    let blocks = config.is_none_or(|config| config.blocking != 0);
    comm.insert(Communicator::new(rank as usize, size as usize, blocks)).init(id, name)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(comm: Comm, state: &mut Status) -> Status {
    *state = comm.state();
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(comm: Comm) -> Status {
    comm.finalize()
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(comm: Comm) -> Status {
    comm.end(false)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(comm: Comm) -> Status {
    comm.end(true)
}

/// The three collectives that take no root. `op` is 0 for a sum, the only one that we know.
macro_rules! collective {
    ($symbol:ident, $function:ident $(, $op:ident)?) => {
        #[unsafe(no_mangle)]
        extern "C" fn $symbol(
            from: u64,
            to: u64,
            count: usize,
            data_type: c_int,
            $($op: c_int,)?
            comm: Comm,
            stream: Stream,
        ) -> Status {
            $(assert_eq!($op, 0, "the stand-in only sums");)?
            let function = Function::$function;
            let collective = Collective { function, from, to, count, data_type, root: 0 };
            call(comm, stream, Task::Collective(collective))
        }
    };
}
collective!(ncclAllReduce, AllReduce, op);
collective!(ncclReduceScatter, ReduceScatter, op);
collective!(ncclAllGather, AllGather);

#[unsafe(no_mangle)]
extern "C" fn ncclBroadcast(
    from: u64,
    to: u64,
    count: usize,
    data_type: c_int,
    root: c_int,
    comm: Comm,
    stream: Stream,
) -> Status {
    let function = Function::Broadcast;
    call(comm, stream, Task::Collective(Collective { function, from, to, count, data_type, root }))
}

macro_rules! point_to_point {
    ($symbol:ident, $task:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $symbol(
            address: u64,
            count: usize,
            data_type: c_int,
            peer: c_int,
            comm: Comm,
            stream: Stream,
        ) -> Status {
            let (element, peer) = (collective::element(data_type), peer as usize);
            if peer >= comm.size {
                return INVALID_ARGUMENT;
            }
            call(comm, stream, Task::$task(Message { address, count, element, peer }))
        }
    };
}
point_to_point!(ncclSend, Send);
point_to_point!(ncclRecv, Receive);

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Status {
    GROUP.with_borrow_mut(|group| group.depth += 1);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Status {
    let launches = GROUP.with_borrow_mut(|group| {
        group.depth = group.depth.checked_sub(1).expect("a group to end");
        if group.depth == 0 { std::mem::take(&mut group.launches) } else { Vec::new() }
    });
    let statuses = launches.into_iter().map(|(comm, stream, tasks)| comm.launch(tasks, stream));
    statuses.reduce(|first, next| if first == SUCCESS { next } else { first }).unwrap_or(SUCCESS)
}

/// Every call is a group, of its own if no other is open.
fn call(comm: Comm, stream: Stream, task: Task) -> Status {
    ncclGroupStart();
    GROUP.with_borrow_mut(|Group { launches, .. }| {
        match launches.iter_mut().find(|(other, ..)| ptr::eq(*other, comm)) {
            Some((.., tasks)) => tasks.push(task),
            None => launches.push((comm, stream, vec![task])),
        }
    });
    ncclGroupEnd()
}
