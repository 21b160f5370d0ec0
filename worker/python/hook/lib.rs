//! The Python hook's source files, embedded as text so that nothing needs installing.

#![warn(missing_docs)]

macro_rules! embed {
    ($($name:literal),*) => {
        [$(($name, include_str!($name))),*]
    };
}

/// Each file's path, below the folder that goes on `PYTHONPATH`, and its text.
pub const FILES: [(&str, &str); 15] = embed!(
    "sitecustomize.py",
    "spare.py",
    "ringkeeper_hook/__init__.py",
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
