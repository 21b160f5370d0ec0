//! `up --hosts`, against real sshd daemons with keys and configuration of their own.

use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::process::Command;

use ringkeeper_integration::Up;
use ringkeeper_integration::etcd::Site;

use super::*;

/// A machine that answers to ssh.
struct Remote {
    _sshd: Up,
    lab: Lab,
    address: String,
}

impl Remote {
    /// Its sessions are given `home` as their `RINGKEEPER_HOME`, or else a home of their own.
    fn start(user: &Lab, home: Option<&Path>) -> Self {
        let (lab, address) = (Lab::new(), Site::on_loopback().address.to_string());
        new_key(&lab.path("host_key"));
        let (folder, home) = (lab.path(""), home.map_or(lab.home(), Into::into));
        let (folder, home, key) = (folder.display(), home.display(), user.path("key.pub"));
        let config = format!(
            "ListenAddress {address}:2222\nHostKey \"{folder}/host_key\"\nPidFile none\n\
             AuthorizedKeysFile \"{}\"\nStrictModes no\nPermitUserRC no\nUsePAM no\n\
             SetEnv \"HOME={folder}\" \"RINGKEEPER_HOME={home}\"\n",
            key.display()
        );
        // As root it insists on a folder in /run, which is made in a mount namespace of its own.
        let start = r#"sshd=$(PATH=$PATH:/usr/sbin command -v sshd); set -- "$sshd" -D -e -f "$0"
            [ "$(id -u)" != 0 ] || [ -d /run/sshd ] && exec "$@"
            exec unshare -m sh -c 'mount -t tmpfs none /run && mkdir /run/sshd && exec "$@"' sh "$@""#;
        let mut sshd = Command::new("sh");
        sshd.args(["-c", start]).arg(lab.write("sshd_config", config));
        let sshd = lab.spawn(sshd);
        sshd.await_text("Server listening");
        Self { _sshd: sshd, lab, address }
    }

    fn program(&self) -> std::path::PathBuf {
        self.lab.path(".local/share/ringkeeper/bin/supervisor")
    }
}

fn new_key(path: &Path) {
    let made =
        Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(path).status();
    assert!(made.unwrap().success());
}

/// The user's machine. Its `supervisor` has one sibling, and its `ssh` reads the lab's files alone.
fn user() -> Lab {
    let lab = Lab::new();
    new_key(&lab.path("key"));
    fs::create_dir(lab.path("bin")).unwrap();
    copy_program(&lab.path("bin/supervisor"));
    script(&lab, "bin/ringkeeper-hello", "echo hello from $RINGKEEPER_HOME");
    script(&lab, "ssh", r#"PATH=${PATH#*:}; echo "$*" >> ssh-calls; exec ssh -F ssh_config "$@""#);
    lab
}

/// Gives each remote an alias. Only the host keys of the first `known` are in `known_hosts`.
fn introduce(user: &Lab, remotes: &[(&str, &Remote)], known: usize) {
    let entry =
        |(alias, remote): &(&str, &Remote)| format!("Host {alias}\nHostName {}\n", remote.address);
    let all = "Host *\nPort 2222\nIdentityFile key\nIdentitiesOnly yes\nIdentityAgent none\n\
               UserKnownHostsFile known_hosts\nGlobalKnownHostsFile /dev/null\n";
    user.write("ssh_config", remotes.iter().map(entry).collect::<String>() + all);
    let host_key = |(_, remote): &(&str, &Remote)| {
        let key = fs::read_to_string(remote.lab.path("host_key.pub")).unwrap();
        format!("[{}]:2222 {key}", remote.address)
    };
    user.write("known_hosts", remotes[..known].iter().map(host_key).collect::<String>());
}

fn up(user: &Lab, hosts: &str) -> Ran {
    let mut up = Command::new(user.path("bin/supervisor"));
    up.args(["up", "--listen", "127.0.0.1", &format!("--hosts={hosts}")]);
    up.current_dir(user.path("")).env("RINGKEEPER_HOME", user.home()).env("PATH", path_with(user));
    up.output().unwrap().into()
}

#[test]
fn hosts_are_given_the_programs_and_joined_and_a_second_time_changes_nothing() {
    let a = user();
    let (b, c) = (Remote::start(&a, None), Remote::start(&a, None));
    let us = Remote::start(&a, Some(&a.home()));
    introduce(&a, &[("b", &b), ("c", &c), ("alias-of-a", &us)], 3);
    a.write("supervisor.toml", "command = ['ringkeeper-hello']\nnodes = 3");

    let first = succeeded(up(&a, "localhost,b,c,alias-of-a"));
    for lab in [&a, &b.lab, &c.lab] {
        assert!(
            first.stdout.contains(&format!("hello from {}", lab.home().display())),
            "{first:?}"
        );
    }
    assert!(first.stderr.contains("alias-of-a is this machine") && !us.program().exists());
    assert_eq!(node_names(&a), ["b", "c", "n0"]);
    let calls = fs::read_to_string(a.path("ssh-calls")).unwrap();
    assert!(!calls.contains("rk1.") && !calls.contains("localhost"), "{calls}");

    // One machine's copy has become another program.
    let state = |it: &Remote| (fs::metadata(it.program()).unwrap().ino(), own_controller(&it.lab));
    let (old_b, old_c) = (state(&b), state(&c));
    fs::remove_file(c.program()).unwrap();
    symlink("/bin/false", c.program()).unwrap();
    let second = succeeded(up(&a, "b,c"));
    assert_eq!(second.stderr.matches("copying").count(), 1, "{second:?}");
    assert_eq!(state(&b), old_b);
    assert_ne!(state(&c).1, old_c.1, "its daemons are restarted from the new copy");
}

#[test]
fn a_host_that_fails_is_named_with_the_reason_and_an_unknown_key_is_not_accepted() {
    let a = user();
    let (good, stranger) = (Remote::start(&a, None), Remote::start(&a, None));
    introduce(&a, &[("good", &good), ("stranger", &stranger)], 1);
    a.write("supervisor.toml", job_on(1, "true"));
    assert_fails(up(&a, "-v"), 2, "write HOST or USER@HOST");

    let ran = up(&a, "good,stranger");
    assert!(
        ran.stderr.contains("Host key verification failed") && !ran.stderr.contains("set up good")
    );
    assert_fails(ran, 1, "cannot set up stranger:");
    assert!(!stranger.program().exists() && a.status().jobs.is_empty());
    assert_eq!(node_names(&a), ["good", "n0"]);
}
