//! Starts a rank, and signals and reaps all that descends from it. The keeper is their subreaper,
//! so none can escape.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, Stdio};

use ringkeeper_host::cgroup::Cgroup;
use ringkeeper_host::process::{self, Stat};
use rustix::process::{
    Signal, WaitOptions, getpid, set_child_subreaper, set_parent_process_death_signal, wait,
};
use tokio::signal::unix::{self, SignalKind};

use super::protocol::{Ending, LaunchSpec};
use super::workload::WorkloadEvent;

pub(crate) struct ProcessTree {
    pub root: u32,
    /// Whether we signalled the root before it had begun to die of anything else.
    pub was_ordered: bool,
    children: unix::Signal,
    /// The pipe that wakes a parked rank. `None` once it has been woken.
    stdin: Option<ChildStdin>,
}

impl ProcessTree {
    /// Starts the rank. Call it from the main thread, since the rank dies with the thread that
    /// spawned it.
    pub fn spawn(
        spec: &LaunchSpec,
        cgroup: Option<&Cgroup>,
        [stdout, stderr]: [OwnedFd; 2],
    ) -> Result<Self, String> {
        let (program, arguments) = spec.command.split_first().ok_or("the command is empty")?;
        if !spec.folder.is_dir() {
            return Err(format!(
                "the job's folder, {}, is not on this node",
                spec.folder.display()
            ));
        }
        let mut command = Command::new(program);
        command.args(arguments).current_dir(&spec.folder).process_group(0);
        command.env_clear().envs(&spec.env);
        command.stdin(if spec.is_parked { Stdio::piped() } else { Stdio::null() });
        command.stdout(stdout).stderr(stderr);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        if let Some(procs) = cgroup.and_then(|cgroup| cgroup.procs_file().ok()) {
            // A rank that may not join runs without the cgroup.
            let join = move || rustix::io::write(&procs, b"0").map(drop).or(Ok(()));
            // SAFETY: as above.
            unsafe { command.pre_exec(join) };
        }

        set_child_subreaper(Some(getpid())).map_err(|error| error.to_string())?;
        let children = unix::signal(SignalKind::child()).map_err(|error| error.to_string())?;
        let mut child = command.spawn().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => format!(
                "{program:?} was not found (nor its interpreter, if it is a script); \
                 install it on this node, or give its path"
            ),
            io::ErrorKind::PermissionDenied => format!("{program:?} may not be run; try chmod +x"),
            _ => format!("{program:?}: {error}"),
        })?;
        crate::memory_floor::raise_oom_score(child.id());
        Ok(Self { root: child.id(), was_ordered: false, children, stdin: child.stdin.take() })
    }

    pub fn wake(&mut self, env: &BTreeMap<String, String>) {
        if let (Some(mut stdin), Ok(line)) = (self.stdin.take(), serde_json::to_string(env)) {
            // The rank may not be reading yet, and the line may be longer than the pipe.
            std::thread::spawn(move || writeln!(stdin, "{line}"));
        }
    }

    pub fn signal(&mut self, signal: Signal) {
        self.was_ordered |= Stat::of(self.root).is_some_and(|root| !root.is_dying);
        for pid in process::descendants(std::process::id()) {
            process::signal(pid, signal);
        }
    }

    /// Waits for a child to end, and reaps all that have. Safe to cancel.
    pub async fn next_event(&mut self) -> WorkloadEvent {
        self.children.recv().await;
        let mut root = None;
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid.as_raw_pid() as u32 == self.root => {
                    root = Ending::from_wait_status(status.as_raw());
                }
                Ok(Some(_)) => {}
                Ok(None) => return WorkloadEvent::Reaped { root, is_gone: false },
                Err(_) => return WorkloadEvent::Reaped { root, is_gone: true },
            }
        }
    }
}
