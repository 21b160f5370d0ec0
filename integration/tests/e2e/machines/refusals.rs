//! Who is kept out, and that both sides say so.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use ringkeeper_integration::Lab;

use super::*;

#[test]
fn a_wrong_expired_or_foreign_token_is_refused() {
    let [a, b, other] = [Lab::new(), Lab::new(), Lab::new()];
    let good = invite(&a, &[]);
    let with = |token: String| Invitation { address: good.address.clone(), token }.join(&b, &[]);

    let (head, tail) = good.token.split_at(good.token.len() - 10);
    let changed = if tail.starts_with('A') { 'B' } else { 'A' };
    assert_fails(with(format!("{head}{changed}{}", &tail[1..])), 1, "the token is wrong");
    await_in_log(&a, "refused 127.0.0.1: the token is wrong");
    assert_fails(with(head.into()), 2, "not a whole token");

    let brief = invite(&a, &["--expires", "1ms"]).token;
    // Tokens age by the time since boot, which is told in hundredths of a second.
    let uptime = || fs::read_to_string("/proc/uptime").unwrap().split(' ').next().map(String::from);
    let then = uptime();
    wait_for("the clock to move", || (uptime() != then).then_some(()));
    assert_fails(with(brief), 1, "the token expired");
    await_in_log(&a, "refused 127.0.0.1: the token expired");

    assert_fails(with(invite(&other, &[]).token), 1, "another cluster, so nothing was sent");
    await_in_log(&a, "is of another cluster");
    assert_eq!((b.processes(), node_names(&a)), (vec![], vec!["n0".into()]));
}

#[test]
fn plain_text_and_a_foreign_certificate_are_refused_without_flooding_the_log() {
    let lab = Lab::new();
    let address = invite(&lab, &[]).address;
    for _ in 0..50 {
        let (mut plain, mut answer) = (TcpStream::connect(&address).unwrap(), Vec::new());
        plain.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").unwrap();
        plain.read_to_end(&mut answer).unwrap();
        assert_eq!(answer[0], 21, "a TLS alert, and no HTTP");
    }

    let openssl = |arguments: &str| {
        let mut command = Command::new("openssl");
        command.args(arguments.split(' ')).current_dir(lab.path("")).output().expect("openssl runs")
    };
    let made = openssl("req -x509 -newkey ed25519 -nodes -subj /CN=b -keyout key -out cert");
    assert!(made.status.success(), "{made:?}");
    let refused = openssl(&format!("s_client -connect {address} -cert cert -key key -ign_eof"));
    assert!(String::from_utf8_lossy(&refused.stderr).contains("alert"), "{refused:?}");

    let log = await_in_log(&lab, "refused 127.0.0.1: its certificate is not from this cluster");
    assert_eq!(log.matches("refused 127.0.0.1: it does not speak TLS").count(), 1);
}

#[test]
fn connections_that_say_nothing_keep_no_machine_out() {
    let (a, b) = (Lab::new(), Lab::new());
    let invitation = invite(&a, &[]);
    let _silent = [(); 300].map(|()| TcpStream::connect(&invitation.address).unwrap());
    succeeded(invitation.join(&b, &["--name", "b"]));
    await_in_log(&a, "dropped a handshake");
}

#[test]
fn another_local_user_is_refused_even_where_the_folders_let_it_in() {
    const NOBODY: u32 = 65534;
    if !rustix::process::geteuid().is_root() {
        assert!(std::env::var_os("CI").is_none(), "acting as another user takes root");
        return writeln!(std::io::stderr(), "SKIPPED: acting as another user takes root").unwrap();
    }
    let lab = Lab::new();
    let _up = lab.up(&job_on(1, "exec sleep 600"));
    let before = lab.await_running_after(0);
    let open = |path| fs::set_permissions(lab.path(path), Permissions::from_mode(0o777)).unwrap();
    copy_program(&lab.path("supervisor"));
    let down = || {
        let mut command = Command::new(lab.path("supervisor"));
        command.arg("down").env("RINGKEEPER_HOME", lab.home()).uid(NOBODY).gid(NOBODY);
        Ran::from(command.output().unwrap())
    };

    open("");
    assert_fails(down(), 1, "belongs to another user");
    let way =
        ["home", "home/state", "home/state/machine.json", "home/run", "home/run/controller.sock"];
    way.into_iter().for_each(open);
    assert_fails(down(), 1, "the controller refused: this home belongs to user 0");
    await_in_log(&lab, "refused user 65534");
    assert_eq!(lab.await_running_after(0).pids(), before.pids());
}
