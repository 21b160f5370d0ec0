//! What each node's version of Ringkeeper can do, so that no job is placed on a node that would
//! ignore one of its settings.

use std::collections::BTreeSet;

use crate::spec::JobSpec;

/// Something that a node can do and a node of release 0.1.0 cannot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Ability {
    /// It reads a container and a gateway's settings from typed fields, and needs no JSON.
    TypedLaunch,
    /// Its gateway honours `serve.origins`.
    ServeOrigins,
    /// It numbers its probes.
    NumberedProbes,
    /// It runs node tasks.
    Tasks,
    /// It honours `container.io_uring` and `container.cache_limit`.
    ContainerOptions,
    /// It asks NCCL's RAS only when it is told to.
    RasOnRequest,
    /// It asks a rank over HTTP whether it is ready.
    HttpReadiness,
    /// It parks Python servers and containers.
    ParkedEngines,
}

/// What a node's daemon says of itself when it attaches. The default is a node of release 0.1.0,
/// which says nothing.
#[derive(Clone, Debug, Default)]
pub struct NodeSoftware {
    /// Its version of Ringkeeper.
    pub version: Option<String>,
    /// Those of its abilities that this controller knows of.
    pub abilities: BTreeSet<Ability>,
}

impl NodeSoftware {
    /// Fails if the job needs an ability that the node lacks. The reason follows the node's name.
    pub(crate) fn check(&self, spec: &JobSpec) -> Result<(), String> {
        let asks_over_http = spec.roles.iter().any(|role| role.ready_path.is_some());
        let container = spec.container_options;
        let parks_an_engine =
            spec.parks_a_server() || spec.restarts_warm && spec.container.is_some();
        let needs = [
            (Ability::ServeOrigins, "serve.origins", !spec.serve_options.origins.is_empty()),
            (Ability::HttpReadiness, r#"ready = "http""#, asks_over_http),
            (Ability::RasOnRequest, "nccl.ras = false", spec.is_ras_off),
            (Ability::ContainerOptions, "container.io_uring", container.allows_io_uring),
            (Ability::ContainerOptions, "container.cache_limit", container.cache_limit.is_some()),
            (Ability::ParkedEngines, "restart.warm", parks_an_engine),
        ];
        let mut needs = needs.into_iter().filter(|(_, _, is_used)| *is_used);
        let Some((_, key, _)) = needs.find(|(it, ..)| !self.abilities.contains(it)) else {
            return Ok(());
        };
        let version = self.version.as_deref().unwrap_or("0.1.0 as first released");
        Err(format!(
            "runs Ringkeeper {version}, which would ignore `{key}` (upgrade it, or remove that key)"
        ))
    }
}
