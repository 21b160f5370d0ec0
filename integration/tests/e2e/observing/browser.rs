//! Headless Chromium, driven over its debugging pipe. It can reach only the page's own host.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::{fs, thread};

use ringkeeper_integration::{Lab, PATIENCE, wait_for};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};

pub struct Browser {
    chromium: Child,
    messages: Receiver<Value>,
    last_id: u64,
    session: Value,
    /// Exceptions, console errors and breaches of the page's policy.
    pub complaints: Vec<Value>,
    /// Every URL that the page has asked for.
    pub requests: Vec<String>,
}

impl Browser {
    pub fn open(lab: &Lab, host: &str, url: &str) -> Self {
        let mut command = Command::new("sh");
        command.args(["-c", r#"exec chromium "$@" 3<&0 4>&1 </dev/null >&2"#, "sh"]);
        command.args(["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"]);
        command.args(["--remote-debugging-pipe", "--no-proxy-server", "--hide-scrollbars"]);
        command.args(["--disable-background-networking", "--disable-component-update"]);
        command.arg(format!("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {host}"));
        command.arg(format!("--user-data-dir={}", lab.path("chromium").display()));
        command.env("HOME", lab.path("")).env("RINGKEEPER_HOME", lab.home()).process_group(0);
        command.stderr(fs::File::create(lab.path("chromium.log")).unwrap());
        let mut chromium = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();

        let (output, (sender, messages)) = (chromium.stdout.take().unwrap(), channel());
        thread::spawn(move || {
            let mut texts = BufReader::new(output).split(0).map_while(Result::ok);
            texts.try_for_each(|text| sender.send(serde_json::from_slice(&text).ok()?).ok())
        });
        let (session, complaints, requests) = Default::default();
        let mut it = Self { chromium, messages, last_id: 0, session, complaints, requests };
        let tab = it.call("Target.createTarget", json!({"url": "about:blank"}));
        let attach = json!({"targetId": tab["targetId"], "flatten": true});
        it.session = it.call("Target.attachToTarget", attach)["sessionId"].take();
        for domain in ["Runtime", "Log", "Network"] {
            it.call(&format!("{domain}.enable"), json!({}));
        }
        it.resize(1200, 1000);
        it.call("Page.navigate", json!({"url": url}));
        it
    }

    pub fn resize(&mut self, width: u32, height: u32) {
        let screen = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600});
        self.call("Emulation.setDeviceMetricsOverride", screen);
    }

    pub fn evaluate(&mut self, script: &str) -> Value {
        let mut answer =
            self.call("Runtime.evaluate", json!({"expression": script, "returnByValue": true}));
        answer["result"]["value"].take()
    }

    /// Waits until the first element that `selector` finds shows `text`.
    #[track_caller]
    pub fn await_text(&mut self, selector: &str, text: &str) {
        let script = format!("document.querySelector({selector:?})?.innerText");
        wait_for(&format!("{text:?} in {selector}"), || {
            self.evaluate(&script).as_str()?.contains(text).then_some(())
        });
    }

    /// Into `target/tmp`, for a person to look at.
    pub fn photograph(&mut self, name: &str) {
        let picture = self.call("Page.captureScreenshot", json!({}));
        let file = fs::File::create(Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)).unwrap();
        let mut decoder =
            Command::new("base64").arg("-d").stdin(Stdio::piped()).stdout(file).spawn().unwrap();
        decoder
            .stdin
            .take()
            .unwrap()
            .write_all(picture["data"].as_str().unwrap().as_bytes())
            .unwrap();
        assert!(decoder.wait().unwrap().success());
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        self.last_id += 1;
        let mut call = json!({"id": self.last_id, "method": method, "params": params});
        if !self.session.is_null() {
            call["sessionId"] = self.session.clone();
        }
        self.chromium.stdin.as_mut().unwrap().write_all(format!("{call}\0").as_bytes()).unwrap();
        loop {
            let mut message = self.messages.recv_timeout(PATIENCE).expect("chromium answers");
            let about = message["params"].take();
            match message["method"].as_str() {
                None if message["id"] == self.last_id => return message["result"].take(),
                Some("Network.requestWillBeSent") => {
                    self.requests.push(about["request"]["url"].as_str().unwrap().into());
                }
                Some("Runtime.exceptionThrown" | "Runtime.consoleAPICalled") => {
                    self.complaints.push(about)
                }
                Some("Log.entryAdded") if about["entry"]["source"] == "security" => {
                    self.complaints.push(about);
                }
                _ => {}
            }
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.chromium), Signal::KILL);
        let _ = self.chromium.wait();
    }
}
