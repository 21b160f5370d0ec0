//! Builds the request that creates a rank's container, from the job's `[container]` table and from
//! what RDMA, the caches and supervision need.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use bollard::models::{
    ContainerCreateBody, DeviceMapping, DeviceRequest, HostConfig, HostConfigLogConfig, Mount,
    MountType, ResourcesUlimits,
};
use ringkeeper_host::make_private;
use ringkeeper_proto::env;
use ringkeeper_proto::node::Container;
use serde::{Deserialize, Serialize};

use super::caches::{self, CacheLimit};
use super::seccomp;

/// The path of our own program in every container.
pub(crate) const PROGRAM: &str = "/usr/local/bin/supervisor";
/// The folder of the Python hook in a container.
pub(super) const PYTHON_HOOK: &str = "/ringkeeper/hook";
const RDMA_DEVICES: &str = "/dev/infiniband";
/// The limits that RDMA needs to pin its buffers, and NCCL for its large stack.
const RDMA_LIMITS: [(&str, i64); 2] = [("memlock", -1), ("stack", 64 << 20)];

/// All that a keeper needs to create a container. Its field names are part of the keeper protocol.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ContainerSpec {
    /// The path of Docker's socket.
    pub socket: String,
    pub name: String,
    /// The marker file, which exists for as long as the container may.
    #[serde(rename = "mark")]
    pub marker: PathBuf,
    pub body: ContainerCreateBody,
    pub cache_limit: Option<CacheLimit>,
}

/// What the node adds to the job's table.
pub(crate) struct LaunchContext<'a> {
    pub name: String,
    pub marker: PathBuf,
    pub command: &'a [String],
    /// The environment that a rank outside a container would inherit.
    pub outside: &'a BTreeMap<String, String>,
    /// The variables that the job and the node set.
    pub env: BTreeMap<String, String>,
    pub folder: &'a Path,
    /// Files and folders that `env` names, and which keep their paths inside.
    pub shared: Vec<PathBuf>,
    pub plugin: Option<&'a Path>,
    /// Our own program. `doctor`, the Python hook and the listing of shared memory run it inside.
    pub supervisor: &'a Path,
    pub cache: PathBuf,
    pub run: u64,
    /// The GPUs that the job has reserved: empty means all, and `None` that the node has no GPU.
    pub gpus: Option<&'a [String]>,
}

impl ContainerSpec {
    pub fn new(table: &Container, mut context: LaunchContext) -> Result<Self, String> {
        let socket = match context.outside.get("DOCKER_HOST").filter(|host| !host.is_empty()) {
            None => "/var/run/docker.sock",
            Some(host) => host.strip_prefix("unix://").ok_or_else(|| {
                format!(
                    "DOCKER_HOST is {host:?}, but a rank runs on its node; use a unix:// socket"
                )
            })?,
        };
        let mounts = mounts(table, &mut context)?;
        let taken = table.inherit.iter().filter_map(|name| context.outside.get_key_value(name));
        let mut env: BTreeMap<_, _> = taken.chain(&context.env).collect();
        let gpus = context.gpus.filter(|_| table.has_gpus);
        if gpus.is_some_and(|reserved| !reserved.is_empty()) {
            // The container sees only the reserved GPUs, and numbers them from 0.
            env.retain(|name, _| *name != "CUDA_VISIBLE_DEVICES");
        }

        let rdma = Path::new(RDMA_DEVICES).exists().then(|| RDMA_DEVICES.to_owned());
        let host = HostConfig {
            network_mode: Some("host".into()),
            ipc_mode: Some("host".into()),
            // As pid 1, the program would ignore SIGTERM and reap nothing.
            init: Some(true),
            privileged: Some(table.is_privileged),
            security_opt: (table.allows_io_uring && !table.is_privileged)
                .then(|| vec![seccomp::allowing_io_uring()]),
            cap_add: Some(vec!["IPC_LOCK".into()]),
            ulimits: Some(table.ulimits.iter().map(|(name, it)| ulimit(name, *it)).collect()),
            devices: Some(table.devices.iter().chain(&rdma).map(|it| device(it)).collect()),
            device_requests: gpus.map(|gpus| vec![request(gpus)]),
            mounts: Some(mounts),
            // The keeper writes the log and bounds its size, so Docker keeps none.
            log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
            oom_score_adj: Some(crate::memory_floor::RANK_OOM_SCORE),
            ..HostConfig::default()
        };
        let (entrypoint, cmd) = match &table.entrypoint {
            Some(own) => (Some([&own.words, context.command].concat()), None),
            None => (None, Some(context.command.to_vec())),
        };
        let body = ContainerCreateBody {
            image: Some(table.image.clone()),
            entrypoint,
            cmd,
            env: Some(env.iter().map(|(name, value)| format!("{name}={value}")).collect()),
            working_dir: Some(text(context.folder)),
            user: table.user.clone(),
            labels: Some([("ringkeeper.mark".into(), text(&context.marker))].into()),
            host_config: Some(host),
            ..ContainerCreateBody::default()
        };
        let (folder, run) = (context.cache, context.run);
        let cache_limit = table.cache_limit.map(|bytes| CacheLimit { folder, bytes, run });
        let (name, marker) = (context.name, context.marker);
        Ok(Self { socket: socket.into(), name, marker, body, cache_limit })
    }

    pub fn image(&self) -> &str {
        self.body.image.as_deref().unwrap_or_default()
    }

    /// The request with the limits that RDMA needs added, except where the job sets its own.
    pub fn body_for_rdma(&self) -> ContainerCreateBody {
        let mut body = self.body.clone();
        let limits = body.host_config.get_or_insert_default().ulimits.get_or_insert_default();
        for (name, limit) in RDMA_LIMITS {
            if limits.iter().all(|it| it.name.as_deref() != Some(name)) {
                limits.push(ulimit(name, limit));
            }
        }
        body
    }

    pub fn mount_rank_files(&mut self, page: Option<&Path>, notes: Option<&Path>) {
        let places = [
            (page, "/ringkeeper/page", env::PAGE, "/ringkeeper/page"),
            (notes, "/ringkeeper/notes", env::NOTES, "/ringkeeper/notes/notes"),
        ];
        for (outside, inside, name, value) in places {
            let Some(outside) = outside else { continue };
            self.mount(bind(outside, inside, false));
            self.set_variable(name, value);
        }
    }

    /// Mounts the Python hook's folder, and returns its path in the container.
    pub fn mount_python_hook(&mut self, folder: &Path) -> &'static str {
        self.mount(bind(folder, PYTHON_HOOK, true));
        PYTHON_HOOK
    }

    /// The variables that are set on top of the image's.
    pub fn variables(&self) -> BTreeMap<String, String> {
        parse_variables(self.body.env.as_deref().unwrap_or_default())
    }

    pub fn set_variable(&mut self, name: &str, value: &str) {
        let (env, prefix) = (self.body.env.get_or_insert_default(), format!("{name}="));
        env.retain(|assignment| !assignment.starts_with(&prefix));
        env.push(prefix + value);
    }

    fn mount(&mut self, mount: Mount) {
        self.body.host_config.get_or_insert_default().mounts.get_or_insert_default().push(mount);
    }
}

/// Reads Docker's list of `NAME=value`.
pub(super) fn parse_variables(assignments: &[String]) -> BTreeMap<String, String> {
    let pairs = assignments.iter().filter_map(|it| it.split_once('='));
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

/// Lists the container's mounts, and points the variables of `context` at them. The job's own
/// mounts come last, so they replace ours at the same path.
fn mounts(table: &Container, context: &mut LaunchContext) -> Result<Vec<Mount>, String> {
    let home = context.outside.get("HOME").map(PathBuf::from).or_else(std::env::home_dir);
    let mut mounts = BTreeMap::new();
    let mut mount = |outside: &Path, inside: &str, is_read_only| {
        mounts.insert(PathBuf::from(inside), bind(outside, inside, is_read_only));
    };
    for path in context.shared.iter().map(PathBuf::as_path).chain([context.folder]) {
        if path.exists() && path.parent().is_some() {
            mount(path, &text(path), false);
        }
    }
    if let Some(plugin) = context.plugin {
        mount(plugin, &text(plugin), true);
    }
    mount(context.supervisor, PROGRAM, true);

    let mut default = |name: &str, value| _ = context.env.entry(name.into()).or_insert(value);
    let models = context.outside.get("HF_HOME").map(PathBuf::from);
    let models = models.or_else(|| Some(home.as_ref()?.join(".cache/huggingface")));
    if let Some(models) = models.filter(|folder| fs::create_dir_all(folder).is_ok()) {
        mount(&models, "/ringkeeper/models", false);
        default("HF_HOME", "/ringkeeper/models".into());
    }
    if make_private(&context.cache).is_ok() {
        mount(&context.cache, caches::FOLDER, false);
        for (name, folder) in caches::VARIABLES {
            default(name, format!("{}/{folder}", caches::FOLDER));
        }
    }

    for own in &table.mounts {
        let outside = match (Path::new(&own.outside).strip_prefix("~"), &home) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => PathBuf::from(&own.outside),
        };
        if !outside.exists() {
            let fix = "make it, as with `prepare`, or correct `container.mounts`";
            return Err(format!("{} is not on this node; {fix}", outside.display()));
        }
        mount(&outside, &own.inside, own.is_read_only);
    }
    Ok(mounts.into_values().collect())
}

fn bind(outside: &Path, inside: &str, is_read_only: bool) -> Mount {
    Mount {
        typ: Some(MountType::BIND),
        source: Some(text(outside)),
        target: Some(inside.into()),
        read_only: Some(is_read_only),
        ..Mount::default()
    }
}

fn ulimit(name: &str, limit: i64) -> ResourcesUlimits {
    ResourcesUlimits { name: Some(name.into()), soft: Some(limit), hard: Some(limit) }
}

fn device(path: &str) -> DeviceMapping {
    DeviceMapping {
        path_on_host: Some(path.into()),
        path_in_container: Some(path.into()),
        cgroup_permissions: Some("rwm".into()),
    }
}

/// The device request that `docker run --gpus` would make.
fn request(gpus: &[String]) -> DeviceRequest {
    DeviceRequest {
        count: gpus.is_empty().then_some(-1),
        device_ids: Some(gpus.to_vec()),
        capabilities: Some(vec![vec!["gpu".into()]]),
        ..DeviceRequest::default()
    }
}

/// A path as text, for a variable, an argument or Docker.
pub(crate) fn text(path: &Path) -> String {
    path.display().to_string()
}
