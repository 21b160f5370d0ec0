//! The phases of a start, on a stand-in that prints vLLM's lines.

use std::time::Duration;

use ringkeeper_integration::process::kill;
use ringkeeper_integration::{Lab, Up, repository, wait_for};
use serde_json::json;

use super::FOLDER;

const PHASES: [&str; 5] = ["imports", "weights", "compile", "graphs", "first-token"];

/// It stays in each phase until the test lets it go on. Its second start hangs.
const ENGINE: &str = r#"
    wait_in() { until [ -e "{restarts}-$1" ]; do sleep 0.05; done; }
    if [ {restarts} = 1 ]; then echo 'Loading model from scratch...'; exec sleep 600; fi
    wait_in imports; echo 'Loading model from scratch...'
    wait_in weights; echo 'Model loading took 7.6 GiB memory and 2.9 seconds'
    wait_in compile; printf '\rCapturing CUDA graphs (FULL):  0%%\rCapturing CUDA graphs (FULL): 50%%'
    wait_in graphs; printf '\ninit engine (profile, create kv cache, warmup model) took 1.00 s\n'
    wait_in first-token; exec python3 "$0" vllm {engine_port}"#;

/// Lets a start leave each phase once `up` has shown it, and returns the lines that did.
fn follow_start(lab: &Lab, up: &Up, restarts: u32, from: usize) -> [String; 5] {
    PHASES.map(|phase| {
        let line = wait_for(phase, || {
            let is_it = |line: &&str| line.contains(&format!("chat is starting: {phase}"));
            up.terminal()[from..].lines().find(is_it).map(String::from)
        });
        lab.write(&format!("{restarts}-{phase}"), "");
        line
    })
}

#[test]
fn a_start_is_shown_and_recorded_by_phase_and_one_that_hangs_fails_early() {
    let lab = Lab::with_patience(Duration::from_mins(5));
    let command = json!(["sh", "-c", ENGINE, repository(FOLDER).join("stand_in.py")]);
    let up = lab.up(&format!(
        "name = 'chat'\ncommand = {command}\ntimeouts.collective = '5s'
        [serve]\nlisten = '127.0.0.1:0'\nengine = 'vllm'"
    ));
    let first = follow_start(&lab, &up, 0, 0);
    assert!(first.iter().all(|line| !line.contains("to go")), "{first:?}");

    kill(lab.await_running_after(0).pids()[0]);
    lab.await_job("the start that hangs to be given up", |job| job.epoch == 3);
    let from = up.await_text("start-failed").find("start-failed").unwrap();
    let third = follow_start(&lab, &up, 2, from);
    assert!(third.iter().all(|line| line.ends_with("to go")), "{third:?}");
    up.await_text("its start: launch ");

    let faults = lab.faults();
    let [killed, hung] = faults.as_slice() else { panic!("{faults:#?}") };
    assert_eq!([&killed.kind, &hung.kind], ["rank-exited", "start-failed"]);
    assert!(hung.evidence[0].contains("hangs in the phase `weights`"), "{hung:#?}");
    let names: Vec<_> = killed.phases.iter().map(|it| it.name.as_str()).collect();
    assert_eq!((names[0], &names[1..]), ("launch", &PHASES[..]));
    assert!(killed.phases[1..].iter().all(|it| it.ms > 0), "{killed:#?}");

    let doctor = lab.run(["doctor"]).stdout;
    assert!(doctor.contains("the last start of chat took "), "{doctor}");
}
