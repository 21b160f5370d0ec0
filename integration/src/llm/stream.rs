//! A streamed completion, read on a thread of its own so that arrival times are true.

use std::io::{BufRead, BufReader};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{slice, thread};

use serde_json::Value;

use crate::wait_for;

/// An open stream. Dropping it closes the connection.
pub struct Stream {
    socket: TcpStream,
    received: Arc<Mutex<Received>>,
}

#[derive(Default, Debug)]
struct Received {
    text: String,
    /// When each piece of text came. A keep-alive is none.
    arrivals: Vec<Instant>,
    events: usize,
    /// The last event, or why there are no more.
    end: Option<String>,
}

impl Stream {
    pub(super) fn read(events: BufReader<TcpStream>) -> Self {
        let socket = events.get_ref().try_clone().expect("a descriptor");
        let received = Arc::new(Mutex::new(Received::default()));
        let shared = received.clone();
        thread::spawn(move || {
            let mut end = "the connection ended".to_owned();
            for line in events.lines().map_while(Result::ok) {
                let Some(data) = line.strip_prefix("data: ") else { continue };
                let event: Value = serde_json::from_str(data).unwrap_or_default();
                let Some(text) = event["choices"][0]["text"].as_str() else {
                    end = data.to_owned();
                    break;
                };
                let mut received = shared.lock().expect("no reader panics");
                received.text.push_str(text);
                received.arrivals.extend((!text.is_empty()).then(Instant::now));
                received.events += 1;
            }
            shared.lock().expect("no reader panics").end = Some(end);
        });
        Self { socket, received }
    }

    pub fn text(&self) -> String {
        self.received().text.clone()
    }

    /// Waits for `count` more pieces than there are now.
    #[track_caller]
    pub fn await_more(&self, count: usize) {
        Self::await_more_of_each(slice::from_ref(self), count);
    }

    /// Waits until each stream has `count` more pieces than it had when this was called.
    #[track_caller]
    pub fn await_more_of_each(streams: &[Self], count: usize) {
        let so_far: Vec<_> = streams.iter().map(|it| it.received().arrivals.len()).collect();
        for (stream, so_far) in streams.iter().zip(so_far) {
            stream.await_while_open(|received| received.arrivals.len() >= so_far + count);
        }
    }

    /// Waits for the first `bytes` of the text, and returns them.
    #[track_caller]
    pub fn await_text(&self, bytes: usize) -> String {
        self.await_while_open(|received| received.text.len() >= bytes);
        String::from_utf8_lossy(&self.text().as_bytes()[..bytes]).into_owned()
    }

    /// Waits for the stream to end with `[DONE]`, and returns its whole text.
    #[track_caller]
    pub fn await_end(&self) -> String {
        self.await_while_open(|received| received.end.is_some());
        assert_eq!(self.received().end.as_deref(), Some("[DONE]"));
        self.text()
    }

    /// The longest wait for a piece, among those that arrived after `since`.
    pub fn longest_pause(&self, since: Instant) -> Duration {
        let received = self.received();
        let pairs = received.arrivals.windows(2).filter(|pair| pair[1] > since);
        pairs.map(|pair| pair[1] - pair[0]).max().unwrap_or_default()
    }

    /// Waits until `is_enough`. The timeout applies to each event, so a slow machine fails no test.
    #[track_caller]
    fn await_while_open(&self, is_enough: impl Fn(&Received) -> bool) {
        let progress = |received: &Received| (received.events, received.end.is_some());
        loop {
            let received = self.received();
            if is_enough(&received) {
                return;
            }
            assert!(received.end.is_none(), "it ended: {:?}", received.end);
            let before = progress(&received);
            drop(received);
            wait_for("the stream to go on", || (progress(&self.received()) > before).then_some(()));
        }
    }

    fn received(&self) -> MutexGuard<'_, Received> {
        self.received.lock().expect("no reader panics")
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}
