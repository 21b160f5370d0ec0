//! The Python hook's source files, embedded as text so that nothing needs installing.

#![warn(missing_docs)]

macro_rules! embed {
    ($($name:literal),*) => {
        [$(($name, include_str!($name))),*]
    };
}

/// Each file's path, below the folder that goes on `PYTHONPATH`, and its text.
pub const FILES: [(&str, &str); 7] = embed!(
    "sitecustomize.py",
    "ringkeeper_hook/__init__.py",
    "ringkeeper_hook/page.py",
    "ringkeeper_hook/threads.py",
    "ringkeeper_hook/flight_recorder.py",
    "ringkeeper_hook/warm_spare.py",
    "ringkeeper_hook/watcher.py"
);
