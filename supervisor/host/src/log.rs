//! Log files: bounded, appended to by one writer at a time, and followed by any number of readers.
//!
//! A line is a time, a tag and the text: `2026-01-01T00:00:00.000Z o hello`. The tag is `o` for
//! standard output and `e` for standard error, in upper case if the next line overdraws this one.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fmt, mem};

/// A log that outgrows this becomes `NAME.old`, in place of the one before.
const LARGEST: u64 = 16 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    /// RFC 3339 with milliseconds, which sorts as text.
    pub time: String,
    pub is_stderr: bool,
    /// It ended in a carriage return, as the states of a progress bar do.
    pub is_transient: bool,
    pub text: String,
}

impl Line {
    pub fn now(is_stderr: bool, is_transient: bool, text: String) -> Self {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        Self { time, is_stderr, is_transient, text }
    }

    fn parse(line: &str) -> Option<Self> {
        let (time, rest) = line.split_once(' ')?;
        let (tag, text) = rest.split_once(' ')?;
        let (is_stderr, is_transient) = (matches!(tag, "e" | "E"), matches!(tag, "O" | "E"));
        Some(Self { time: time.into(), is_stderr, is_transient, text: text.into() })
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tag = if self.is_stderr { 'e' } else { 'o' };
        let tag = if self.is_transient { tag.to_ascii_uppercase() } else { tag };
        write!(f, "{} {tag} {}", self.time, self.text)
    }
}

/// Appends to a log, and rotates it.
#[derive(Debug)]
pub struct Writer {
    path: PathBuf,
    open: Option<(File, u64)>,
}

impl Writer {
    pub fn new(path: PathBuf) -> Self {
        Self { path, open: None }
    }

    fn reopen(&self) -> io::Result<(File, u64)> {
        if fs::metadata(&self.path).is_ok_and(|found| found.len() >= LARGEST) {
            fs::rename(&self.path, old(&self.path))?;
        }
        self.path.parent().map(fs::create_dir_all).transpose()?;
        let file = File::options().create(true).append(true).open(&self.path)?;
        let length = file.metadata()?.len();
        Ok((file, length))
    }
}

impl Write for Writer {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        let open = self.open.take().filter(|(_, length)| *length < LARGEST);
        let (mut file, length) = open.map_or_else(|| self.reopen(), Ok)?;
        file.write_all(lines)?;
        self.open = Some((file, length + lines.len() as u64));
        Ok(lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads a log from its oldest line. Having run out, it yields again once more has been written.
#[derive(Debug)]
pub struct Reader {
    path: PathBuf,
    file: Option<BufReader<File>>,
    partial: Vec<u8>,
}

impl Reader {
    pub fn new(path: PathBuf) -> Self {
        let file = File::open(old(&path)).ok().map(BufReader::new);
        Self { path, file, partial: Vec::new() }
    }

    fn read_line(&mut self) -> Option<Vec<u8>> {
        self.file.as_mut()?.read_until(b'\n', &mut self.partial).ok()?;
        self.partial.pop_if(|last| *last == b'\n').map(|_| mem::take(&mut self.partial))
    }

    fn successor(&self) -> Option<File> {
        let inode = |file: &File| file.metadata().ok().map(|found| found.ino());
        let present = self.file.as_ref().and_then(|file| inode(file.get_ref()));
        File::open(&self.path).ok().filter(|file| inode(file) != present)
    }
}

impl Iterator for Reader {
    type Item = Line;

    fn next(&mut self) -> Option<Line> {
        loop {
            if let Some(bytes) = self.read_line() {
                match Line::parse(&String::from_utf8_lossy(&bytes)) {
                    Some(line) => return Some(line),
                    None => continue,
                }
            }
            let successor = self.successor()?;
            // Lines may have been added between our last read and the rotation.
            if self.file.as_mut().is_none_or(|file| file.fill_buf().is_ok_and(<[u8]>::is_empty)) {
                self.file = Some(BufReader::new(successor));
                self.partial.clear();
            }
        }
    }
}

/// Reads all the logs of a run in the order of time, each line with who wrote it, such as
/// "rank 0". Like [`Reader`], it yields again once there is more.
#[derive(Debug)]
pub struct RunReader {
    folder: PathBuf,
    /// Each log, with a line read ahead.
    logs: BTreeMap<String, (Reader, Option<Line>)>,
}

impl RunReader {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, logs: BTreeMap::new() }
    }

    fn look_again(&mut self) {
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            if let Some(name) = entry.file_name().to_string_lossy().strip_suffix(".log") {
                let source = name.replacen('-', " ", 1);
                self.logs.entry(source).or_insert_with(|| (Reader::new(entry.path()), None));
            }
        }
        self.logs.values_mut().for_each(|(reader, ahead)| *ahead = reader.next());
    }
}

impl Iterator for RunReader {
    type Item = (String, Line);

    fn next(&mut self) -> Option<Self::Item> {
        if self.logs.values().all(|(_, ahead)| ahead.is_none()) {
            self.look_again();
        }
        let waiting = self.logs.iter_mut().filter(|(_, (_, ahead))| ahead.is_some());
        let time = |ahead: &Option<Line>| ahead.as_ref().map(|line| line.time.clone());
        let (source, (reader, ahead)) = waiting.min_by_key(|(_, (_, ahead))| time(ahead))?;
        Some((source.clone(), mem::replace(ahead, reader.next())?))
    }
}

fn old(path: &Path) -> PathBuf {
    path.with_added_extension("old")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_follower_misses_nothing_across_rotations_and_the_log_stays_bounded() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("7/rank-0.log");
        let (mut writer, mut reader) = (Writer::new(path.clone()), Reader::new(path.clone()));
        assert_eq!(reader.next(), None);

        for n in 0..50 {
            let line = Line::now(n % 2 == 0, n % 3 == 0, format!("{n} {}", "x".repeat(1 << 20)));
            writer.write_all(format!("{line}\n").as_bytes()).unwrap();
            assert!(reader.next() == Some(line) && reader.next().is_none(), "at line {n}");
        }
        let kept: Vec<_> =
            Reader::new(path).map(|line| line.text[..2].parse::<u32>().unwrap()).collect();
        assert_eq!(kept, (32..50).collect::<Vec<_>>());
    }
}
