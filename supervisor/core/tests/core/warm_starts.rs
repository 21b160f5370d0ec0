//! Which commands may restart warm, and what follows a warm start that goes wrong.

use ringkeeper_core::signal::{Ending, Gateway};
use ringkeeper_core::spec::{FileContext, JobFile, Parking};
use ringkeeper_core::{Epoch, Kind};

use crate::harness::Harness;

const SERVE: &str = "serve = { listen = '127.0.0.1:0', engine = 'vllm' }";

fn parking(command: &str, rest: &str) -> Result<Parking, String> {
    let words: Vec<_> = command.split('|').map(String::from).collect();
    let text = format!("command = {words:?}\nrestart.warm = true\n{rest}");
    let file = JobFile::parse(&text, &FileContext::default()).map_err(|it| it.in_file("job"))?;
    Ok(file.spec.parking(&words).unwrap())
}

#[test]
fn a_python_server_is_parked_by_the_hook_and_any_other_engine_is_refused() {
    for (command, rest) in [
        ("/venv/bin/vllm|serve|m", ""),
        ("python3|-u|-m|sglang.launch_server", "container.image = 'a'"),
        ("python3.12|server.py|-I", SERVE),
    ] {
        assert_eq!(parking(command, rest), Ok(Parking::PythonServer), "{command}");
    }
    for (command, rest) in [
        ("python3|train.py|--backend|vllm", ""),
        ("sh|-c|./rank", "container.image = 'a'"),
        ("supervisor|hook|python3|server.py", SERVE),
        ("ringkeeper-llm|serve", "serve = { listen = '127.0.0.1:0', engine = 'ringkeeper' }"),
    ] {
        assert_eq!(parking(command, rest), Ok(Parking::Cooperative), "{command}");
    }
    for (command, rest) in [
        ("llama-server|-m|model.gguf", ""),
        ("sh|-c|exec vllm serve m", ""),
        ("python3|-I|-m|sglang.launch_server", ""),
        ("./start.sh", SERVE),
        ("python-wrapper.sh|server.py", SERVE),
        ("python3|-c|import server", SERVE),
    ] {
        let error = parking(command, rest).unwrap_err();
        assert!(error.contains("`restart.warm` cannot park the command"), "{error}");
    }
}

#[test]
fn each_role_must_be_fit_for_parking_unless_it_persists() {
    let roles = |persists| {
        format!(
            "{SERVE}\n[[role]]\nname = 'weights'\ncommand = ['daemon']\npersist = {persists}
             [[role]]\nname = 'server'\nargs = []"
        )
    };
    assert_eq!(parking("vllm|serve", &roles(true)), Ok(Parking::PythonServer));
    let error = parking("vllm|serve", &roles(false)).unwrap_err();
    assert!(error.contains(r#""daemon" of the role `weights`"#), "{error}");
}

#[test]
fn a_node_of_the_first_release_is_given_no_parked_engine_or_container() {
    let role = "[[role]]\nname = 'server'\ncommand = ['vllm']";
    for rest in ["container.image = 'a'", role] {
        let harness = Harness::new(1, &format!("restart.warm = true\n{rest}"));
        assert_eq!(harness.launches(0), []);
        assert!(format!("{:?}", harness.job()).contains("would ignore `restart.warm`"));
    }
    assert_eq!(Harness::new(1, "restart.warm = true").launches(0).len(), 1);
}

/// A server that has answered, was killed, and now starts again.
fn restarting(is_warm: bool) -> Harness {
    let mut harness = Harness::new(1, &format!("{SERVE}\nrestart.budget = 1"));
    harness.report_gateway(Gateway {
        answered: Epoch(1),
        gave_token: Epoch(1),
        ..Gateway::default()
    });
    harness.advance(1.0);
    harness.exit(0, Ending::Signal(9));
    harness.advance(1.0);
    harness.rank(0).started_warm = is_warm;
    harness
}

#[test]
fn a_warm_start_that_fails_costs_none_of_the_budget() {
    for (is_warm, action) in [
        (true, "restart every rank, cold since the warm start failed"),
        (false, "stop the job: its one restart made no progress (`restart.budget`)"),
    ] {
        let mut harness = restarting(is_warm);
        harness.exit(0, Ending::Code(1));
        harness.advance(1.0);
        assert_eq!(harness.last_incident().action, action);
    }
}

#[test]
fn a_warm_start_that_does_nothing_is_given_up_sooner_than_a_cold_one() {
    for (is_warm, inactive_for, is_given_up) in
        [(true, 19, false), (true, 20, true), (false, 20, false)]
    {
        let mut harness = restarting(is_warm);
        harness.advance(30.0);
        harness.rank(0).start.inactive_for = std::time::Duration::from_secs(inactive_for);
        harness.advance(0.2);
        assert_eq!(harness.blames().contains(&(Kind::StartFailed, vec![0])), is_given_up);
    }
}

/// The hub's library reads this variable at import, so a spare without it would be woken cold.
#[test]
fn a_spare_is_parked_offline_if_the_restart_will_be() {
    let mut harness = Harness::new(1, &format!("{SERVE}\nrestart.offline = true"));
    assert!(!harness.launches(0)[0].has_made_progress);
    let answer = Gateway { answered: Epoch(1), gave_token: Epoch(1), ..Gateway::default() };
    let parked_from = (0..10).find_map(|_| {
        harness.report_gateway(answer.clone());
        Some(harness.launches(0).remove(0)).filter(|launch| launch.has_made_progress)
    });
    assert_eq!(parked_from.unwrap().env["HF_HUB_OFFLINE"], "1");
}
