//! `service install`. The tests play systemd's part, and never touch the real one.

use std::net::TcpListener;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use ringkeeper_integration::Up;
use ringkeeper_integration::process::{is_alive, terminate};

use super::*;

fn units(folder: &Path) -> [PathBuf; 2] {
    ["controller", "node"].map(|daemon| folder.join(format!("ringkeeper-{daemon}.service")))
}

/// Returns the units as systemd has understood them.
#[track_caller]
fn verify(lab: &Lab, units: &[PathBuf], scope: &str) -> String {
    let run = |level| {
        let mut analyze = Command::new("systemd-analyze");
        analyze.args([scope, "--man=no", "verify"]).args(units).env("SYSTEMD_LOG_LEVEL", level);
        analyze.env("XDG_RUNTIME_DIR", lab.path("")).env("HOME", lab.path(""));
        succeeded(analyze.output().unwrap().into())
    };
    // A line that it cannot parse is only a warning.
    let warnings = run("warning").stderr;
    assert!(!warnings.contains("ringkeeper"), "{warnings}");
    run("debug").stdout
}

/// Runs a unit's `ExecStart`, with nothing but its `Environment`.
fn start(lab: &Lab, unit: &Path) -> Up {
    let text = fs::read_to_string(unit).unwrap();
    let values = |key| text.lines().filter_map(move |line| line.strip_prefix(key)).map(words);
    let line = values("ExecStart=").next().unwrap().into_iter().map(|word| word.replace("$$", "$"));
    let line: Vec<_> = line.collect();
    let mut command = Command::new(&line[0]);
    command.args(&line[1..]).env_clear().current_dir("/");
    for variable in values("Environment=").flatten() {
        let (name, value) = variable.split_once('=').unwrap();
        command.env(name, value);
    }
    lab.spawn(command)
}

/// As systemd.syntax(7) splits them.
fn words(line: &str) -> Vec<String> {
    let (line, mut words, mut quote) = (line.replace("%%", "%"), vec![String::new()], None);
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match (character, quote) {
            (' ', None) => words.push(String::new()),
            ('"' | '\'', None) => quote = Some(character),
            _ if quote == Some(character) => quote = None,
            ('\\', _) => words.last_mut().unwrap().extend(characters.next()),
            _ => words.last_mut().unwrap().push(character),
        }
    }
    words
}

fn boot(lab: &Lab) -> [Up; 2] {
    units(&lab.path("units")).map(|unit| start(lab, &unit))
}

#[test]
fn after_a_power_cut_the_units_resume_a_detached_job_and_not_one_that_was_taken_down() {
    let [a, b] = cluster(&[]);
    for lab in [&a, &b] {
        succeeded(lab.run(["service", "install", "--dir", "units"]));
    }
    verify(&a, &units(&a.path("units")), "--system");
    for name in ["down", "kept"] {
        a.write(name, format!("name = '{name}'\n{}", job_on(2, "exec sleep 600")));
        succeeded(a.run(["up", "--detach", name]));
    }
    a.await_running_after(0);
    succeeded(a.run(["down", "down"]));

    power_off(&[&a, &b]);
    let (_b, [controller, node]) = (boot(&b), boot(&a));
    let resumed = a.await_running_after(1);
    assert_eq!((&*resumed.name, &*a.status().jobs[0].state), ("kept", "stopped"));

    // As `systemctl restart` does it, under KillMode=process. The successors wait their turn.
    let successors = boot(&a);
    [controller.pid(), node.pid()].into_iter().for_each(terminate);
    wait_for("the successors", || {
        let status = a.status();
        let pids = [status.controller?.pid, status.nodes.first()?.pid];
        (pids == successors.each_ref().map(Up::pid)).then_some(())
    });
    let after = a.await_running_after(1);
    assert_eq!((after.epoch, after.pids()), (resumed.epoch, resumed.pids()));
}

#[test]
fn any_path_survives_the_units_and_a_lone_service_stays_after_its_job() {
    let lab = Lab::new();
    let odd = lab.path("it's 100% \"$HOME\" \\n %h");
    fs::create_dir(&odd).unwrap();
    copy_program(&odd.join("supervisor"));
    let service = |action, home: &Path| {
        let mut command = Command::new(odd.join("supervisor"));
        command.args(["service", action, "--dir"]).arg(lab.path("units"));
        Ran::from(command.env("RINGKEEPER_HOME", home).output().unwrap())
    };
    succeeded(service("install", &odd));
    let understood = verify(&lab, &units(&lab.path("units")), "--system");
    assert!(understood.contains(&format!("RINGKEEPER_HOME={}\n", odd.display())), "{understood}");
    assert!(understood.contains("KillMode: process") && understood.contains("Restart: always"));
    assert_fails(service("install", &lab.home()), 2, "is not for this home");
    assert_fails(service("uninstall", &lab.home()), 2, "is not for this home");
    succeeded(service("uninstall", &odd));

    succeeded(service("install", &lab.home()));
    let daemons = boot(&lab);
    wait_for("the node", || lab.status().nodes.pop());
    assert_eq!(lab.up(&job_on(1, "true")).await_exit(), Some(0));
    assert!(daemons.iter().all(|daemon| is_alive(daemon.pid())));
}

#[test]
fn a_user_gets_user_units_that_linger() {
    const NOBODY: u32 = 65534;
    let lab = Lab::new();
    let is_root = rustix::process::geteuid().is_root();
    if is_root {
        chown(lab.path(""), Some(NOBODY), None).unwrap();
    }
    copy_program(&lab.path("supervisor"));
    script(&lab, "systemctl", "echo systemctl $* >> calls");
    script(&lab, "loginctl", "echo loginctl $1 $2 >> calls");
    let service = |action| {
        let mut command = Command::new(lab.path("supervisor"));
        command.args(["service", action]).current_dir(lab.path("")).env("PATH", lab.path(""));
        command.env("RINGKEEPER_HOME", lab.home()).env("XDG_CONFIG_HOME", lab.path("config"));
        if is_root {
            command.uid(NOBODY).gid(NOBODY);
        }
        succeeded(command.output().unwrap().into());
    };

    service("install");
    let units = units(&lab.path("config/systemd/user"));
    verify(&lab, &units, "--user");
    service("uninstall");
    assert!(units.iter().all(|unit| !unit.exists()));
    let both = "ringkeeper-controller.service ringkeeper-node.service";
    let expected = format!(
        "systemctl --user daemon-reload\nsystemctl --user enable {both}\n\
         systemctl --user restart {both}\nloginctl --no-ask-password enable-linger\n\
         systemctl --user disable {both}\nsystemctl --user stop {both}\n\
         systemctl --user daemon-reload\n"
    );
    assert_eq!(fs::read_to_string(lab.path("calls")).unwrap(), expected);
}

#[test]
fn a_controller_waits_for_a_port_that_is_still_taken() {
    let lab = Lab::new();
    let address = invite(&lab, &[]).address;
    succeeded(lab.run(["service", "install", "--dir", "units"]));
    power_off(&[&lab]);
    let socket = lab.home().join("run/controller.sock");
    fs::remove_file(&socket).unwrap();

    let taken = wait_for("the port", || TcpListener::bind(&address).ok());
    let [controller, _node] = boot(&lab);
    // It opens its socket just before it tries the port.
    wait_for("its socket", || socket.exists().then_some(()));
    drop(taken);
    assert_eq!(wait_for("it to lead", || lab.status().controller).pid, controller.pid());
}
