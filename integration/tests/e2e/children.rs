//! Ranks whose real work is in children, and the shared memory that those leave behind.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use ringkeeper_host::process::{descendants, title};
use ringkeeper_integration::docker::Image;
use ringkeeper_integration::json::Incident;
use ringkeeper_integration::llm::Server;
use ringkeeper_integration::process::{freeze, kill};
use ringkeeper_integration::{Lab, program, repository, wait_for};
use tempfile::{Builder, TempDir};

use crate::shell_job;

/// Makes the titles of two workers programs that sleep.
fn with_workers(lab: Lab) -> Lab {
    for rank in 0..2 {
        symlink("/bin/sleep", lab.path(&format!("VLLM::Worker_TP{rank}"))).unwrap();
    }
    lab
}

const START_WORKER: &str = "PATH=. VLLM::Worker_TP$RANK 600 &";

fn worker_of(rank: u32) -> u32 {
    let is_worker = |pid: &u32| title(*pid).is_some_and(|it| it.starts_with("VLLM::Worker"));
    wait_for("the worker", || descendants(rank).into_iter().find(is_worker))
}

/// The rank, pid, title and signal of each child that it names.
fn children(incident: &Incident) -> Vec<(u32, u32, &str, Option<i32>)> {
    incident.children.iter().map(|it| (it.rank, it.pid, &*it.title, it.signal)).collect()
}

/// Names in `/dev/shm` that are one test's own, and are removed when it ends.
struct SharedMemory(TempDir);

impl SharedMemory {
    fn new() -> Self {
        Self(Builder::new().prefix("psm_test_").tempdir_in("/dev/shm").unwrap())
    }

    fn path(&self, suffix: impl std::fmt::Display) -> PathBuf {
        format!("{}-{suffix}", self.0.path().display()).into()
    }

    fn files(&self) -> Vec<PathBuf> {
        let paths = fs::read_dir("/dev/shm").unwrap().map(|entry| entry.unwrap().path());
        let start = self.path("").display().to_string();
        paths.filter(|path| path.display().to_string().starts_with(&start)).collect()
    }

    /// Waits until a node has listed this many of them as its ranks' own.
    fn await_claims(&self, lab: &Lab, count: usize) {
        const LISTS: [&str; 2] = ["leftovers", "inside"];
        let name = self.0.path().file_name().unwrap().to_str().unwrap();
        wait_for("the node to find the files", || {
            let nodes = fs::read_dir(lab.home().join("run")).ok()?.flatten();
            let files = nodes.filter_map(|it| fs::read_dir(it.path()).ok()).flatten().flatten();
            let records = files
                .filter(|it| LISTS.iter().any(|end| it.path().extension() == Some(end.as_ref())));
            let records: String =
                records.filter_map(|it| fs::read_to_string(it.path()).ok()).collect();
            (records.matches(name).count() == count).then_some(())
        });
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        self.files().into_iter().for_each(|path| _ = fs::remove_file(path));
    }
}

#[test]
fn a_servers_worker_is_named_when_it_dies_or_freezes_and_a_helper_restarts_nothing() {
    let lab = with_workers(Lab::new());
    let script = format!(
        "{START_WORKER} sleep 600 & [ $RANK = 1 ] || exec python3 {} vllm {{engine_port}}; exec sleep 600",
        repository("integration/tests/e2e/engines/stand_in.py").display()
    );
    let rest =
        "nodes = 2\ntimeouts.silent = '2s'\n[serve]\nlisten = '127.0.0.1:0'\nengine = 'vllm'";
    lab.write("supervisor.toml", shell_job(1, &script) + rest);
    let server = Server::of(lab.spawn(lab.command(["up", "--local-nodes", "2"])), lab);
    let (lab, job) = (&server.lab, server.job());
    let (rank, worker) = (job.pids()[1], worker_of(job.pids()[1]));
    descendants(job.pids()[0])
        .into_iter()
        .filter(|it| title(*it).unwrap() == "sleep")
        .for_each(kill);

    kill(worker);
    let second = lab.await_running_after(1).pids()[0];
    let fault = lab.faults().remove(0);
    assert_eq!(fault.blame(), ("rank-exited", vec![(1, rank)]));
    assert_eq!(fault.culprits[0].node, job.ranks[1].node);
    assert_eq!(children(&fault), [(1, worker, "VLLM::Worker_TP1", Some(9))]);

    let worker = worker_of(second);
    freeze(worker);
    lab.await_running_after(2);
    let [_, fault] = &lab.faults()[..] else { panic!("{:?}", lab.faults()) };
    assert_eq!(children(fault), [(0, worker, "VLLM::Worker_TP0", None)]);
}

#[test]
fn a_dead_child_in_an_adopted_container_is_blamed_for_its_peers_exit_and_leaves_no_memory() {
    let (image, lab, memory) =
        (Image::import(&[program("supervisor")]), with_workers(Lab::new()), SharedMemory::new());
    // Rank 1 tells rank 0 of its worker's death, and itself stays.
    let script = format!(
        "exec 3> {}$RANK; {START_WORKER} [ $RANK = 0 ] || {{ wait $!; : > dead; sleep 600; }}
         until [ -e dead ]; do sleep 0.02; done; exit 1",
        memory.path("").display()
    );
    let rest = format!("restart.budget = 0\n[container]\nimage = '{}'", image.name);
    let mut up = lab.up(&(shell_job(2, &script) + &rest));
    let rank = lab.await_running_after(0).pids()[1];
    memory.await_claims(&lab, 2);

    let old_node = lab.status().nodes[0].pid;
    kill(old_node);
    wait_for("another node daemon to adopt the ranks", || {
        let status = lab.try_status()?;
        let is_new = status.nodes[0].pid != old_node && status.nodes[0].state == "ready";
        (is_new && status.jobs[0].ranks.iter().all(|it| it.pid.is_some())).then_some(())
    });
    let worker = worker_of(rank);
    kill(worker);

    assert_eq!(up.await_exit(), Some(1));
    let fault = lab.faults().remove(0);
    assert_eq!(fault.blame(), ("rank-exited", vec![(1, rank)]));
    // A daemon reads titles in the background, so one that has just started may have only the name.
    let named = |title| children(&fault) == [(1, worker, title, Some(9))];
    assert!(named("VLLM::Worker_TP1") || named("[VLLM::Worker_TP]"), "{fault:#?}");
    wait_for("the files to be removed", || memory.files().is_empty().then_some(()));
}

#[test]
fn the_root_error_is_shown_though_a_shutdown_buries_it_and_the_engine_kills_itself() {
    let lab = Lab::new();
    let script = r#"sleep 600 & until [ -e go ]; do sleep 0.02; done
        echo "[2026-01-01 12:00:00 TP0 PID$!] Scheduler hit an exception: Traceback"
        seq 9; echo "  File a.py"; echo "KeyError: 7"; seq 500
        echo "kill_process_tree called: parent_pid=$$, include_parent=True, pid=$$"; kill -9 $! $$"#;
    let mut up = lab.up(&(shell_job(1, script) + "restart.budget = 0"));
    lab.await_running_after(0);
    lab.write("go", "");
    assert_eq!(up.await_exit(), Some(1));
    let Incident { evidence, children, .. } = lab.faults().remove(0);
    assert!(evidence[0].contains("shut itself down with SIGKILL after its child"), "{evidence:?}");
    assert_eq!(evidence[1], "root error: KeyError: 7");
    assert_eq!(evidence[12..], ["|   File a.py", "| KeyError: 7"]);
    assert_eq!((&*children[0].title, children[0].error.as_deref()), ("sleep", Some("KeyError: 7")));
}

#[test]
fn a_restart_and_down_remove_a_ranks_shared_memory_but_not_what_another_program_has_open() {
    let (lab, memory) = (Lab::new(), SharedMemory::new());
    let script = format!(
        r#"exec 3> {0}own-$$ 4> {0}shared-$$; : > vllm_dist_$$
        echo "distributed_init_method=file://$PWD/vllm_dist_$$ backend=gloo"; exec sleep 600"#,
        memory.path("").display()
    );
    let _up = lab.up(&shell_job(1, &script));
    let first = lab.await_running_after(0).pids()[0];
    memory.await_claims(&lab, 2);
    let shared = memory.path(format_args!("shared-{first}"));
    let _held = File::open(&shared).unwrap();

    kill(first);
    let second = lab.await_running_after(1).pids()[0];
    assert!(!memory.path(format_args!("own-{first}")).exists());
    wait_for("the rendezvous file to go", || {
        (!lab.path(&format!("vllm_dist_{first}")).exists()).then_some(())
    });
    wait_for("new files", || memory.path(format_args!("shared-{second}")).exists().then_some(()));
    memory.await_claims(&lab, 2);

    assert_eq!(lab.run(["down"]).code, Some(0));
    assert_eq!(memory.files(), [shared]);
}

#[test]
fn a_node_that_is_not_root_names_the_child_and_removes_the_memory_of_a_container_that_is() {
    let image = Image::import(&[program("supervisor")]);
    let (lab, memory) = (with_workers(Lab::unprivileged()), SharedMemory::new());
    let script = format!("exec 3> {}; {START_WORKER} wait $!", memory.path("own").display());
    let rest = format!("restart.budget = 0\n[container]\nimage = '{}'", image.name);
    let mut up = lab.up(&(shell_job(1, &script) + &rest));
    memory.await_claims(&lab, 1);
    let worker = worker_of(lab.await_running_after(0).pids()[0]);
    kill(worker);

    assert_eq!(up.await_exit(), Some(1));
    let child = lab.faults().remove(0).children.remove(0);
    assert_eq!((child.pid, &*child.title), (worker, "VLLM::Worker_TP0"));
    wait_for("the file to be removed", || memory.files().is_empty().then_some(()));
    wait_for("the containers to be removed", || image.containers().is_empty().then_some(()));
}
