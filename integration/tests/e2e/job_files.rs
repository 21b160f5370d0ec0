//! `check`, `init`, and what `up` says of a file that it cannot run.

use std::net::TcpListener;

use ringkeeper_integration::{Lab, repository};

#[test]
fn a_bad_file_gets_exit_code_2_with_the_place_and_the_fix() {
    let cases = [
        (
            "name = 'x'\ncomand = ['true']",
            "bad.toml:2:1: unknown key `comand`",
            "Did you mean `command`?",
        ),
        (
            "command = 'sleep 600'",
            "bad.toml:1:11: `command` must be a list",
            "For example: command = [",
        ),
        (
            "\ncommand = ['no-such-program']",
            "bad.toml:2:11: the program \"no-such-program\"",
            "Install it",
        ),
        ("command = ['./bad.toml']", "bad.toml:1:11: the program \"./bad.toml\"", "chmod +x"),
    ];
    let lab = Lab::new();
    for (text, place, fix) in cases {
        lab.write("bad.toml", text);
        for command in ["check", "up"] {
            let ran = lab.run([command, "bad.toml"]);
            assert!(
                ran.code == Some(2) && ran.stderr.contains(place) && ran.stderr.contains(fix),
                "{ran:?}"
            );
        }
    }
    assert_eq!(lab.run(["up"]).code, Some(2));
    assert!(!lab.home().exists(), "nothing was started");
}

#[test]
fn a_port_in_use_is_named_with_its_line() {
    let (lab, taken) = (Lab::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    lab.write("supervisor.toml", "command = ['true']\n[serve]\nlisten = '127.0.0.1:{vars.port}'");
    let ran = lab.run(["up", "--var", &format!("port={}", taken.local_addr().unwrap().port())]);
    assert_eq!(ran.code, Some(2));
    assert!(ran.stderr.contains("supervisor.toml:3:10: cannot listen on 127.0.0.1:"), "{ran:?}");
    assert!(ran.stderr.contains("--var port=N"));
}

#[test]
fn a_file_from_windows_runs_beside_its_script_from_any_folder() {
    let lab = Lab::new();
    let folder = format!("mes tâches {}", "très ".repeat(30));
    std::fs::create_dir(lab.path(&folder)).unwrap();
    lab.write(&format!("{folder}/où.sh"), "echo \"$1\"");
    let job = lab.write(
        &format!("{folder}/job.toml"),
        "\u{feff}# é\r\ncommand = ['sh', 'où.sh', 'a b']\r\n",
    );
    let mut command = lab.command(["up".as_ref(), job.as_os_str()]);
    let output = command.env("RINGKEEPER_HOME", lab.path(&folder)).output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(0), &b"[rank 0] a b\n"[..]));
}

#[test]
fn every_template_is_valid_and_overwrites_nothing() {
    for template in ["llm", "torch"] {
        let lab = Lab::new();
        assert_eq!(lab.run(["init", template]).code, Some(0));
        let check = lab.run(["check"]);
        assert_eq!(check.code, Some(0), "{check:?}");

        lab.write("supervisor.toml", "mine");
        assert_eq!(lab.run(["init", template]).code, Some(2));
        assert_eq!(std::fs::read(lab.path("supervisor.toml")).unwrap(), b"mine");
    }
}

#[test]
fn check_reports_on_every_file() {
    let lab = Lab::new();
    let (bad, good) = (lab.write("bad.toml", "nodes = 2"), repository("examples/llm/job.toml"));
    let ran = lab.run(["check".into(), "--json".into(), bad, good]);
    let report: serde_json::Value = serde_json::from_str(&ran.stdout).unwrap();
    assert_eq!(
        (ran.code, &report[0]["ok"], &report[1]["ok"]),
        (Some(2), &false.into(), &true.into())
    );
}
