//! `--etcd`, with which any machine can lead.

use ringkeeper_integration::etcd::{Etcd, Site};
use ringkeeper_integration::process::{freeze, thaw};

use super::*;

fn await_leader_among<'a>(labs: &[&'a Lab]) -> &'a Lab {
    wait_for("a leader", || {
        let leader = labs[0].status().controller?.pid;
        labs.iter().copied().find(|lab| own_controller(lab) == Some(leader))
    })
}

#[test]
fn a_lone_machine_keeps_its_record_in_etcd_and_leaves_nothing_running() {
    let (mut etcd, lab) = (Etcd::on_loopback(1), Lab::new());
    assert_eq!(lab.up(&job_on(1, "echo embedded")).await_exit(), Some(0));
    lab.write("supervisor.toml", job_on(2, "echo clustered"));
    succeeded(lab.run(["up", "--etcd", &etcd.urls()[0], "--local-nodes", "2"]));
    wait_for("the daemons to go", || lab.processes().is_empty().then_some(()));
    assert_eq!(lab.status().jobs[0].state, "succeeded");
    assert!(lab.logs().contains("[rank 1] clustered") && lab.logs().contains("embedded"));

    etcd.kill(0);
    lab.write("supervisor.toml", job_on(1, "true"));
    assert_fails(lab.run(["up"]), 1, "etcd");
    assert_eq!(lab.processes(), [0; 0]);
    // The embedded store starts at run 1 again, and is not shown the old run 1's output.
    succeeded(lab.run(["up", "--no-etcd"]));
    assert_eq!(lab.logs(), "");
}

#[test]
fn a_standby_that_has_taken_over_enrols_and_the_deposed_leader_follows_it() {
    let etcd = Etcd::on_loopback(1);
    let [a, b] = cluster(&["--etcd", &etcd.urls()[0]]);
    a.write("supervisor.toml", job_on(2, "exec sleep 600"));
    succeeded(a.run(["up", "--detach"]));
    let before = b.await_running_after(0);

    let deposed = own_controller(await_leader_among(&[&a])).unwrap();
    freeze(deposed);
    await_leader_among(&[&b]);
    let (c, invited) = (Lab::new(), succeeded(b.run(["invite", "--json"])));
    let invitation: Invitation = serde_json::from_str(&invited.stdout).unwrap();
    assert!(invitation.address.starts_with("127.0.0.2:"));
    succeeded(invitation.join(&c, &["--name", "c"]));

    thaw(deposed);
    succeeded(a.run(["join"]));
    wait_for("a to follow b", || (a.status().controller?.pid == own_controller(&b)?).then_some(()));
    let after = a.await_running_after(0);
    assert_eq!((after.epoch, after.pids()), (1, before.pids()));

    // The leader itself may leave.
    succeeded(c.run(["down"]));
    succeeded(b.run(["leave"]));
    assert_eq!(node_names(await_leader_among(&[&c, &a])), ["a", "c"]);
    assert_fails(a.run(["invite", "--no-etcd"]), 2, "founded with");
}

#[test]
fn a_joiner_is_given_the_certificates_for_etcd_and_a_rank_no_token() {
    let (a, b, site) = (Lab::new(), Lab::new(), Site::on_loopback());
    let openssl = |arguments: String| {
        let mut command = Command::new("openssl");
        succeeded(
            command.args(arguments.split(' ')).current_dir(a.path("")).output().unwrap().into(),
        )
    };
    let new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
    openssl(format!("{new} -subj /CN=ca -keyout ca.key -out ca"));
    openssl(format!(
        "{new} -subj /CN=etcd -keyout key -out cert -CA ca -CAkey ca.key \
         -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{}",
        site.address
    ));
    let files = [("cert", "cert"), ("key", "key"), ("trusted-ca", "ca")];
    let [cert, key, ca] = files.map(|(flag, it)| format!("--{flag}-file={}", a.path(it).display()));
    let etcd = Etcd::start(vec![site], &[&cert, &key, &ca, "--client-cert-auth"]);

    let url = &etcd.urls()[0];
    assert_fails(
        a.run(["invite", "--etcd", url, "--etcd-ca", "nothing"]),
        2,
        "cannot read nothing",
    );
    let flags = ["--etcd", url, "--etcd-ca", "ca", "--etcd-cert", "cert", "--etcd-key", "key"];
    succeeded(invite(&a, &flags).join(&b, &["--name", "b"]));
    power_off(&[&a]);
    await_leader_among(&[&b]);

    b.write("supervisor.toml", job_on(1, "env"));
    let mut up = b.command(["up"]);
    let up = succeeded(up.env("RINGKEEPER_TOKEN", "secret").output().unwrap().into());
    assert!(up.stdout.contains("RINGKEEPER_HOME") && !up.stdout.contains("RINGKEEPER_TOKEN"));
}
