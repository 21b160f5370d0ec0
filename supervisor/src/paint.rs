//! What depends on where standard output goes: colour, and whether anyone still reads it.

use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::sync::LazyLock;

use ringkeeper_host::log::uncoloured;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Colour is for a terminal only, and then unless `NO_COLOR` is set.
static IS_WANTED: LazyLock<bool> = LazyLock::new(|| {
    let variable = |name| std::env::var_os(name).unwrap_or_default();
    io::stdout().is_terminal() && variable("NO_COLOR").is_empty() && variable("TERM") != "dumb"
});

/// Each is its ANSI code.
#[derive(Clone, Copy)]
pub enum Colour {
    Bold = 1,
    Faint = 2,
    Red = 31,
    Green = 32,
    Yellow = 33,
    Blue = 34,
    Magenta = 35,
    Cyan = 36,
}

impl Colour {
    pub fn on(self, text: impl Display) -> String {
        if *IS_WANTED { format!("\x1b[{}m{text}\x1b[0m", self as u8) } else { text.to_string() }
    }
}

/// What a rank printed, with its own colours if ours are shown.
pub fn output(text: &str) -> String {
    if *IS_WANTED { text.into() } else { uncoloured(text) }
}

/// The state of a job, a rank or a node.
pub fn state(state: &str) -> String {
    let colour = match state {
        "running" | "succeeded" | "ready" => Colour::Green,
        "failed" | "lost" | "quarantined" | "silent" | "exited" | "late" => Colour::Red,
        "stopped" | "spare" | "drained" => Colour::Faint,
        _ => Colour::Yellow,
    };
    colour.on(state)
}

/// So that a command which follows ends after `| head`, even if it has nothing more to write.
pub fn is_reader_gone() -> bool {
    let stdout = io::stdout();
    let mut watched = [PollFd::new(&stdout, PollFlags::empty())];
    poll(&mut watched, Some(&Timespec::default())).is_ok_and(|troubled| troubled > 0)
}
