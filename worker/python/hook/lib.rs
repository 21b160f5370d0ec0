//! The Python hook's source files, embedded as text so that nothing needs installing.

#![warn(missing_docs)]

use std::fs::{self, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::{io, process};

macro_rules! embed {
    ($($name:literal),*) => {
        [$(($name, include_str!($name))),*]
    };
}

/// Each file's path, below the folder that goes on `PYTHONPATH`, and its text.
pub const FILES: [(&str, &str); 16] = embed!(
    "sitecustomize.py",
    "spare.py",
    "ringkeeper_hook/__init__.py",
    "ringkeeper_hook/fast_load.py",
    "ringkeeper_hook/flight_recorder.py",
    "ringkeeper_hook/fork_safety.py",
    "ringkeeper_hook/fork_server.py",
    "ringkeeper_hook/import_inputs.py",
    "ringkeeper_hook/import_log.py",
    "ringkeeper_hook/launch.py",
    "ringkeeper_hook/page.py",
    "ringkeeper_hook/parked_server.py",
    "ringkeeper_hook/server.py",
    "ringkeeper_hook/threads.py",
    "ringkeeper_hook/warm_spare.py",
    "ringkeeper_hook/watcher.py"
);

/// Writes the files into a folder below `parent`, and returns that as an entry of `PYTHONPATH`. The
/// folder is named for its contents, so ranks of two releases can run side by side.
pub fn unpack(parent: &Path) -> io::Result<String> {
    let mut hasher = DefaultHasher::new();
    FILES.hash(&mut hasher);
    let folder = parent.join(format!("python-hook-{:016x}", hasher.finish()));
    if !folder.is_dir() {
        let draft = folder.with_extension(process::id().to_string());
        let written = write_files(&draft).and_then(|()| fs::rename(&draft, &folder));
        let _ = fs::remove_dir_all(draft);
        // The rename also fails if another rank was quicker.
        written.or_else(|error| if folder.is_dir() { Ok(()) } else { Err(error) })?;
    }
    let entry = folder.to_str().filter(|text| !text.contains(':')).map(String::from);
    entry.ok_or_else(|| io::Error::other(format!("{} cannot go on PYTHONPATH", folder.display())))
}

/// The files are open to all, whatever the umask, since a container may run as any user.
fn write_files(root: &Path) -> io::Result<()> {
    for folder in [root, &root.join("ringkeeper_hook")] {
        fs::create_dir_all(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    for (name, text) in FILES {
        fs::write(root.join(name), text)?;
        fs::set_permissions(root.join(name), Permissions::from_mode(0o644))?;
    }
    Ok(())
}
