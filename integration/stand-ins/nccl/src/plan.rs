//! One kernel launch: the collectives, sends and receives of a group, on one communicator.

use std::ffi::CStr;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;

use crate::collective::Collective;
use crate::profiler::Handle;

#[derive(Clone, Copy)]
pub enum Task {
    Collective(Collective),
    Send(Message),
    Receive(Message),
}

#[derive(Clone, Copy)]
pub struct Message {
    pub address: u64,
    pub count: usize,
    /// The name and width of its elements.
    pub element: (&'static CStr, usize),
    pub peer: usize,
}

impl Message {
    pub fn bytes(&self) -> usize {
        self.count * self.element.1
    }
}

/// A plan that a graph has captured runs at each replay.
pub struct Plan {
    pub work: Vec<Work>,
    pub is_captured: bool,
}

/// A task, with what the reporter keeps for it from one run to the next.
pub struct Work {
    pub task: Task,
    /// The value of the GPU's work counter at which the host believes that this task runs.
    pub expected_count: AtomicU64,
    /// The plugin's handles for the task and for its open transfers.
    pub handles: Mutex<(Handle, Vec<Handle>)>,
}

impl Plan {
    pub fn new(mut tasks: Vec<Task>, is_captured: bool) -> Self {
        // NCCL runs a group's tasks side by side. Sends never block here, so they go first.
        tasks.sort_by_key(|task| matches!(task, Task::Receive(_)));
        let work =
            |task| Work { task, expected_count: AtomicU64::new(0), handles: Mutex::default() };
        Self { work: tasks.into_iter().map(work).collect(), is_captured }
    }
}
