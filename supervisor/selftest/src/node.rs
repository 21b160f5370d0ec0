//! A node's part in a selftest: it says what it has, and keeps the scratch folder.
//!
//! This runs as a task for as long as the selftest does. So the folder is removed however the
//! selftest ends, and a lone machine's daemons stay up between its jobs.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ringkeeper_collective::{Device, Nccl};
use ringkeeper_fabric::gpu;
use ringkeeper_host::program;
use ringkeeper_terminal::{Interrupts, print};
use serde::{Deserialize, Serialize};

pub const TORCH_SCRIPT: &str = "torch_rank.py";
pub const STRESS_WORKER: &str = "ringkeeper-stress";
pub const EXAMPLE_SERVER: &str = "ringkeeper-llm";

const FIND_TORCH: &str =
    "import importlib.util, sys; importlib.util.find_spec('torch') or sys.exit('it has no torch')";

/// What a node has. Each error says why something is missing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inventory {
    /// The number of GPUs that CUDA shows. Having none is no error, but a driver that fails is.
    pub gpus: Result<usize, String>,
    /// NCCL's version.
    pub nccl: Result<String, String>,
    /// The GPUs' model and the driver's version, as NVML gives them.
    pub nvml: Result<String, String>,
    pub torch: Result<(), String>,
    pub python_sdk: Result<(), String>,
    /// The programs of the package that are installed beside `supervisor` or on `PATH`.
    pub programs: Vec<String>,
}

pub fn hold_folder(folder: &Path, python: &str) -> Result<()> {
    // A sick driver may never answer, so it is asked while there is nothing to clean up.
    let gpus = Device::count().or_else(|it| if it.is_absence() { Ok(0) } else { Err(it) });
    let (gpus, nvml) = (gpus.map_err(|it| it.to_string()), describe_gpus());
    let nccl = Nccl::load().map(Nccl::version).map_err(|it| it.to_string());
    crate::block_on(async {
        let mut interrupts = Interrupts::catch()?;
        let _folder = Scratch::create(folder)?;
        let python = |arguments: &[&str]| run_python(python, folder, arguments);
        let unpacked = packaged_wheel().map_or(Ok(()), |wheel| {
            python(&["-m", "zipfile", "--extract", &wheel.to_string_lossy(), "."])
        });
        let programs = [STRESS_WORKER, EXAMPLE_SERVER].map(String::from).into_iter();
        let inventory = Inventory {
            gpus,
            nccl,
            nvml,
            torch: python(&["-c", FIND_TORCH]),
            python_sdk: unpacked.and_then(|()| python(&["-c", "import ringkeeper"])),
            programs: programs.filter(|name| which::which(name).is_ok()).collect(),
        };
        print::line(serde_json::to_string(&inventory)?);
        interrupts.next().await;
        Ok(())
    })
}

/// The folder of a check's notes. Beside the script, Python would take `torch` for a package.
pub fn check_folder(scratch: impl AsRef<Path>, check: &str) -> PathBuf {
    scratch.as_ref().join("checks").join(check)
}

fn describe_gpus() -> Result<String, String> {
    let survey = gpu::survey().map_err(|it| it.to_string())?;
    let first = survey.readings.first().ok_or("NVML lists no GPU")?;
    Ok(format!("{}, driver {}", first.gpu.name, survey.driver))
}

/// The Python SDK that came in the same package as this program.
fn packaged_wheel() -> Option<PathBuf> {
    let files = fs::read_dir(program::path().parent()?.join("../share/ringkeeper")).ok()?;
    files.flatten().map(|it| it.path()).find(|it| it.extension().is_some_and(|it| it == "whl"))
}

/// Runs Python in `folder`. The error ends with the last line that it printed.
fn run_python(python: &str, folder: &Path, arguments: &[&str]) -> Result<(), String> {
    let output = Command::new(python).args(arguments).current_dir(folder).output();
    let output = output.map_err(|error| format!("{python}: {error}"))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    let failure = || format!("{python}: {}", errors.lines().last().unwrap_or("it failed"));
    output.status.success().then_some(()).ok_or_else(failure)
}

/// The scratch folder, with the torch script and a folder for each check. Dropping this removes it.
struct Scratch<'a>(&'a Path);

impl<'a> Scratch<'a> {
    fn create(folder: &'a Path) -> Result<Self> {
        let cannot = || format!("cannot make {}", folder.display());
        // The nodes of one machine share the folder, so it may exist. It must then be ours.
        DirBuilder::new().recursive(true).mode(0o700).create(folder).with_context(cannot)?;
        let found = fs::symlink_metadata(folder)?;
        let is_ours = found.is_dir() && found.uid() == rustix::process::geteuid().as_raw();
        ensure!(is_ours, "{} belongs to another user", folder.display());

        let scratch = Self(folder);
        fs::write(folder.join(TORCH_SCRIPT), include_str!("torch_rank.py")).with_context(cannot)?;
        for check in crate::check_names() {
            fs::create_dir_all(check_folder(folder, check)).with_context(cannot)?;
        }
        Ok(scratch)
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(self.0);
    }
}
