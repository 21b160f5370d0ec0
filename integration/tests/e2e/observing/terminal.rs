use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use ringkeeper_integration::{Lab, Ran, process, program, wait_for};
use serde_json::Value;

use super::configure;
use crate::shell_job;

fn sleepers() -> String {
    shell_job(2, "echo rank $RANK is $$; exec sleep 600") + "timeouts.silent = '30s'"
}

#[test]
fn logs_and_status_follow_a_job_through_a_restart() {
    let lab = Lab::new();
    let _up = lab.up(&sleepers());
    let first = lab.await_running_after(0).pids();
    let mut logs = lab.spawn(lab.command(["logs", "-f", "--rank", "1"]));
    let status = lab.spawn(lab.command(["status", "--watch"]));
    logs.await_text(&format!("[rank 1] rank 1 is {}", first[1]));
    status.await_text("epoch 1) running");

    process::kill(first[0]);
    let second = lab.await_running_after(1).pids();
    let last_line = format!("rank 1 is {}", second[1]);
    logs.await_text(&last_line);
    assert!(!status.await_text("epoch 2) running").contains('\x1b'));
    lab.run(["down"]);
    assert_eq!(logs.await_exit(), Some(0));
    assert!(!logs.terminal().contains("rank 0") && !logs.terminal().contains('\x1b'));

    let tail = lab.run(["logs", "--rank", "1", "--tail", "1", "--json-lines"]).stdout;
    let tail: Value = serde_json::from_str(&tail).unwrap();
    assert_eq!((tail["rank"].as_u64(), tail["text"].as_str()), (Some(1), Some(&*last_line)));
}

#[test]
fn colour_is_for_terminals_and_a_closed_pipe_ends_a_command_quietly() {
    let lab = Lab::new();
    let up = lab.up(&sleepers());
    lab.await_running_after(0);
    up.await_text("rank 1 is");
    for arguments in [["logs", "--follow"], ["status", "--watch"]] {
        let mut command = lab.command(arguments);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        wait_for("it to end", || child.try_wait().unwrap());
        let ran = Ran::from(child.wait_with_output().unwrap());
        assert_eq!((ran.code, &*ran.stderr), (Some(0), ""));
    }

    let on_a_terminal = |no_color| {
        let mut script = Command::new("script");
        script.args(["-qec", "\"$SUPERVISOR\" status", "/dev/null"]).env("SHELL", "/bin/sh");
        script.env("SUPERVISOR", program("supervisor")).env("RINGKEEPER_HOME", lab.home());
        Ran::from(script.env("TERM", "xterm").env("NO_COLOR", no_color).output().unwrap()).stdout
    };
    assert!(on_a_terminal("").contains("\x1b[32mrunning\x1b[0m"));
    assert!(on_a_terminal("1").contains(") running"));
}

#[test]
fn an_incident_is_told_and_bundled_without_its_secrets() {
    let lab = Lab::new();
    configure(&lab, "[logs]\nformat = 'json'");
    let script = "echo using $HF_TOKEN with $NCCL_DEBUG at s3://me:second-secret@store >&2; exit 3";
    let env = "env = { HF_TOKEN = 'first-secret', ODD_NAME = 'third-secret', NCCL_DEBUG = 'WARN' }";
    lab.up(&format!("{}restart.budget = 0\n{env}", shell_job(1, script))).await_exit();
    let fault = lab.faults().remove(0);
    let id = &fault.id.to_string();

    let story = lab.run(["incidents", id]).stdout;
    for part in ["first sign", &fault.evidence[0], &fault.action, "not recovered"] {
        assert!(story.contains(part), "{part:?} in {story}");
    }
    assert_eq!(lab.run(["incidents", "99"]).code, Some(2));

    assert_eq!(lab.run(["incidents", id, "--bundle", "report.json"]).code, Some(0));
    let text = fs::read_to_string(lab.path("report.json")).unwrap();
    assert!(!text.contains("-secret"), "{text}");
    let bundle: Value = serde_json::from_str(&text).unwrap();
    assert!(bundle["output"]["rank 0"].to_string().contains("using [removed] with WARN"), "{text}");
    assert_eq!(
        (&bundle["job"]["command"][0], &bundle["job"]["env"]["NCCL_DEBUG"]),
        (&"sh".into(), &"WARN".into())
    );
    assert!(bundle["daemons"]["controller"].to_string().contains("committed"), "{text}");
    assert_eq!(lab.run(["incidents", id, "--bundle", "supervisor.toml"]).code, Some(2));

    let log = fs::read_to_string(lab.home().join("logs/controller.log")).unwrap();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|it| it["message"] == "committed" && it["level"] == "info"), "{log}");
}

#[test]
fn a_ranks_colours_and_the_gateways_keys_stay_out_of_what_is_passed_on() {
    let lab = Lab::new();
    lab.write("keys.txt", "first-secret second-secret");
    lab.write("serve.sh", r#"printf '\033[36mtaking\033[0m %s\n' "$(cat keys.txt)"; exit 3"#);
    let serve = "listen = '127.0.0.1:0', api_key_file = 'keys.txt'";
    let job = "command = ['sh', 'serve.sh']\nrestart.budget = 0";
    lab.up(&format!("{job}\nserve = {{ engine = 'vllm', {serve} }}")).await_exit();
    let fault = lab.faults().remove(0);
    assert!(fault.evidence.iter().any(|it| it.starts_with("| taking first")), "{fault:?}");
    assert!(lab.logs().contains("] taking first"), "{}", lab.logs());

    lab.run(["incidents", &fault.id.to_string(), "--bundle", "report.json"]);
    let text = fs::read_to_string(lab.path("report.json")).unwrap();
    assert!(text.contains("taking [removed] [removed]") && !text.contains("-secret"), "{text}");
}

#[test]
fn bash_completes_commands_and_flags() {
    let lab = Lab::new();
    let script = lab.write("completions", lab.run(["completions", "bash"]).stdout);
    let complete = |words: [&str; 2]| {
        let call = r#". "$0"; COMP_WORDS=(supervisor $1 "$2"); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _supervisor supervisor "$2" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}""#;
        Ran::from(
            Command::new("bash").args(["-c", call]).arg(&script).args(words).output().unwrap(),
        )
        .stdout
    };
    assert_eq!(complete(["logs", "--fo"]), "--follow\n");
    let commands = complete(["", ""]);
    assert!(commands.contains("incidents") && !commands.contains("keeper"), "{commands}");
}
