//! Finding the libraries, and doing without them.

use std::fs;
use std::os::unix::fs::symlink;

use ringkeeper_integration::{Lab, program};

use super::{stand_in_job, stand_ins};

/// Runs a few steps where `library` is `replacement`, and no Python environment is in sight.
fn run_with(lab: &Lab, library: &str, replacement: &str, settings: &str) -> (Option<i32>, String) {
    let library = stand_ins(lab).join(library);
    fs::remove_file(&library).unwrap();
    symlink(replacement, library).unwrap();
    let script = format!(
        "unset VIRTUAL_ENV CONDA_PREFIX PYTHONPATH; export PATH= HOME=/nowhere {settings}; \
         exec \"{}\" --device cuda --steps 3",
        program("ringkeeper-stress").display()
    );
    let code = lab.up(&(stand_in_job(lab, &script) + "[restart]\nbudget = 0")).await_exit();
    (code, lab.logs())
}

/// Unlike an absent file, it does not let the loader go on to a real library.
const UNLOADABLE: &str = "/dev/null";

#[test]
fn a_missing_library_or_symbol_is_explained() {
    let wrong = program("libringkeeper_nccl_plugin.so").display().to_string();
    for (library, replacement, settings, said) in [
        ("libnccl.so.2", UNLOADABLE, "", "Put libnccl.so.2 on LD_LIBRARY_PATH"),
        ("libnccl.so.2", &wrong, "", "libnccl.so.2 lacks ncclGetVersion"),
        ("libcuda.so", &wrong, "", "libcuda.so.1 lacks cuInit"),
        ("libnccl.so.2", UNLOADABLE, "CUDA_VISIBLE_DEVICES=", "shows no GPU"),
        ("libnccl.so.2", UNLOADABLE, "RINGKEEPER_TRANSPORT=ib", "set it to auto, nccl or tcp"),
    ] {
        let (code, logs) = run_with(&Lab::new(), library, replacement, settings);
        assert!(code == Some(1) && logs.contains(said) && !logs.contains("panicked"), "{logs}");
    }
}

#[test]
fn tcp_needs_no_nccl() {
    let (code, logs) =
        run_with(&Lab::new(), "libnccl.so.2", UNLOADABLE, "RINGKEEPER_TRANSPORT=tcp");
    assert!(code == Some(0) && logs.contains("device memory, over tcp"), "{logs}");
}

#[test]
fn nccl_is_found_in_nvidias_wheel() {
    let lab = Lab::new();
    let wheel = lab.path("venv/lib/python3.13/site-packages/nvidia/nccl/lib");
    fs::create_dir_all(&wheel).unwrap();
    symlink(program("libstand_in_nccl.so"), wheel.join("libnccl.so.2")).unwrap();
    let (code, logs) = run_with(&lab, "libnccl.so.2", UNLOADABLE, "VIRTUAL_ENV=\"$PWD/venv\"");
    assert!(code == Some(0) && logs.contains("over nccl"), "{logs}");
}
