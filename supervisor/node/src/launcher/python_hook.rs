//! Puts the Python hook into a server that restarts warm, or whose job asks for a fast load.

use ringkeeper_proto::env;

use super::Launcher;
use crate::keeper::protocol::LaunchSpec;

impl Launcher {
    /// Has the launch load the hook, which logs a rank's imports and holds a spare back.
    pub(crate) fn add_python_hook(&self, spec: &mut LaunchSpec) -> Result<(), String> {
        self.add_hook_to_path(spec)?;
        spec.set_variable(env::PYTHON_SERVER, &serde_json::json!(spec.command).to_string());
        Ok(())
    }

    /// Has the launch load the hook, which then only does what other variables ask of it.
    pub(crate) fn add_hook_to_path(&self, spec: &mut LaunchSpec) -> Result<(), String> {
        let folder = ringkeeper_hook::unpack(&self.home.root().join("run"))
            .map_err(|error| format!("the Python hook cannot be written to the home: {error}"))?;
        let folder = match &mut spec.container {
            Some(container) => container.mount_python_hook(folder.as_ref()).into(),
            None => folder,
        };
        let own = spec.variables().remove("PYTHONPATH").filter(|path| !path.is_empty());
        let path: Vec<_> = [folder].into_iter().chain(own).collect();
        spec.set_variable("PYTHONPATH", &path.join(":"));
        Ok(())
    }
}
