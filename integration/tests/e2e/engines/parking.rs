//! Python servers that restart warm, played by `parked_server.py`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use ringkeeper_integration::docker::Image;
use ringkeeper_integration::llm::engines::command_line;
use ringkeeper_integration::llm::{Server, spares};
use ringkeeper_integration::process::{is_alive, kill, parent};
use ringkeeper_integration::{Lab, repository, wait_for};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{FOLDER, kinds_of_faults, run_client, succeed};

const SERVE: &str = "serve = { listen = '127.0.0.1:0', engine = 'vllm' }\nrestart.warm = true";

/// What one of the server's processes says of itself, by the pids that it sees.
#[derive(Debug, Deserialize)]
struct Process {
    pid: u32,
    parent: u32,
    imported_by: u32,
}

/// Writes the server into the lab, and returns a job that runs it. `rest` ends the job file.
fn job(lab: &Lab, python: &str, rest: &str) -> String {
    for script in ["parked_server.py", "stand_in.py"] {
        fs::copy(repository(FOLDER).join(script), lab.path(script)).unwrap();
    }
    for part in ["server", "core", "worker"] {
        lab.write(&format!("{part}_module.py"), "import os\nIMPORTED_BY = os.getpid()");
    }
    let command = json!([python, "parked_server.py", "vllm", "{engine_port}"]);
    format!("command = {command}\nenv.PYTHONDONTWRITEBYTECODE = '1'\n{SERVE}\n{rest}")
}

fn serve(rest: &str) -> Server {
    let lab = Lab::new();
    Server::of(lab.up(&job(&lab, "python3", rest)), lab)
}

#[track_caller]
fn await_spare(server: &Server) -> u32 {
    spares::await_parked(server).pop_first().unwrap()
}

/// Kills the rank, and waits until the job answers again. Returns the new rank's pid.
#[track_caller]
fn restart(server: &Server) -> u32 {
    let before = server.job();
    kill(before.pids()[0]);
    let after = server.lab.await_running_after(before.epoch);
    let (status, _) = server.post("/v1/completions", json!({"prompt": "1, 2,"}).to_string());
    assert_eq!(status, 200);
    after.pids()[0]
}

/// Asserts that the spare has taken over, with the imports of both its descendants.
#[track_caller]
fn restart_warm(server: &Server) -> u32 {
    let (spare, epoch) = (await_spare(server), server.job().epoch);
    assert_eq!((restart(server), server.job().warnings), (spare, Vec::new()));
    let [root, core, worker]: [Process; 3] = wait_for("its processes to be logged", || {
        let logs = server.lab.logs();
        let mut lists = logs.lines().filter_map(|line| line.split_once("processes: "));
        lists.nth(epoch as usize).map(|(_, list)| serde_json::from_str(list).unwrap())
    });
    assert_eq!([core.imported_by, worker.imported_by], [root.pid; 2]);
    assert_eq!([core.parent, worker.parent], [root.pid, core.pid]);
    spare
}

#[track_caller]
fn await_warning(server: &Server, text: &str) {
    server.lab.await_job(text, |job| job.warnings.iter().any(|it| it.contains(text)));
}

#[test]
fn the_hook_imports_ahead_only_what_is_safe_and_true() {
    run_client("spare_rules.py", &[repository("worker/python/hook").to_str().unwrap()]);
}

#[test]
fn a_server_and_its_children_restart_warm_again_and_again_and_cold_without_a_spare() {
    let server = serve("");
    restart_warm(&server);
    restart_warm(&server);

    let dead = await_spare(&server);
    let keeper = parent(dead);
    kill(dead);
    await_warning(&server, "no replacement is parked, since it has ended");
    assert_eq!(parent(restart(&server)), keeper);
    await_warning(&server, "this restart is cold, since the parked replacement had ended");

    kill(parent(await_spare(&server)));
    await_warning(&server, "no replacement is parked, since it has ended");
    restart(&server);
    await_warning(&server, "this restart is cold, since no replacement was parked");

    let last = await_spare(&server);
    assert_eq!(server.lab.run(["down"]).code, Some(0));
    assert!(!is_alive(last));
    assert_eq!(kinds_of_faults(&server), ["rank-exited"; 4]);
}

#[test]
fn a_warm_start_that_fails_or_stalls_is_followed_by_a_cold_one() {
    for (file, kind) in [("fail", "rank-exited"), ("stall", "start-failed")] {
        let server = serve("restart.budget = 1\ntimeouts.collective = '5s'");
        let spare = await_spare(&server);
        server.lab.write(file, "");
        assert_ne!(restart(&server), spare);
        let faults = server.lab.faults();
        let [_, failure] = faults.as_slice() else { panic!("{faults:#?}") };
        assert_eq!(failure.blame(), (kind, vec![(0, spare)]));
        assert!(failure.action.ends_with("cold since the warm start failed"), "{failure:?}");
    }
}

#[test]
fn a_command_that_keeps_the_hook_out_is_never_started_twice() {
    let lab = Lab::new();
    let wrapper = lab.write("vllm", "#!/bin/sh\necho >> starts; exec python3 -E \"$@\"");
    fs::set_permissions(wrapper, Permissions::from_mode(0o755)).unwrap();
    let server = Server::of(lab.up(&job(&lab, "./vllm", "")), lab);
    await_warning(&server, "no replacement is parked, since its Python has not loaded the hook");
    assert_eq!(fs::read_to_string(server.lab.path("starts")).unwrap(), "\n");
}

#[test]
fn a_spare_waits_for_memory_and_is_ended_in_place_of_its_rank() {
    let lab = Lab::new();
    fs::create_dir_all(lab.path("root/proc")).unwrap();
    let (next, meminfo) = (lab.path("next"), lab.path("root/proc/meminfo"));
    let set_available = |mib: u64| {
        fs::write(&next, format!("MemTotal: 9 kB\nMemAvailable: {} kB\n", mib << 10)).unwrap();
        fs::rename(&next, &meminfo).unwrap();
    };
    set_available(2560);
    lab.write("supervisor.toml", job(&lab, "python3", "memory.floor = '2GiB'"));
    let mut up = lab.command(["up"]);
    up.env("RINGKEEPER_SYSROOT", lab.path("root"));
    let server = Server::of(lab.spawn(up), lab);
    await_warning(&server, "1 GiB of available memory above `memory.floor`");

    set_available(3072);
    let (spare, rank) = (await_spare(&server), server.job().pids()[0]);
    // Memory is short for exactly as long as the spare lives, since the link leads through it.
    server.lab.write("short", "MemTotal: 9 kB\nMemAvailable: 2000000 kB\n");
    symlink(format!("/proc/{spare}/cwd/short"), &next).unwrap();
    fs::rename(&next, &meminfo).unwrap();
    await_warning(&server, "it was ended to keep `memory.floor`");
    wait_for("the spare to end", || (!is_alive(spare)).then_some(()));
    assert_eq!((server.job().pids(), kinds_of_faults(&server)), (vec![rank], vec![]));
}

/// An image for this machine's Python, the path of that program, and the mounts that it needs.
fn python_image() -> (Image, String, Value) {
    let script = "import os, sys; print(os.path.realpath(sys.executable)); print(os.__file__)";
    let found = succeed(Command::new("python3").args(["-c", script]));
    let (program, module) = found.trim().split_once('\n').unwrap();
    let library = Path::new(module).parent().unwrap();
    let extensions = fs::read_dir(library.join("lib-dynload")).unwrap();
    let programs: Vec<_> =
        extensions.map(|it| it.unwrap().path()).chain([program.into()]).collect();
    // A Python that is built as a shared library has that beside its modules' folder.
    let folders = [Path::new(program), library.parent().unwrap()];
    let mounts = folders.map(|path| format!("{0}:{0}:ro", path.display()));
    (Image::import(&programs), program.into(), json!(mounts))
}

#[test]
fn a_server_in_a_container_restarts_warm_as_another_user_and_leaves_no_container() {
    let (lab, (image, python, mounts)) = (Lab::new(), python_image());
    fs::set_permissions(lab.path(""), Permissions::from_mode(0o777)).unwrap();
    let table = format!("[container]\nimage = '{}'\nuser = '1234'\nmounts = {mounts}", image.name);
    let server = Server::of(lab.up(&job(&lab, &python, &table)), lab);
    restart_warm(&server);
    restart_warm(&server);

    // The node removes a woken container and a parked one, even if their keepers are killed.
    await_spare(&server);
    let (before, epoch) = (image.containers(), server.job().epoch);
    let is_keeper = |pid: &u32| command_line(*pid).get(1).is_some_and(|word| word == "keeper");
    server.lab.processes().into_iter().filter(is_keeper).for_each(kill);
    server.lab.await_running_after(epoch);
    wait_for("both to be removed", || {
        image.containers().iter().all(|it| !before.contains(it)).then_some(())
    });
    assert_eq!(server.lab.run(["down"]).code, Some(0));
    wait_for("all to be removed", || image.containers().is_empty().then_some(()));
}
