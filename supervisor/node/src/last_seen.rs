//! Keeps on disk when the node last had live ranks. After a power cut nothing else can say when
//! they were lost, and so how long their job was out.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use crate::background_read::Background;

/// The file whose modification time is the record. It exists only while there are ranks.
const FILE: &str = "last-seen";
const WRITE_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct LastSeen {
    file: PathBuf,
    /// What the previous daemon recorded.
    inherited: Option<SystemTime>,
    /// When this daemon last wrote the file. `None` while there is no file.
    written: Option<Instant>,
    write: Background<io::Result<()>>,
}

impl LastSeen {
    pub fn load(node_folder: &Path) -> Self {
        let file = node_folder.join(FILE);
        let inherited = fs::metadata(&file).and_then(|it| it.modified()).ok();
        let written = inherited.map(|_| Instant::now());
        Self { file, inherited, written, write: Background::default() }
    }

    /// The time since the previous daemon last saw a live rank, if it ended with one.
    pub fn inherited_age(&self) -> Option<Duration> {
        self.inherited?.elapsed().ok()
    }

    /// Brings the file up to date, on another thread. If that fails, only a record is less exact.
    pub fn update(&mut self, has_ranks: bool) {
        self.write.take();
        let is_due = self.written.map_or(has_ranks, |at| at.elapsed() >= WRITE_INTERVAL);
        if is_due && self.write.is_idle() {
            self.written = has_ranks.then(Instant::now);
            let file = self.file.clone();
            self.write.start(move || match has_ranks {
                true => File::create(file)?.set_modified(SystemTime::now()),
                false => fs::remove_file(file),
            });
        }
    }
}
