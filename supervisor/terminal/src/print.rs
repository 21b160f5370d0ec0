//! Words and tables for the terminal.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use ringkeeper_core::Short;
use ringkeeper_proto::operator::{Incident, PhaseTime};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;

/// Prints a line. The process exits quietly once the reader has gone, as after `| head`.
pub fn line(text: impl Display) {
    if let Err(error) = writeln!(io::stdout(), "{text}") {
        std::process::exit(i32::from(error.kind() != io::ErrorKind::BrokenPipe));
    }
}

/// Prints a line to standard error, and ignores a failure to do so.
pub fn to_stderr(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Prints our own words, marked so that they stand out from a job's output.
pub fn announce(text: &str) {
    to_stderr(format_args!("ringkeeper: {text}"));
}

/// Whether nobody reads standard output any more. A command that follows something asks this, so
/// that it ends after `| head` even if it has nothing more to write.
pub fn is_reader_gone() -> bool {
    let stdout = io::stdout();
    let mut watched = [PollFd::new(&stdout, PollFlags::empty())];
    poll(&mut watched, Some(&Timespec::default())).is_ok_and(|failed| failed > 0)
}

/// Prints one JSON document.
pub fn json(document: &impl Serialize) {
    line(serde_json::to_string_pretty(document).expect("our documents have only text keys"));
}

/// Escapes a user's text, so that it cannot move the cursor or start a line.
pub fn plain(text: &str) -> String {
    let escape = |c: char| {
        if c.is_control() && c != '\t' { c.escape_default().to_string() } else { c.into() }
    };
    text.chars().map(escape).collect()
}

/// Shows milliseconds in a fitting unit.
pub fn millis(millis: u64) -> Short {
    Short(Duration::from_millis(millis))
}

/// Shows a value, or a dash if there is none.
pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// Prints an indented table with aligned columns.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    for row in &rows {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("  {cell:width$}"));
        line(cells.collect::<String>().trim_end());
    }
}

/// The phases of a start, each with its time.
pub fn phases(phases: &[PhaseTime]) -> String {
    let describe = |it: &PhaseTime| format!("{} {}", plain(&it.name), millis(it.ms));
    phases.iter().map(describe).collect::<Vec<_>>().join(", ")
}

/// An incident in one line.
pub fn headline(incident: &Incident) -> String {
    let Incident { id, kind, detected_after_ms, .. } = incident;
    format!("incident {id}, {kind}, seen after {}", millis(*detected_after_ms))
}

/// An incident's evidence and action, indented.
pub fn details(incident: &Incident) -> String {
    let evidence = incident.evidence.iter().map(|line| format!("  {}\n", plain(line)));
    format!("{}  action: {}", evidence.collect::<String>(), plain(&incident.action))
}
