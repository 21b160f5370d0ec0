//! Shows a run's output, and our own words between. On a thread of its own, so that a terminal or
//! pipe that takes nothing more cannot keep `up` from its signals.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ringkeeper_host::log::{Line, RunReader};

use crate::print;

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// Where a progress bar cannot be redrawn, it is shown this often.
const SNAPSHOT_EVERY: Duration = Duration::from_secs(2);
/// A flood of output is interrupted for our own words after this many lines.
const BURST: usize = 10_000;

pub struct Terminal {
    words: SyncSender<String>,
    thread: JoinHandle<()>,
}

impl Terminal {
    pub fn open(logs: PathBuf, skip_past: bool) -> Self {
        let (words, inbox) = mpsc::sync_channel(1024);
        let thread = thread::spawn(move || {
            let mut logs = RunReader::new(logs);
            if skip_past {
                logs.by_ref().for_each(drop);
            }
            Screen { has_bar: false, last_snapshot: None }.run(logs, inbox);
        });
        Self { words, thread }
    }

    pub fn say(&self, text: String) {
        let _ = self.words.try_send(text);
    }

    /// Shows what is left.
    pub fn close(self) {
        drop(self.words);
        let _ = self.thread.join();
    }
}

pub fn announce(text: &str) {
    print::to_stderr(format_args!("ringkeeper: {text}"));
}

struct Screen {
    has_bar: bool,
    last_snapshot: Option<Instant>,
}

impl Screen {
    fn run(mut self, mut logs: RunReader, inbox: Receiver<String>) {
        let mut wait = Duration::ZERO;
        loop {
            let words = inbox.recv_timeout(wait);
            let shown =
                logs.by_ref().take(BURST).map(|(source, line)| self.show(&source, line)).count();
            wait = if shown == BURST { Duration::ZERO } else { LOOK_EVERY };
            match words {
                Ok(text) => {
                    self.clear_bar();
                    announce(&text);
                }
                Err(RecvTimeoutError::Disconnected) if shown < BURST => return self.clear_bar(),
                Err(_) => {}
            }
        }
    }

    /// A reader that has gone is no reason to end the job, so errors are ignored.
    fn show(&mut self, source: &str, line: Line) {
        let text = format!("[{source}] {}", line.text);
        self.clear_bar();
        if line.is_transient && io::stderr().is_terminal() {
            // Unwrapped, or clearing one row would not clear it.
            let _ = write!(io::stderr(), "\x1b[?7l{text}\x1b[?7h");
            self.has_bar = true;
        } else if line.is_transient {
            if self.last_snapshot.is_none_or(|last| last.elapsed() >= SNAPSHOT_EVERY) {
                self.last_snapshot = Some(Instant::now());
                print::to_stderr(text);
            }
        } else if line.is_stderr {
            print::to_stderr(text);
        } else {
            let _ = writeln!(io::stdout(), "{text}");
        }
    }

    fn clear_bar(&mut self) {
        if std::mem::take(&mut self.has_bar) {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}
