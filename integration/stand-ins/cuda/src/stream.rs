//! A thread that does its work in order, some time after it was asked to.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread;

type Work = Box<dyn FnOnce() + Send>;

pub struct Stream {
    queue: mpsc::Sender<Work>,
    unfinished: Arc<AtomicUsize>,
}

impl Stream {
    pub fn new() -> Self {
        let (queue, queued) = mpsc::channel::<Work>();
        let unfinished = Arc::new(AtomicUsize::new(0));
        let left = unfinished.clone();
        thread::spawn(move || {
            for work in queued {
                work();
                left.fetch_sub(1, SeqCst);
            }
        });
        Self { queue, unfinished }
    }

    pub fn enqueue(&self, work: impl FnOnce() + Send + 'static) {
        self.unfinished.fetch_add(1, SeqCst);
        self.queue.send(Box::new(work)).expect("the stream's thread lives");
    }

    pub fn is_idle(&self) -> bool {
        self.unfinished.load(SeqCst) == 0
    }

    /// As on a GPU, this lasts for ever behind a kernel that hangs.
    pub fn synchronize(&self) {
        if !self.is_idle() {
            let (reached, wait) = mpsc::channel::<()>();
            self.enqueue(move || drop(reached));
            let _ = wait.recv();
        }
    }
}
