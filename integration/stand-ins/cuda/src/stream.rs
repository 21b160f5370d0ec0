//! A thread that does its work in order, some time after it was asked to, and the graphs that are
//! captured from it.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

type Work = Arc<dyn Fn() + Send + Sync>;

pub struct Stream {
    queue: mpsc::Sender<Work>,
    unfinished: Arc<AtomicUsize>,
    capture: Mutex<Option<Graph>>,
}

#[derive(Clone, Default)]
pub struct Graph {
    /// Nodes that depend on nothing in the stream, and so run as soon as the graph starts.
    side_branch: Vec<Work>,
    nodes: Vec<Work>,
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
        Self { queue, unfinished, capture: Mutex::new(None) }
    }

    pub fn enqueue(&self, work: impl Fn() + Send + Sync + 'static) {
        if let Some(graph) = self.capture.lock().unwrap().as_mut() {
            return graph.nodes.push(Arc::new(work));
        }
        self.unfinished.fetch_add(1, SeqCst);
        self.queue.send(Arc::new(work)).expect("the stream's thread lives");
    }

    pub fn is_idle(&self) -> bool {
        assert!(!self.is_capturing(), "a stream was queried or synchronized during a capture");
        self.unfinished.load(SeqCst) == 0
    }

    /// As on a GPU, this lasts for ever behind a kernel that hangs.
    pub fn synchronize(&self) {
        if !self.is_idle() {
            let (reached, wait) = mpsc::channel();
            self.enqueue(move || _ = reached.send(()));
            let _ = wait.recv();
        }
    }

    pub fn is_capturing(&self) -> bool {
        self.capture.lock().unwrap().is_some()
    }

    pub fn begin_capture(&self) {
        let earlier = self.capture.lock().unwrap().replace(Graph::default());
        assert!(earlier.is_none(), "a capture was begun twice");
    }

    pub fn capture_on_side_branch(&self, work: impl Fn() + Send + Sync + 'static) {
        self.capture.lock().unwrap().as_mut().expect("a capture").side_branch.push(Arc::new(work));
    }

    pub fn end_capture(&self) -> Graph {
        self.capture.lock().unwrap().take().expect("a capture to end")
    }

    pub fn launch(&self, graph: Graph) {
        self.enqueue(move || graph.side_branch.iter().chain(&graph.nodes).for_each(|node| node()));
    }
}
