//! The JSON file that says what the GPUs are like. Every key may be left out.

use std::sync::{Arc, Mutex};
use std::{env, fs};

use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Script {
    /// What `nvmlInit` returns.
    pub init_error: u32,
    pub driver: Option<String>,
    pub cuda: Option<i32>,
    pub gpus: Vec<Gpu>,
}

/// A figure that is left out is "not supported", as memory and ECC are on GB10.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gpu {
    pub name: Option<String>,
    pub watts: Option<u32>,
    pub limit_watts: Option<u32>,
    pub utilization: Option<u32>,
    pub total_mib: Option<u64>,
    pub used_mib: u64,
    pub pids: Vec<u32>,
    pub uncorrectable_errors: Option<u64>,
    /// Each is delivered once to each process. Append to raise another.
    pub xids: Vec<u64>,
    /// Measurements fail, as when it has fallen off the bus.
    pub lost: bool,
    /// Measurements fail with "reset required".
    pub needs_reset: bool,
    /// Measurements block for as long as this is set.
    pub hangs: bool,
}

/// Read afresh for every call. While the file is half written, the last whole one holds.
pub fn current() -> Arc<Script> {
    static LAST: Mutex<Option<Arc<Script>>> = Mutex::new(None);
    let mut last = LAST.lock().expect("nothing panics with the lock");
    let text = env::var_os("STAND_IN_NVML").and_then(|path| fs::read(path).ok());
    match serde_json::from_slice(&text.unwrap_or_default()) {
        Ok(script) => *last = Some(Arc::new(script)),
        Err(error) if error.is_eof() => {}
        Err(error) => eprintln!("the script of the stand-in NVML is wrong: {error}"),
    }
    last.clone().unwrap_or_default()
}
