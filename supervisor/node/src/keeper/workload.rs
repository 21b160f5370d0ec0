//! The thing that a keeper runs, which is either a tree of processes or a container.

use std::future::pending;
use std::os::fd::OwnedFd;

use ringkeeper_host::cgroup::Cgroup;
use rustix::process::Signal;

use super::process_tree::ProcessTree;
use super::protocol::{Ending, LaunchSpec};
use crate::container::Container;

pub(crate) enum Workload {
    ProcessTree(ProcessTree),
    Container(Container),
}

pub(crate) enum WorkloadEvent {
    /// A container has started, with this program under this init process.
    Started { pid: u32, ancestor: u32 },
    /// Processes have ended. `root` is set the one time that the rank's own process is among them.
    Reaped { root: Option<Ending>, is_gone: bool },
}

impl Workload {
    pub fn start(
        spec: &LaunchSpec,
        cgroup: Option<&Cgroup>,
        pipes: [OwnedFd; 2],
    ) -> Result<Self, String> {
        match &spec.container {
            Some(container) => {
                Container::start(container.clone(), spec.is_parked, pipes).map(Self::Container)
            }
            None => ProcessTree::spawn(spec, cgroup, pipes).map(Self::ProcessTree),
        }
    }

    /// The rank's pid. That of a container comes later, in [`WorkloadEvent::Started`].
    pub fn pid(&self) -> Option<u32> {
        if let Self::ProcessTree(tree) = self { Some(tree.root) } else { None }
    }

    /// Tells a warm spare to take up the launch `spec`.
    pub fn wake(&mut self, spec: &LaunchSpec) {
        match self {
            Self::ProcessTree(tree) => tree.wake(&spec.env),
            Self::Container(parked) => spec.container.iter().for_each(|it| parked.wake(it.clone())),
        }
    }

    pub fn terminate(&mut self) {
        match self {
            // A stopped process would not act on SIGTERM.
            Self::ProcessTree(tree) => {
                [Signal::TERM, Signal::CONT].into_iter().for_each(|it| tree.signal(it))
            }
            Self::Container(container) => container.terminate(),
        }
    }

    pub fn kill(&mut self) {
        match self {
            Self::ProcessTree(tree) => tree.signal(Signal::KILL),
            Self::Container(container) => container.kill(),
        }
    }

    /// Whether we signalled the rank before it had begun to die of anything else.
    pub fn was_ordered(&self) -> bool {
        match self {
            Self::ProcessTree(tree) => tree.was_ordered,
            Self::Container(container) => container.was_ordered(),
        }
    }

    /// Waits for the workload's next event, or for ever if there is no workload. Safe to cancel.
    pub async fn next_event(workload: &mut Option<Self>) -> WorkloadEvent {
        match workload {
            Some(Self::ProcessTree(tree)) => tree.next_event().await,
            Some(Self::Container(container)) => container.next_event().await,
            None => pending().await,
        }
    }
}
