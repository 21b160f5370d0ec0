//! Wakes a container that waits as a warm spare, and lets the Python hook into an image.

use std::collections::BTreeMap;
use std::fs;

use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::ContainerSpec;
use super::docker::Docker;
use super::spec::{PYTHON_HOOK, parse_variables};

/// The variables that an image sets, which Docker adds to those of the launch.
#[derive(Default)]
pub(super) struct ImageVariables(BTreeMap<String, String>);

impl ImageVariables {
    pub async fn of(docker: &Docker, image: &str) -> Self {
        let image = docker.inspect_image(image).await.ok();
        Self(parse_variables(&image.and_then(|it| it.config?.env).unwrap_or_default()))
    }

    /// Puts the image's `PYTHONPATH` behind the hook, whose own would otherwise replace it.
    pub fn keep_python_path(&self, container: &mut ContainerSpec) {
        if let Some(path) = self.0.get("PYTHONPATH").filter(|path| !path.is_empty())
            && container.variables().get("PYTHONPATH").is_some_and(|it| it == PYTHON_HOOK)
        {
            container.set_variable("PYTHONPATH", &format!("{PYTHON_HOOK}:{path}"));
        }
    }
}

/// Makes the `parked` container that of the launch `woken`, and sends it its environment.
pub(super) async fn wake(
    parked: &mut ContainerSpec,
    woken: ContainerSpec,
    ImageVariables(mut variables): ImageVariables,
    mut input: impl AsyncWrite + Unpin,
) {
    // A node removes the container of a marker that has no keeper's socket of the same name.
    if fs::rename(&parked.marker, &woken.marker).is_ok() {
        parked.marker.clone_from(&woken.marker);
    }
    variables.extend(woken.variables());
    // If the spare has just died, the container's end says so.
    let _ = input.write_all(format!("{}\n", serde_json::json!(variables)).as_bytes()).await;
    let _ = input.shutdown().await;
}
