//! Ends a rank whose abort hangs. The timer is native, since the hung call may hold the GIL.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use pyo3::prelude::*;
use rustix::process::{Signal, getpid, kill_process};

/// Prints `last_words` and kills the process, unless it is cancelled in time. It uses SIGKILL,
/// because exit handlers would wait on the same GPU.
#[pyclass]
pub struct KillTimer(Option<Sender<()>>);

#[pymethods]
impl KillTimer {
    #[new]
    fn new(seconds: u64, last_words: String) -> PyResult<Self> {
        let (cancel, cancelled) = mpsc::channel();
        thread::Builder::new().name("kill-timer".into()).spawn(move || {
            let outcome = cancelled.recv_timeout(Duration::from_secs(seconds));
            if outcome == Err(RecvTimeoutError::Timeout) {
                let _ = io::stderr().write_all(last_words.as_bytes());
                let _ = kill_process(getpid(), Signal::KILL);
            }
        })?;
        Ok(Self(Some(cancel)))
    }

    fn cancel(&mut self) {
        self.0 = None;
    }
}
