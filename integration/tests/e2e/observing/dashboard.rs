use ringkeeper_integration::{Lab, process, wait_for};

use super::browser::Browser;
use super::{NAME, await_controller, configure, job, request};

const TOKEN: &str = "0123456789abcdef";

#[test]
fn a_browser_follows_a_drill_and_takes_nothing_for_markup() {
    // An address of this test's own, so that the port is still free for the second controller.
    let ([_, a, b, c], lab) = (std::process::id().to_be_bytes(), Lab::new());
    let host = format!("127.{}.{b}.{c}", a | 64);
    configure(&lab, &format!("[dashboard]\nlisten = '{host}:9464'\ntoken = '{TOKEN}'"));
    let script =
        "'sh', '-c', 'echo \"<script>window.ran=1</script>\"; exec test-rank --step-ms 50'";
    let mut up = lab.up(&job().replace("'test-rank'", script));
    let pids = lab.await_running_after(0).pids();
    let url = await_controller(&lab, "dashboard");

    let mut browser = Browser::open(&lab, &host, &url);
    browser.await_text("form", "needs the token");
    browser.evaluate(&format!("token.value = '{TOKEN}'; document.forms[0].submit()"));
    browser.await_text("h1", NAME);
    browser.await_text("#logs", "rank 2 <script>window.ran=1</script>");
    browser.await_text("#figures", "steps/s");

    // The hold keeps the ring waiting for as long as we look.
    assert_eq!(lab.run(["hold"]).code, Some(0));
    process::freeze(pids[1]);
    browser.await_text("#ranks tr:nth-child(3)", "silent");
    browser.await_text("#ranks tr:nth-child(2)", "waiting for 1");
    browser.await_text("#ranks tr:nth-child(4)", "waiting for 1");
    assert!(browser.evaluate("document.querySelectorAll('.arrow').length").as_u64() >= Some(1));
    browser.photograph("dashboard-waiting.png");
    process::thaw(pids[1]);
    assert_eq!(lab.run(["hold", "--release"]).code, Some(0));

    let drill = lab.run(["drill", "supervisor.toml", "--yes", "--faults", "kill", "--slack", "1m"]);
    assert_eq!(drill.code, Some(0), "{drill:?}");
    let fault = lab.faults().remove(0);
    browser.await_text("#headline", "1 fault, recovered");
    browser.await_text("summary", &format!("rank-exited rank {}", fault.culprits[0].rank.unwrap()));
    browser.evaluate("document.querySelector('summary').click()");
    browser.await_text("details pre", &fault.evidence[0]);
    browser.photograph("dashboard-recovered.png");

    browser.resize(360, 1800);
    wait_for("the page to fit a phone", || {
        (browser.evaluate("document.documentElement.scrollWidth") == 360).then_some(())
    });
    browser.photograph("dashboard-phone.png");

    process::interrupt(up.pid());
    up.await_exit();
    browser.await_text("#banner", "Lost the controller");
    browser.photograph("dashboard-lost.png");
    let _up = lab.up(&job());
    browser.await_text("#headline", "run 2");
    browser.await_text("#contact", "live");
    browser.await_text("summary", "rank-exited");

    assert!(browser.evaluate("window.ran").is_null());
    assert!(browser.complaints.is_empty(), "{:#?}", browser.complaints);
    assert!(browser.requests.iter().all(|it| it.starts_with(&url)), "{:#?}", browser.requests);
}

#[test]
fn the_dashboard_only_reads_and_admits_only_its_own_names_and_its_token() {
    let lab = Lab::new();
    let _up = lab.up(&job());
    let url = await_controller(&lab, "dashboard");
    let code = |path: &str, headers: &[&str]| request("GET", &format!("{url}/{path}"), headers).0;
    assert!(url.starts_with("http://127.0.0.1:"), "{url}");
    assert_eq!((code("", &[]), code("", &["Host: localhost:1234"])), (200, 200));
    assert_eq!(request("POST", &format!("{url}/api/overview"), &[]).0, 405);
    assert_eq!(code("api/logs?run=1&node=x&cursor=nonsense", &[]), 400);
    let paths = ["", "metrics", "api/overview", "api/incidents/1", "api/logs?run=1&node=x"];
    for path in paths {
        assert_eq!(code(path, &["Host: localhost.example"]), 403, "{path}");
    }

    configure(&lab, &format!("[dashboard]\ntoken = '{TOKEN}'\nhosts = ['proxy.example']"));
    wait_for("the token to be needed", || {
        (lab.try_status().is_some() && code("", &[]) == 401).then_some(())
    });
    let bearer = format!("Authorization: Bearer {TOKEN}");
    for path in paths {
        assert_eq!((code(path, &[]), code(path, &[&format!("{bearer}0")])), (401, 401), "{path}");
    }
    assert_eq!(code("metrics", &[&bearer, "Host: proxy.example"]), 200);
    assert_eq!(code("metrics", &[&bearer, "Host: other.example"]), 403);

    // A mistake is told, and opens nothing.
    configure(&lab, "[dashboard]\nlisten = '0.0.0.0:0'");
    assert!(await_controller(&lab, "monitoring_error").contains("needs a `token`"));
    assert_eq!((await_controller(&lab, "dashboard"), code("", &[])), (url.clone(), 401));
    lab.await_running_after(0);
}
