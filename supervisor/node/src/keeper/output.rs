//! Takes a rank's output as fast as it comes. A slow or full disk loses lines, and blocks nobody.

use std::fmt::Write as _;
use std::io::{self, Write as _};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ringkeeper_host::log::{Line, Writer};
use tokio::net::unix::pipe::Receiver;
use tokio::sync::watch;

use super::output_analyzer::OutputAnalyzer;

const MAX_LINE_BYTES: usize = 64 << 10;
const READ_BYTES: usize = 16 << 10;
/// How many reads may wait for the disk.
const MAX_QUEUED_BATCHES: usize = 1024;
const SHOW_UNFINISHED_AFTER: Duration = Duration::from_secs(1);
const REDRAW_EVERY: Duration = Duration::from_millis(100);
/// How long the report of an exit waits for the log. It must fit in the bound on detection.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(300);

pub(super) struct Output {
    /// Standard output and standard error, until they are closed.
    streams: [Option<(Receiver, LineSplitter)>; 2],
    pub analyzer: OutputAnalyzer,
    last_redraw: Option<Instant>,
    dropped: usize,
    to_disk: SyncSender<String>,
    /// How many batches were handed to the writer thread, and how many it is done with.
    queued: u64,
    written: watch::Receiver<u64>,
    writer_thread: JoinHandle<()>,
}

impl Output {
    /// Starts logging to `log`. Also returns the ends of the pipes that the rank is to write to.
    pub fn open(log: PathBuf) -> io::Result<(Self, [OwnedFd; 2])> {
        let ((out, rank_out), (err, rank_err)) = (io::pipe()?, io::pipe()?);
        let stream = |pipe: io::PipeReader| {
            Receiver::from_owned_fd(pipe.into()).map(|it| (it, LineSplitter::default()))
        };
        let (to_disk, batches) = mpsc::sync_channel::<String>(MAX_QUEUED_BATCHES);
        let (mut log, (progress, written)) = (Writer::new(log), watch::channel(0));
        let writer_thread = thread::Builder::new().spawn(move || {
            for batch in batches {
                let _ = log.write_all(batch.as_bytes());
                progress.send_modify(|written| *written += 1);
            }
        })?;
        let streams = [Some(stream(out)?), Some(stream(err)?)];
        let output = Self {
            streams,
            analyzer: OutputAnalyzer::default(),
            last_redraw: None,
            dropped: 0,
            to_disk,
            queued: 0,
            written,
            writer_thread,
        };
        Ok((output, [rank_out.into(), rank_err.into()]))
    }

    /// Waits for output and takes some. Safe to cancel.
    pub async fn pump(&mut self) {
        let readable = async |stream: &Option<(Receiver, _)>| match stream {
            Some((pipe, _)) => drop(pipe.readable().await),
            None => std::future::pending().await,
        };
        let is_unfinished =
            self.streams.iter().flatten().any(|(_, splitter)| splitter.is_unfinished());
        let index = tokio::select! {
            // An unfinished line may be all that a hung rank has to say.
            () = tokio::time::sleep(SHOW_UNFINISHED_AFTER), if is_unfinished => {
                return (0..2).for_each(|index| self.end_line(index, LineSplitter::is_unfinished));
            }
            () = readable(&self.streams[0]) => 0,
            () = readable(&self.streams[1]) => 1,
        };
        self.read(index, Receiver::try_read);
        // A rank that never stops printing must not keep its keeper from an order.
        tokio::task::yield_now().await;
    }

    /// Takes what a rank that has ended left in its pipes.
    pub fn drain(&mut self) {
        const PIPE_CAPACITY: usize = 1 << 20;
        for index in 0..2 {
            // This bypasses the runtime, which may not have noticed yet that there is more.
            let read = |pipe: &Receiver, bytes: &mut [u8]| Ok(rustix::io::read(pipe, bytes)?);
            (0..PIPE_CAPACITY / READ_BYTES).all(|_| self.read(index, read));
            self.end_line(index, |_| true);
        }
    }

    /// Gives the disk a moment to take what has been read.
    pub async fn flush(&mut self) {
        let is_done = self.written.wait_for(|written| *written == self.queued);
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, is_done).await;
    }

    /// Waits until all of the output has been written.
    pub fn close(mut self) {
        self.drain();
        drop(self.to_disk);
        let _ = self.writer_thread.join();
    }

    fn end_line(&mut self, index: usize, is_due: impl Fn(&LineSplitter) -> bool) {
        if let Some((_, splitter)) = self.streams[index].as_mut().filter(|(_, it)| is_due(it)) {
            let rest = splitter.finish();
            self.record(index, rest);
        }
    }

    /// Reads once from a stream, and returns whether that gave any bytes.
    fn read(
        &mut self,
        index: usize,
        read: impl Fn(&Receiver, &mut [u8]) -> io::Result<usize>,
    ) -> bool {
        let Some((pipe, splitter)) = &mut self.streams[index] else { return false };
        let mut bytes = [0; READ_BYTES];
        let (lines, is_open) = match read(pipe, &mut bytes) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return false,
            Ok(0) | Err(_) => (splitter.finish(), false),
            Ok(length) => (splitter.feed(&bytes[..length]), true),
        };
        self.streams[index].take_if(|_| !is_open);
        self.record(index, lines);
        is_open
    }

    fn record(&mut self, index: usize, lines: Vec<OutputLine>) {
        let (mut batch, count) = (String::new(), lines.len());
        if self.dropped > 0 {
            let note = format!("[{} lines were lost: the disk could not keep up]", self.dropped);
            let _ = writeln!(batch, "{}", Line::now(true, false, note));
        }
        for OutputLine { text, is_transient } in lines {
            self.analyzer.look_for_phase(&text);
            if !is_transient {
                self.analyzer.read(&text);
            } else if self.last_redraw.is_none_or(|last| last.elapsed() >= REDRAW_EVERY) {
                self.last_redraw = Some(Instant::now());
            } else {
                continue;
            }
            let _ = writeln!(batch, "{}", Line::now(index == 1, is_transient, text));
        }
        if !batch.is_empty() {
            match self.to_disk.try_send(batch) {
                Ok(()) => (self.queued, self.dropped) = (self.queued + 1, 0),
                Err(_) => self.dropped += count,
            }
        }
    }
}

#[derive(Debug, PartialEq)]
struct OutputLine {
    text: String,
    is_transient: bool,
}

/// Cuts bytes into lines. A carriage return with no line feed after it ends a transient one.
#[derive(Default)]
struct LineSplitter {
    pending: Vec<u8>,
    after_return: bool,
    /// Whether a carriage return has been seen since the last line feed, as in a progress bar.
    is_bar: bool,
}

impl LineSplitter {
    fn feed(&mut self, bytes: &[u8]) -> Vec<OutputLine> {
        let mut lines = Vec::new();
        for &byte in bytes {
            match byte {
                b'\n' => {
                    lines.push(self.cut(false));
                    self.is_bar = false;
                }
                b'\r' => (self.after_return, self.is_bar) = (!self.pending.is_empty(), true),
                _ => {
                    let is_inside_character = byte & 0xc0 == 0x80;
                    let limit = MAX_LINE_BYTES + if is_inside_character { 4 } else { 0 };
                    if self.after_return || self.pending.len() >= limit {
                        lines.push(self.cut(self.after_return));
                    }
                    self.pending.push(byte);
                }
            }
        }
        lines
    }

    fn is_unfinished(&self) -> bool {
        !self.pending.is_empty() && !self.is_bar
    }

    fn finish(&mut self) -> Vec<OutputLine> {
        if self.pending.is_empty() { Vec::new() } else { vec![self.cut(false)] }
    }

    fn cut(&mut self, is_transient: bool) -> OutputLine {
        let text = String::from_utf8_lossy(&self.pending).into_owned();
        self.pending.clear();
        self.after_return = false;
        OutputLine { text, is_transient }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(reads: &[&[u8]]) -> Vec<(String, bool)> {
        let mut splitter = LineSplitter::default();
        let mut lines: Vec<_> = reads.iter().flat_map(|bytes| splitter.feed(bytes)).collect();
        lines.extend(splitter.finish());
        lines.into_iter().map(|line| (line.text, line.is_transient)).collect()
    }

    #[test]
    fn a_progress_bar_is_told_from_windows_line_ends() {
        let lines = split(&[b"one\r", b"\n\r10%\r90", b"%\r100%\n\nlast \xff"]);
        let expected = [
            ("one", false),
            ("10%", true),
            ("90%", true),
            ("100%", false),
            ("", false),
            ("last \u{fffd}", false),
        ];
        assert_eq!(lines, expected.map(|(text, is_transient)| (text.to_owned(), is_transient)));
    }

    #[test]
    fn an_endless_line_is_cut_between_characters() {
        let text = "字".repeat(MAX_LINE_BYTES);
        let lines = split(&[text.as_bytes()]);
        assert!(lines.iter().all(|(line, _)| line.len() <= MAX_LINE_BYTES + 4));
        assert!(lines.into_iter().map(|(line, _)| line).collect::<String>() == text);
    }
}
