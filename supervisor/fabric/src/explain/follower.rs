//! Reads one rank's output as it is written, and keeps what would explain the rank's failure.
//!
//! An engine prints its root error long before it exits, and hundreds of lines of shutdown after
//! it. So nothing here depends on the last lines, and nothing grows with the length of the output.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::evidence::Evidence;
use super::line::{Line, word};
use super::phrase_matcher::PhraseMatcher;
use super::{Finding, clean, judge, phrases, scan};

/// An error that comes this long after the one before has nothing to do with it.
const MAX_GAP: Duration = Duration::from_secs(30);
/// What an error brings about in its own rank shows within this time.
const CONSEQUENCE_WINDOW: Duration = Duration::from_secs(2);
/// How long an API server may go on printing statistics and status codes after its engine died.
const LATE_PROGRESS: Duration = Duration::from_secs(10);
const MAX_ERRORS: usize = 3;
const MAX_ERROR_BYTES: usize = 600;
/// How much of a line is read. A longer line is data, in which the rules have nothing to find.
const MAX_LINE_BYTES: usize = 5 << 10;

/// What a phrase in a rank's output tells the follower.
#[derive(Clone, Copy)]
enum Sign {
    Exception,
    /// A runtime, a parser of arguments or llama.cpp states why it is ending its process.
    Crash,
    /// An engine's process is about to print a traceback.
    Traceback {
        is_fatal: bool,
    },
    /// An engine's launcher has noticed that one of its children is dead.
    DeadChild,
    LostPeer,
    /// SGLang ends its children, and mostly itself, with SIGKILL.
    TreeKill,
    RendezvousFile,
}

static SIGNS: LazyLock<PhraseMatcher<Sign>> = LazyLock::new(|| {
    let signs: [(Sign, &[&str]); _] = [
        (Sign::Exception, &["Error", "Exception"]),
        (Sign::Crash, phrases::CRASH),
        (Sign::Traceback { is_fatal: false }, phrases::WORKER_TRACEBACK),
        (Sign::Traceback { is_fatal: true }, phrases::FATAL_TRACEBACK),
        (Sign::DeadChild, phrases::DEAD_CHILD),
        (Sign::LostPeer, phrases::LOST_PEER),
        (Sign::TreeKill, &["kill_process_tree called: "]),
        (Sign::RendezvousFile, &["distributed_init_method=file://"]),
    ];
    PhraseMatcher::new(
        signs.into_iter().flat_map(|(sign, all)| all.iter().map(move |&it| (it, sign))),
    )
});

/// Follows the output of one rank.
pub struct Follower {
    evidence: Evidence,
    lines: u64,
    trouble: Option<Trouble>,
    tree_kill: Option<TreeKill>,
    rendezvous_file: Option<String>,
}

/// The latest series of errors after which the rank has shown no progress.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Trouble {
    /// The root error, and then a few that do more than pass it on.
    pub errors: Vec<String>,
    /// The number of the line that holds the root error, from 1.
    pub root_line: Option<u64>,
    /// When the first of the errors was read.
    pub began: Instant,
    /// When the last of them was read.
    pub latest: Instant,
    /// Whether an engine has said that it cannot go on.
    pub is_fatal: bool,
    /// The engine's process that printed the root error, by the pid that it sees itself as.
    pub raiser: Option<u32>,
    /// Where the root error came from.
    pub origin: Origin,
}

/// Where a root error came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The rank itself: the error says nothing of peers, timeouts or other processes.
    Own,
    /// A peer hung up.
    Peer,
    /// A child died without being asked to.
    Child,
    /// The error only passes on another, or no root error has been read yet.
    Unknown,
}

/// SGLang's announcement that it is killing its own processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TreeKill {
    /// When the announcement was read.
    pub at: Instant,
    /// Whether the announcing process kills itself too.
    pub includes_itself: bool,
}

impl Default for Follower {
    fn default() -> Self {
        let mut evidence = Evidence::default();
        evidence.begin_file("");
        Self { evidence, lines: 0, trouble: None, tree_kill: None, rendezvous_file: None }
    }
}

impl Follower {
    /// Takes the next line. Returns whether it holds a new root error.
    pub fn read(&mut self, now: Instant, text: &str) -> bool {
        let text = &*clean::line(&text[..text.floor_char_boundary(MAX_LINE_BYTES)]);
        self.lines += 1;
        let number = self.lines;
        scan::scan_line(number, text, &mut self.evidence);
        if self.evidence.part().progress == number {
            self.trouble.take_if(|it| !it.is_fatal || now - it.latest > LATE_PROGRESS);
            self.tree_kill.take_if(|it| now - it.at > LATE_PROGRESS);
        }
        SIGNS.find(text.as_bytes(), 0..text.len(), |phrase, sign| {
            self.record(now, sign, &Line::new(number, text, phrase));
        });
        self.trouble.as_ref().is_some_and(|it| it.root_line == Some(number))
    }

    /// The errors that the rank has not visibly recovered from.
    pub fn trouble(&self) -> Option<&Trouble> {
        self.trouble.as_ref()
    }

    /// SGLang's announcement of a shutdown, unless it has made progress well after that.
    pub fn tree_kill(&self) -> Option<TreeKill> {
        self.tree_kill
    }

    /// The path of the file through which vLLM's workers have found each other.
    pub fn rendezvous_file(&self) -> Option<&str> {
        self.rendezvous_file.as_deref()
    }

    /// What [`super::annotate`] would make of all the lines so far.
    pub fn findings(&self) -> Vec<Finding> {
        super::annotations(judge::judge(self.evidence.clone()))
    }

    fn record(&mut self, now: Instant, sign: Sign, line: &Line) {
        let is_fresh = |it: &Trouble| now - it.began <= CONSEQUENCE_WINDOW;
        match sign {
            Sign::Exception => {
                if let Some(message) = exception(line) {
                    self.continue_if(now, |_| true).add_error(line, message);
                }
            }
            Sign::Crash => {
                self.continue_if(now, is_fresh).add_error(line, &line.text[line.before.len()..]);
            }
            Sign::Traceback { is_fatal } => {
                let trouble = self.continue_if(now, |it| it.raiser.is_some() && is_fresh(it));
                if !trouble.is_fatal && trouble.raiser.is_none() {
                    trouble.raiser = writer(line);
                }
                trouble.is_fatal |= is_fatal;
            }
            Sign::DeadChild => {
                let trouble = self.continue_if(now, is_fresh);
                // The child's own error says more than this line, but a sibling's complaint about
                // the child says less.
                if !trouble.is_fatal && trouble.origin != Origin::Own {
                    *trouble = Trouble::new(now);
                    trouble.set_root(line, Origin::Child);
                }
                trouble.is_fatal = true;
            }
            Sign::LostPeer => {
                let trouble = self.continue_if(now, |it| it.origin != Origin::Own || is_fresh(it));
                if trouble.origin == Origin::Unknown {
                    trouble.set_root(line, Origin::Peer);
                }
            }
            Sign::TreeKill => {
                // A program may end a server that it has started by the same call.
                let (target, caller) =
                    (line.number_after("parent_pid="), line.number_after(" pid="));
                let is_own_tree = target.is_some_and(|pid: u32| Some(pid) == caller);
                let includes_itself = is_own_tree && line.has("include_parent=True");
                self.tree_kill = Some(TreeKill { at: now, includes_itself });
            }
            Sign::RendezvousFile => {
                let path = line.after.split_once(" backend=").map(|(path, _)| path.into());
                self.rendezvous_file = self.rendezvous_file.take().or(path);
            }
        }
    }

    /// Returns the present trouble if it is fatal, or recent and `is_related`. Otherwise begins a
    /// new one.
    fn continue_if(&mut self, now: Instant, is_related: impl Fn(&Trouble) -> bool) -> &mut Trouble {
        self.trouble.take_if(|it| !it.is_fatal && (now - it.latest > MAX_GAP || !is_related(it)));
        let trouble = self.trouble.get_or_insert_with(|| Trouble::new(now));
        trouble.latest = now;
        trouble
    }
}

impl Trouble {
    fn new(now: Instant) -> Self {
        Self {
            errors: Vec::new(),
            root_line: None,
            began: now,
            latest: now,
            is_fatal: false,
            raiser: None,
            origin: Origin::Unknown,
        }
    }

    fn set_root(&mut self, line: &Line, origin: Origin) {
        (self.errors, self.root_line, self.origin) = (vec![quote(line)], Some(line.number), origin);
    }

    fn add_error(&mut self, line: &Line, message: &str) {
        let is_own = !phrases::is_relayed(message);
        if self.errors.is_empty() {
            // The lines of an engine's processes are interleaved.
            if self.raiser.zip(writer(line)).is_none_or(|(raiser, writer)| raiser == writer) {
                self.set_root(line, if is_own { Origin::Own } else { Origin::Unknown });
            }
        } else if is_own && !self.errors.iter().any(|known| known.contains(message.trim())) {
            self.errors.truncate(MAX_ERRORS - 1);
            self.errors.push(quote(line));
        }
    }
}

/// The exception that a line states, from its class on. Tracebacks also quote code that names one.
fn exception<'a>(line: &Line<'a>) -> Option<&'a str> {
    let (start, class) = line.before.rsplit_once(' ').unwrap_or(("", line.before));
    let is_stated = line.after.starts_with(": ") || line.after.is_empty() && !class.is_empty();
    let is_code = start.ends_with("raise") || start.ends_with("except");
    let is_class = word(class) == class.trim_end_matches('.');
    (is_stated && is_class && !is_code && !line.has_any(&["Warning", "WARNING"]))
        .then(|| &line.text[line.before.len() - class.len()..])
}

/// The pid of a line's writer. vLLM starts a line with `(Worker_TP1 pid=9)`, and SGLang with
/// `[2026-01-01 12:00:00 TP1 PID9]`.
fn writer(line: &Line) -> Option<u32> {
    line.prefix()
        .pid
        .or_else(|| line.before.split_once("] ")?.0.rsplit_once(" PID")?.1.parse().ok())
}

fn quote(line: &Line) -> String {
    line.text[..line.text.floor_char_boundary(MAX_ERROR_BYTES)].trim().into()
}
