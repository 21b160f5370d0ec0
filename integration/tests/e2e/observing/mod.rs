//! The dashboard, metrics, alerts, and the commands that look.

mod alerts;
mod browser;
mod dashboard;
mod machines;
mod metrics;
mod terminal;

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use ringkeeper_integration::{Lab, PATIENCE, wait_for};
use serde_json::Value;

/// It would show if it were ever taken for markup, a mention or the end of a label.
const NAME: &str = r#"<!channel> <img src=x onerror="window.ran=1"> \ & é"#;

/// Three ranks that use the SDK, and that a loaded machine does not restart.
fn job() -> String {
    format!(
        "name = '{NAME}'\ncommand = ['test-rank']\nranks_per_node = 3\ntimeouts.silent = '30s'\n"
    )
}

fn configure(lab: &Lab, monitoring: &str) {
    fs::create_dir_all(lab.home()).unwrap();
    fs::rename(lab.write("monitoring.new", monitoring), lab.home().join("monitoring.toml"))
        .unwrap();
}

/// A text field of the controller's status, once it has that.
fn await_controller(lab: &Lab, field: &str) -> String {
    wait_for(field, || {
        let status: Value = serde_json::from_str(&lab.run(["status", "--json"]).stdout).ok()?;
        status["controller"][field].as_str().map(String::from)
    })
}

/// The status code and the body. Unless `headers` has one, the Host is the URL's.
fn request(method: &str, url: &str, headers: &[&str]) -> (u16, String) {
    let place = url.strip_prefix("http://").unwrap();
    let (host, path) = place.split_once('/').unwrap_or((place, ""));
    let mut head = format!("{method} /{path} HTTP/1.1\r\nConnection: close\r\n");
    if !headers.iter().any(|header| header.starts_with("Host:")) {
        head += &format!("Host: {host}\r\n");
    }
    head.extend(headers.iter().map(|header| format!("{header}\r\n")));
    let (mut socket, mut answer) = (TcpStream::connect(host).unwrap(), String::new());
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.write_all((head + "\r\n").as_bytes()).unwrap();
    socket.read_to_string(&mut answer).unwrap();
    (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.into())
}
