//! One test's temporary folder and Ringkeeper home, and the `supervisor` commands that run there.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ringkeeper_host::cgroup::Cgroup;
use ringkeeper_host::process::{descendants, marked_with};
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use crate::json::{Incident, Job, Status};
use crate::{PATIENCE, process, program, wait_for, wait_within};

/// One simulated machine. Every process that was started in it is killed when it is dropped.
pub struct Lab {
    folder: TempDir,
    /// The lab's own copy of `supervisor`, if it does not use the build's.
    installed: Option<PathBuf>,
    /// The network namespace in which all its commands run, if not the test's own.
    network: Option<Arc<File>>,
    /// The user and group of all its commands, if not the test's own.
    user: Option<(u32, u32)>,
    /// How long [`Self::await_job`] waits.
    patience: Duration,
}

/// The exit code and output of a command that has ended.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// A running command, usually `supervisor up`. It is killed when this is dropped.
pub struct Up {
    child: Child,
    terminal: PathBuf,
}

impl Lab {
    /// Makes an empty lab. Its path has a space and an accent, so every test proves those to work.
    #[expect(clippy::new_without_default, reason = "making a folder is no default")]
    pub fn new() -> Self {
        Self {
            folder: TempDir::with_prefix("ringkeeper é ").expect("a temporary folder"),
            installed: None,
            network: None,
            user: None,
            patience: PATIENCE,
        }
    }

    /// Makes a lab whose commands all run in a network namespace. Even `status` has to, since it may
    /// call an etcd that can be reached only from there.
    pub fn in_namespace(network: File) -> Self {
        let mut lab = Self::new();
        lab.network = Some(network.into());
        lab
    }

    /// Makes a lab whose commands may use Docker, and do not run as root even if the test does.
    pub fn unprivileged() -> Self {
        const NOBODY: u32 = 65534;
        let mut lab = Self::new();
        if rustix::process::geteuid().is_root() {
            let docker = fs::metadata("/var/run/docker.sock").expect("the tests need Docker");
            lab.user = Some((NOBODY, docker.gid()));
            chown(&lab.folder, Some(NOBODY), None).expect("root may give a folder away");
            // The user `nobody` may be unable to read the folder of the build.
            lab.install(&program("supervisor"));
        }
        lab
    }

    /// Makes a lab that waits this long for its job, for engines that take minutes to start.
    pub fn with_patience(patience: Duration) -> Self {
        let mut lab = Self::new();
        lab.patience = patience;
        lab
    }

    /// Makes a copy of `source` the lab's `supervisor`, and returns its path. An earlier copy is
    /// replaced as a package manager would replace it, so processes that run it are not disturbed.
    pub fn install(&mut self, source: &Path) -> PathBuf {
        let path = self.path("supervisor");
        // A child writes the file. If this process did, a fork in another thread could inherit the
        // descriptor, and the file could not be executed while that stayed open.
        let copied = Command::new("install").arg(source).arg(&path).status();
        assert!(copied.is_ok_and(|it| it.success()), "cannot install {}", source.display());
        self.installed.insert(path).clone()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn home(&self) -> PathBuf {
        self.path("home")
    }

    /// Writes a file in the lab's folder, and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), contents).expect("the lab is writable");
        self.path(name)
    }

    /// Builds a `supervisor` command that runs in the lab's folder and home.
    pub fn command<S: AsRef<OsStr>>(&self, arguments: impl IntoIterator<Item = S>) -> Command {
        let mut command =
            Command::new(self.installed.clone().unwrap_or_else(|| program("supervisor")));
        if let Some((user, group)) = self.user {
            command.uid(user).gid(group).env("HOME", self.folder.path());
        }
        command.args(arguments).current_dir(&self.folder).env("RINGKEEPER_HOME", self.home());
        command.stdin(Stdio::null());
        if let Some(network) = self.network.clone() {
            // SAFETY: the closure makes one system call, and neither allocates nor locks.
            unsafe { command.pre_exec(move || crate::network::enter(&network)) };
        }
        command
    }

    /// Runs a `supervisor` command to its end.
    pub fn run<S: AsRef<OsStr>>(&self, arguments: impl IntoIterator<Item = S>) -> Ran {
        self.command(arguments).output().expect("supervisor starts").into()
    }

    /// Writes `supervisor.toml` and runs it.
    pub fn up(&self, job: &str) -> Up {
        self.write("supervisor.toml", job);
        self.spawn(self.command(["up"]))
    }

    /// Starts a [`Self::command`] with its output captured.
    pub fn spawn(&self, mut command: Command) -> Up {
        let mut names = (0..).map(|n| self.path(&format!("terminal-{n}.log")));
        let terminal = names.find(|path| !path.exists()).expect("names do not run out");
        let open = || File::options().create(true).append(true).open(&terminal).expect("a log");
        let child = command.stdout(open()).stderr(open()).spawn().expect("the command starts");
        Up { child, terminal }
    }

    pub fn status(&self) -> Status {
        self.json("status")
    }

    /// The status, or `None` while neither a controller nor the store answers, as in an election.
    pub fn try_status(&self) -> Option<Status> {
        let ran = self.run(["status", "--json"]);
        (ran.code == Some(0)).then(|| serde_json::from_str(&ran.stdout).expect("a status"))
    }

    pub fn incidents(&self) -> Vec<Incident> {
        self.json("incidents")
    }

    /// The incidents other than jitter, which a loaded machine may add to any test.
    pub fn faults(&self) -> Vec<Incident> {
        self.incidents().into_iter().filter(|incident| incident.kind != "jitter").collect()
    }

    pub fn logs(&self) -> String {
        self.run(["logs"]).stdout
    }

    /// Waits until the newest job is as wanted, and fails at once if it ends otherwise.
    #[track_caller]
    pub fn await_job(&self, what: &str, is_wanted: impl Fn(&Job) -> bool) -> Job {
        wait_within(self.patience, what, || {
            let job = self.try_status()?.jobs.pop()?;
            let has_ended = ["succeeded", "failed", "stopped"].contains(&job.state.as_str());
            assert!(is_wanted(&job) || !has_ended, "waited for {what}, but it ended: {job:?}");
            is_wanted(&job).then_some(job)
        })
    }

    /// Waits until the job runs with all its ranks, in an epoch after `epoch`. The first is 1.
    #[track_caller]
    pub fn await_running_after(&self, epoch: u64) -> Job {
        self.await_job("the job to run", |job| {
            job.state == "running"
                && job.epoch > epoch
                && job.ranks.iter().all(|it| it.pid.is_some())
        })
    }

    /// Every living process that descends from a command of this lab.
    pub fn processes(&self) -> Vec<u32> {
        let run_homes = fs::read_dir(self.home().join("runs")).into_iter().flatten().flatten();
        let homes = run_homes.map(|it| it.path()).chain([self.home()]);
        homes.flat_map(|home| marked_with("RINGKEEPER_HOME", &home.display().to_string())).collect()
    }

    /// Removes the shared memory and cgroups of this lab's runs, which a killed node leaves behind.
    pub fn remove_leftovers(&self) {
        for node in fs::read_dir(self.home().join("run")).into_iter().flatten().flatten() {
            for link in fs::read_dir(node.path()).into_iter().flatten().flatten() {
                match Cgroup::open(&link.path()) {
                    Some(cgroup) => cgroup.remove(),
                    None => drop(fs::read_link(link.path()).map(fs::remove_dir_all)),
                }
            }
        }
    }

    #[track_caller]
    fn json<T: DeserializeOwned>(&self, command: &str) -> T {
        let ran = self.run([command, "--json"]);
        serde_json::from_str(&ran.stdout).unwrap_or_else(|error| panic!("{error}: {ran:?}"))
    }

    fn print_log_tails(&self) {
        let files = |folder: PathBuf| {
            fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path())
        };
        let logs = files(self.path("")).chain(files(self.home().join("logs")));
        for log in logs.filter(|path| path.extension() == Some("log".as_ref())) {
            let text = read(&log);
            let lines: Vec<_> = text.lines().collect();
            eprintln!(
                "--- {}\n{}",
                log.display(),
                lines[lines.len().saturating_sub(60)..].join("\n")
            );
        }
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if thread::panicking() {
            self.print_log_tails();
        }
        // Daemons restart each other, so killing them all may take more than one round.
        for _ in 0..1000 {
            let left = self.processes();
            // An engine's children overwrite their environment with their titles.
            let children: Vec<_> = left.iter().flat_map(|pid| descendants(*pid)).collect();
            left.iter().chain(&children).copied().for_each(process::kill);
            if left.is_empty() {
                break;
            }
        }
        self.remove_leftovers();
    }
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }
}

impl Up {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// The command's standard output and standard error so far.
    pub fn terminal(&self) -> String {
        read(&self.terminal)
    }

    #[track_caller]
    pub fn await_text(&self, text: &str) -> String {
        wait_for(&format!("{text:?} in the terminal"), || {
            Some(self.terminal()).filter(|it| it.contains(text))
        })
    }

    /// Waits for the command to exit, and returns its code, or `None` if a signal ended it.
    #[track_caller]
    pub fn await_exit(&mut self) -> Option<i32> {
        wait_for("the command to exit", || self.child.try_wait().expect("it is our child")).code()
    }
}

impl Drop for Up {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
