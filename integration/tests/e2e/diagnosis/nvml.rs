//! Gives commands the stand-in NVML. Its script is in `integration/stand-ins/nvml/src/script.rs`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use ringkeeper_integration::{Lab, program};
use serde_json::Value;

pub struct Nvml(PathBuf);

impl Nvml {
    pub fn new(lab: &Lab, script: Value) -> Self {
        let nvml = Self(lab.path("nvml"));
        fs::create_dir(&nvml.0).unwrap();
        symlink(program("libstand_in_nvml.so"), nvml.0.join("libnvidia-ml.so.1")).unwrap();
        nvml.set(script);
        nvml
    }

    /// Holds from the next call on, in every process that has the library.
    pub fn set(&self, script: Value) {
        fs::write(self.0.join("next.json"), script.to_string()).unwrap();
        fs::rename(self.0.join("next.json"), self.0.join("script.json")).unwrap();
    }

    /// For `Command::envs`.
    pub fn env(&self) -> [(&'static str, PathBuf); 2] {
        [("LD_LIBRARY_PATH", self.0.clone()), ("STAND_IN_NVML", self.0.join("script.json"))]
    }
}
