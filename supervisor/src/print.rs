//! Words and tables for the terminal.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use ringkeeper_core::Short;
use ringkeeper_proto::operator::Incident;
use serde::Serialize;

/// Ends quietly once the reader has gone, as after `| head`.
pub fn line(text: impl Display) {
    if let Err(error) = writeln!(io::stdout(), "{text}") {
        std::process::exit(i32::from(error.kind() != io::ErrorKind::BrokenPipe));
    }
}

pub fn to_stderr(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

pub fn json(document: &impl Serialize) {
    line(serde_json::to_string_pretty(document).expect("our documents have only text keys"));
}

/// A user's text, unable to move the cursor or start a line.
pub fn plain(text: &str) -> String {
    let escape = |c: char| {
        if c.is_control() && c != '\t' { c.escape_default().to_string() } else { c.into() }
    };
    text.chars().map(escape).collect()
}

pub fn millis(millis: u64) -> Short {
    Short(Duration::from_millis(millis))
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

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

pub fn headline(incident: &Incident) -> String {
    let Incident { id, kind, detected_after_ms, .. } = incident;
    format!("incident {id}, {kind}, seen after {}", millis(*detected_after_ms))
}

/// The evidence and the action, indented.
pub fn story(incident: &Incident) -> String {
    let evidence = incident.evidence.iter().map(|line| format!("  {}\n", plain(line)));
    format!("{}  action: {}", evidence.collect::<String>(), plain(&incident.action))
}
