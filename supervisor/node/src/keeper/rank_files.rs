//! The files through which a rank reports to its node: the counter page, and its notes.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use ringkeeper_proto::env;

use super::protocol::{LaunchSpec, State};

/// The file beside a rank's notes in which the Python hook logs a server's imports.
pub(crate) const IMPORT_LOG: &str = "imports.jsonl";
/// The name of both the notes and their folder.
const NOTES: &str = "notes";
const MAX_IMPORT_LOG_BYTES: u64 = 16 << 20;

pub(super) struct RankFiles {
    /// The counter page of a rank outside a container. It lives as long as this descriptor.
    anonymous_page: OwnedFd,
    /// The counter page of a rank in a container.
    named_page: Option<PathBuf>,
    /// The folder of the notes.
    notes: Option<PathBuf>,
    scratch: Option<PathBuf>,
}

impl RankFiles {
    pub fn new() -> io::Result<Self> {
        let anonymous_page = ringkeeper_page::create()?;
        Ok(Self { anonymous_page, named_page: None, notes: None, scratch: None })
    }

    /// Creates the files of a process that is about to start. A spare keeps them when it is woken.
    pub fn create(&mut self, spec: &LaunchSpec) {
        self.clear();
        self.scratch.clone_from(&spec.scratch);
        // The parent folders are private, so these modes open the files only to a container's user.
        let share = |path: &PathBuf, mode| fs::set_permissions(path, Permissions::from_mode(mode));
        let notes = self.scratch.as_ref().map(|scratch| scratch.join(NOTES));
        self.notes = notes.filter(|it| fs::create_dir_all(it).and(share(it, 0o777)).is_ok());
        let page = spec.container.as_ref().and(self.scratch.as_ref()).map(|it| it.join("page"));
        self.named_page =
            page.filter(|it| ringkeeper_page::create_at(it).and(share(it, 0o666)).is_ok());

        if let (Some(log), Some(notes)) = (&spec.import_log, &self.notes) {
            // A spare without its log exits, and then the restart is cold.
            let (copy, lines) = (notes.join(IMPORT_LOG), read_shared(log, MAX_IMPORT_LOG_BYTES));
            let _ = lines.and_then(|it| fs::write(&copy, it)).and_then(|()| share(&copy, 0o666));
        }
    }

    /// Gives the files' paths to the rank in `spec`, and to the node in `state`.
    pub fn expose(&self, spec: &mut LaunchSpec, state: &mut State) {
        state.notes = self.notes.as_ref().map(|folder| folder.join(NOTES));
        state.ras = spec.env.get(env::RAS).and_then(|address| address.parse().ok());
        if let Some(container) = &mut spec.container {
            state.page.clone_from(&self.named_page);
            container.mount_rank_files(state.page.as_deref(), self.notes.as_deref());
        } else {
            let (keeper, page) = (state.keeper, self.anonymous_page.as_raw_fd());
            state.page = Some(format!("/proc/{keeper}/fd/{page}").into());
            for (name, path) in [(env::PAGE, &state.page), (env::NOTES, &state.notes)] {
                spec.env.extend(path.as_ref().map(|it| (name.into(), it.display().to_string())));
            }
        }
    }

    fn clear(&mut self) {
        let _ = self.scratch.take().map(fs::remove_dir_all);
    }
}

impl Drop for RankFiles {
    fn drop(&mut self) {
        self.clear();
    }
}

/// The path of the notes of the launch that has this scratch folder.
pub(crate) fn notes_file(scratch: &Path) -> PathBuf {
    scratch.join(NOTES).join(NOTES)
}

/// Reads the start of a file that a rank has written. A container must not make us follow a link
/// out of it, or wait on a pipe.
pub(crate) fn read_shared(path: &Path, max_bytes: u64) -> io::Result<Vec<u8>> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let mut bytes = Vec::new();
    File::options()
        .read(true)
        .custom_flags(flags)
        .open(path)?
        .take(max_bytes)
        .read_to_end(&mut bytes)?;
    Ok(bytes)
}
