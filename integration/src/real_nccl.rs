//! NVIDIA's own NCCL libraries, for the parts of them that run without a GPU.

use std::path::PathBuf;
use std::process::Command;

const LIBRARY: &str = "nvidia/nccl/lib/libnccl.so.2";

/// NCCL 2.28.9, which torch 2.11 ships.
pub fn older() -> PathBuf {
    library_under("os.path.join(sys.prefix, 'nccl-2.28.9')")
}

/// The NCCL that comes with the torch of `scripts/requirements.txt`.
pub fn current() -> PathBuf {
    library_under("sysconfig.get_path('purelib')")
}

/// `folder` is a Python expression.
fn library_under(folder: &str) -> PathBuf {
    let program = format!("import os, sys, sysconfig; print({folder}, end='')");
    let printed = Command::new("python3").args(["-c", &program]).output().expect("python3").stdout;
    let library = PathBuf::from(String::from_utf8_lossy(&printed).as_ref()).join(LIBRARY);
    assert!(library.exists(), "{} is missing: scripts/test installs it", library.display());
    library
}
