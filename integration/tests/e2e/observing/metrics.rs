use std::fs::{self, File};
use std::process::Command;

use ringkeeper_integration::{Lab, Ran, process, repository, wait_for};
use ringkeeper_proto::local;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;

use super::{await_controller, job, request};

/// The value of the first sample of that name whose labels hold `label`.
fn value(page: &str, name: &str, label: &str) -> Option<f64> {
    let start = format!("ringkeeper_{name}{{");
    let line = page.lines().find(|line| line.starts_with(&start) && line.contains(label))?;
    line.rsplit(' ').next()?.parse().ok()
}

#[test]
fn metrics_count_a_recovery_and_satisfy_promtool() {
    let lab = Lab::new();
    let _up = lab.up(&job());
    let first = lab.await_running_after(0);
    let url = await_controller(&lab, "metrics");
    let await_page = |name: &str, label: &str, is_wanted: fn(f64) -> bool| {
        let page = || Some(request("GET", &url, &[]).1);
        wait_for(name, || page().filter(|page| value(page, name, label).is_some_and(is_wanted)))
    };
    let page = await_page("restarts_total", "rank-exited", |count| count == 0.0);
    assert!(page.contains(r#"onerror=\"window.ran=1\"> \\ & é""#), "{page}");

    process::kill(first.pids()[1]);
    let page = await_page("recovery_seconds_count", "", |count| count == 1.0);
    assert_eq!(value(&page, "restarts_total", "rank-exited"), Some(1.0));
    assert_eq!(value(&page, "restarts_total", "rank-frozen"), Some(0.0));
    let detected = lab.faults()[0].detected_after_ms as f64 / 1000.0;
    assert!((value(&page, "detection_seconds_sum", "").unwrap() - detected).abs() < 1e-6);
    let page = await_page("useful_seconds_total", "", |seconds| seconds > 0.0);
    assert!(value(&page, "useful_seconds_total", "") < value(&page, "watched_seconds_total", ""));

    let mut promtool = Command::new("promtool");
    promtool.args(["check", "metrics"]).stdin(File::open(lab.write("page", &page)).unwrap());
    let checked = Ran::from(promtool.output().expect("promtool is installed"));
    assert_eq!(checked.code, Some(0), "{checked:?}");
}

#[test]
fn a_rank_that_keeps_the_ring_waiting_is_late_in_status_and_metrics() {
    let lab = Lab::new();
    let hangs = "'test-rank', '--fault', 'hang', '--rank', '2', '--at', '3'";
    let _up = lab.up(&(job().replace("'test-rank'", hangs) + "timeouts.collective = '10m'"));
    let url = await_controller(&lab, "metrics");
    wait_for("rank 2 alone to lag", || {
        let page = request("GET", &url, &[]).1;
        let lag = |rank| value(&page, "rank_lag_collectives", &format!("rank=\"{rank}\""));
        let is_late = value(&page, "rank_lag_seconds", r#"rank="2""#)? >= 1.0;
        (is_late && [0, 1, 2].map(lag) == [0.0, 0.0, 1.0].map(Some)).then_some(())
    });
    wait_for("status to say who waits for whom", || {
        let status = lab.run(["status"]).stdout;
        (status.matches("waiting for rank 2").count() == 2 && status.contains("late by"))
            .then_some(())
    });
}

#[test]
fn the_alert_rules_fire_when_they_should_and_use_only_documented_metrics() {
    let tests = repository("monitoring/alerts.test.yml");
    let ran = Command::new("promtool").args(["test", "rules"]).arg(tests).output();
    let ran = Ran::from(ran.expect("promtool is installed"));
    assert_eq!(ran.code, Some(0), "{ran:?}");

    let read = |path| fs::read_to_string(repository(path)).unwrap();
    let (rules, manual) = (read("monitoring/alerts.yml"), read("docs/monitoring.md"));
    let words = rules.split(|c: char| !c.is_ascii_alphabetic() && c != '_');
    for name in words.filter_map(|word| word.strip_prefix("ringkeeper_")) {
        assert!(manual.contains(&format!("`{name}`")), "{name}");
    }
}

#[tokio::test]
async fn grpc_tools_find_the_controller_healthy_and_can_read_its_api() {
    let lab = Lab::new();
    let _up = lab.up(&crate::shell_job(1, "exec sleep 600"));
    lab.await_running_after(0);
    let channel = local::channel(&lab.home().join("run/controller.sock"));
    for service in ["", "ringkeeper.operator.Operator"] {
        let question = HealthCheckRequest { service: service.into() };
        let answer = HealthClient::new(channel.clone()).check(question).await.unwrap();
        assert_eq!(answer.get_ref().status(), ServingStatus::Serving);
    }
    let ask = async |question| {
        let question = ServerReflectionRequest { message_request: Some(question), host: "".into() };
        let mut client = ServerReflectionClient::new(channel.clone());
        let answers = client.server_reflection_info(tokio_stream::once(question)).await;
        format!("{:?}", answers.unwrap().into_inner().message().await.unwrap())
    };
    let services = ask(MessageRequest::ListServices("".into())).await;
    assert!(services.contains("ringkeeper.operator.Operator"), "{services}");
    let file = ask(MessageRequest::FileContainingSymbol("ringkeeper.operator.Status".into())).await;
    assert!(file.contains("FileDescriptorResponse"), "{file}");
}
