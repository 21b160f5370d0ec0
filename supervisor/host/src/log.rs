//! Log files: bounded, appended to by one writer at a time, and followed by any number of readers.
//!
//! A line is a time, a tag and the text: `2026-01-01T00:00:00.000Z o hello`. The tag is `o` for
//! standard output and `e` for standard error, in upper case if the next line overdraws this one.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fmt, mem};

/// A log that outgrows this becomes `NAME.old`, in place of the one before.
const LARGEST: u64 = 16 << 20;

const GAP: &str = "[lines are missing here: the log was rotated faster than it was read]";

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

    pub fn parse(line: &str) -> Option<Self> {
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

/// A place between two lines of a log. It holds when the log is rotated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub file: u64,
    pub offset: u64,
}

impl Position {
    fn start_of(file: &File) -> Self {
        // An inode's number is soon used again, so its time of birth goes in too.
        let name = |found: fs::Metadata| {
            let born = found.created().ok().and_then(|at| at.duration_since(UNIX_EPOCH).ok());
            found.ino() ^ born.map_or(0, |born| born.as_nanos() as u64)
        };
        Self { file: file.metadata().map_or(0, name), offset: 0 }
    }
}

/// How far each log of a run has been read, by who wrote it.
pub type Bookmark = BTreeMap<String, Position>;

/// Reads a log from its oldest line. Having run out, it yields again once more has been written.
#[derive(Debug)]
pub struct Reader {
    path: PathBuf,
    file: Option<BufReader<File>>,
    /// After the last whole line.
    position: Position,
    partial: Vec<u8>,
}

impl Reader {
    pub fn new(path: PathBuf) -> Self {
        let file = File::open(old(&path)).ok();
        let position = file.as_ref().map(Position::start_of).unwrap_or_default();
        Self { path, file: file.map(BufReader::new), position, partial: Vec::new() }
    }

    /// From the oldest line, if that place has been rotated away.
    fn resume(path: PathBuf, position: Position) -> Self {
        // In this order, a rotation between the two cannot hide the file.
        let found = [path.clone(), old(&path)].into_iter().find_map(|path| {
            let mut file = File::open(path).ok()?;
            file.seek(SeekFrom::Start(position.offset)).ok()?;
            (Position::start_of(&file).file == position.file).then_some(file)
        });
        match found {
            Some(file) => {
                Self { path, file: Some(BufReader::new(file)), position, partial: Vec::new() }
            }
            None => Self::new(path),
        }
    }

    fn read_line(&mut self) -> Option<Vec<u8>> {
        self.file.as_mut()?.read_until(b'\n', &mut self.partial).ok()?;
        self.partial.pop_if(|last| *last == b'\n')?;
        self.position.offset += self.partial.len() as u64 + 1;
        Some(mem::take(&mut self.partial))
    }

    fn successor(&self) -> Option<File> {
        File::open(&self.path).ok().filter(|it| Position::start_of(it).file != self.position.file)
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
                let is_ours = |older: File| Position::start_of(&older).file == self.position.file;
                let has_gap =
                    self.file.is_some() && !File::open(old(&self.path)).is_ok_and(is_ours);
                self.position = Position::start_of(&successor);
                self.file = Some(BufReader::new(successor));
                self.partial.clear();
                if has_gap {
                    return Some(Line::now(true, false, GAP.into()));
                }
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
    bookmark: Bookmark,
}

impl RunReader {
    pub fn new(folder: PathBuf) -> Self {
        Self::resume(folder, Bookmark::new())
    }

    pub fn resume(folder: PathBuf, bookmark: Bookmark) -> Self {
        Self { folder, logs: BTreeMap::new(), bookmark }
    }

    /// Yields only what is written from now on.
    pub fn from_end(folder: PathBuf) -> Self {
        let end = |(source, path)| {
            let file = File::open(path).ok()?;
            let offset = file.metadata().ok()?.len();
            Some((source, Position { offset, ..Position::start_of(&file) }))
        };
        let bookmark = logs_in(&folder).filter_map(end).collect();
        Self::resume(folder, bookmark)
    }

    /// After the last line that was yielded.
    pub fn bookmark(self) -> Bookmark {
        self.bookmark
    }

    fn look_again(&mut self) {
        for (source, path) in logs_in(&self.folder) {
            let position = *self.bookmark.entry(source.clone()).or_default();
            self.logs.entry(source).or_insert_with(|| (Reader::resume(path, position), None));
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
        *self.bookmark.get_mut(source)? = reader.position;
        Some((source.clone(), mem::replace(ahead, reader.next())?))
    }
}

/// Each with who writes it.
fn logs_in(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| {
        Some((
            entry.file_name().to_str()?.strip_suffix(".log")?.replacen('-', " ", 1),
            entry.path(),
        ))
    })
}

fn old(path: &Path) -> PathBuf {
    path.with_added_extension("old")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_falls_a_whole_log_behind_is_told() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("rank-0.log");
        let (mut writer, mut reader) = (Writer::new(path.clone()), Reader::new(path));
        let line = format!("{}\n", Line::now(false, false, "x".repeat(1 << 20)));
        writer.write_all(line.as_bytes()).unwrap();
        assert!(reader.next().is_some());
        (0..40).for_each(|_| writer.write_all(line.as_bytes()).unwrap());
        assert_eq!(reader.filter(|line| line.text == GAP).count(), 1);
    }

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

    #[test]
    fn a_bookmark_holds_across_rotations() {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = Writer::new(folder.path().join("rank-0.log"));
        let mut write = |n: u32| {
            let line = Line::now(false, false, format!("{n:2} {}", "x".repeat(1 << 20)));
            writer.write_all(format!("{line}\n").as_bytes()).unwrap();
        };
        write(99);
        let mut bookmark = RunReader::from_end(folder.path().into()).bookmark();
        write(0);
        // The reader stays a line behind, so that it always has one read ahead.
        for n in 0..40 {
            write(n + 1);
            let mut reader = RunReader::resume(folder.path().into(), bookmark);
            assert_eq!(reader.next().unwrap().1.text[..2], format!("{n:2}"));
            bookmark = reader.bookmark();
        }
    }
}
