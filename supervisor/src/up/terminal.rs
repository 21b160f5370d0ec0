//! Shows a run's output, and our own words between. On a thread of its own, so that a terminal or
//! pipe that takes nothing more cannot keep `up` from its signals.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ringkeeper_host::log::{Line, RunReader};
use tokio::sync::mpsc::{Sender, channel};

use crate::print;
use crate::remote_logs::Lines;

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// Where a progress bar cannot be redrawn, it is shown this often.
const SNAPSHOT_EVERY: Duration = Duration::from_secs(2);
/// A flood of output is interrupted for our own words after this many lines.
const BURST: usize = 10_000;
const PAGES_AHEAD: usize = 8;

type Pages = tokio::sync::mpsc::Receiver<Lines>;

pub struct Terminal {
    pub feed: Feed,
    thread: JoinHandle<()>,
}

/// What is shown besides this machine's logs.
#[derive(Clone)]
pub struct Feed {
    /// `None` closes the terminal.
    words: SyncSender<Option<String>>,
    pages: Sender<Lines>,
}

impl Feed {
    pub fn say(&self, text: String) {
        let _ = self.words.try_send(Some(text));
    }

    /// Waits for as long as the terminal is behind.
    pub async fn show(&self, lines: Lines) {
        if !lines.is_empty() {
            let _ = self.pages.send(lines).await;
        }
    }
}

impl Terminal {
    pub fn open(logs: PathBuf, skip_past: bool) -> Self {
        let logs = if skip_past { RunReader::from_end(logs) } else { RunReader::new(logs) };
        Self::with_view(logs, Screen { has_bar: false, last_snapshot: None })
    }

    pub fn with_view(logs: RunReader, view: impl View + Send + 'static) -> Self {
        let ((words, inbox), (pages, from_afar)) = (mpsc::sync_channel(1024), channel(PAGES_AHEAD));
        let thread = thread::spawn(move || pump(view, logs, inbox, from_afar));
        Self { feed: Feed { words, pages }, thread }
    }

    pub fn say(&self, text: String) {
        self.feed.say(text);
    }

    /// Shows what is left. A copy of the feed may outlive this, and is then ignored.
    pub fn close(self) {
        let _ = self.feed.words.send(None);
        let _ = self.thread.join();
    }
}

pub fn announce(text: &str) {
    print::to_stderr(format_args!("ringkeeper: {text}"));
}

/// How the lines of a run are shown.
pub trait View {
    fn show(&mut self, source: &str, line: Line);

    /// Makes way for our own words.
    fn clear_bar(&mut self);
}

fn pump(
    mut view: impl View,
    mut logs: RunReader,
    inbox: Receiver<Option<String>>,
    mut pages: Pages,
) {
    let (mut wait, mut is_closing) = (Duration::ZERO, false);
    loop {
        let words = inbox.recv_timeout(wait);
        is_closing |= matches!(words, Ok(None) | Err(RecvTimeoutError::Disconnected));
        let shown =
            logs.by_ref().take(BURST).map(|(source, line)| view.show(&source, line)).count();
        let page = pages.try_recv().unwrap_or_default();
        let is_behind = shown == BURST || !page.is_empty();
        page.into_iter().for_each(|(source, line)| view.show(&source, line));
        if let Ok(Some(text)) = words {
            view.clear_bar();
            announce(&text);
        }
        if is_closing && !is_behind {
            return view.clear_bar();
        }
        wait = if is_behind { Duration::ZERO } else { LOOK_EVERY };
    }
}

/// Each line after the name of its writer.
struct Screen {
    has_bar: bool,
    last_snapshot: Option<Instant>,
}

impl View for Screen {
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
