//! Completes the controller's launch with what only this node knows.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ringkeeper_core::spec::Local;
use ringkeeper_fabric::host::Host;
use ringkeeper_host::process::text_variables;
use ringkeeper_host::{Home, make_private};
use ringkeeper_proto::env;
use ringkeeper_proto::node::Launch;
use ringkeeper_proto::node::slot::Part;

use super::{CGROUP_SUFFIX, KEEPER_SUFFIX, Launcher, NODE_SOCKET, launch_formats};
use crate::container::{ContainerSpec, LaunchContext, MARKER_SUFFIX, text};
use crate::keeper::protocol::LaunchSpec;
use crate::launch_id::LaunchId;
use crate::run_shm_folders;
use crate::submitter_watch::identity;

const PLUGIN: &str = "NCCL_PROFILER_PLUGIN";
const TUNER: &str = "NCCL_TUNER_PLUGIN";

type Variables = BTreeMap<String, String>;

impl Launcher {
    /// Completes the launch of a task. It has a rank's container, and none of a rank's files.
    pub(crate) fn task_spec(
        &mut self,
        id: LaunchId,
        launch: &Launch,
    ) -> Result<LaunchSpec, String> {
        let mut launch = launch.clone();
        launch.env.insert(Home::VARIABLE.into(), text(self.home.root()));
        launch.env.insert(env::NODE_SOCKET.into(), text(&self.folder.join(NODE_SOCKET)));
        let mut spec = self.launch_spec(id, &launch)?;
        if let Some(table) = &launch.container_spec {
            let (command, own) = self.fill_placeholders(&launch)?;
            let context = self.context(id, &launch, &command, &own, &spec.env, &spec.folder);
            let marker = id.file(&self.folder, crate::tasks::MARKER_SUFFIX);
            spec.container = Some(ContainerSpec::new(table, LaunchContext { marker, ..context })?);
        }
        Ok(spec)
    }

    /// Builds what a keeper is to run. The error says why the launch cannot start.
    pub(crate) fn launch_spec(
        &mut self,
        id: LaunchId,
        launch: &Launch,
    ) -> Result<LaunchSpec, String> {
        let slot = id.slot;
        let (mut command, mut own) = self.fill_placeholders(launch)?;
        own.insert(Home::VARIABLE.into(), text(self.home.root()));
        own.insert(env::SLOT.into(), id.to_string());
        let mut outside = launch.inherited.clone().map_or_else(text_variables, |it| it.variables);
        // A job that needs no file of its own need not be copied to every machine.
        let folder = PathBuf::from(&launch.folder);
        let is_elsewhere = launch.inherited.is_none() && !folder.is_dir();
        let folder = if is_elsewhere { self.home.root().into() } else { folder };

        let (mut container, mut scratch) = (None, None);
        let log = match slot.part() {
            Part::Rank => {
                let memory = run_shm_folders::folder(&self.folder, slot.run);
                scratch = memory.as_ref().map(|memory| memory.join(format!("launch-{id}")));
                own.extend(memory.map(|memory| (env::SHARED_MEMORY.into(), text(&memory))));
                let table = launch_formats::container(launch)?;
                self.add_rank_variables(&mut own, table.is_none().then_some(&outside), launch);
                self.add_tuner(&mut own)?;
                if let Some(table) = table {
                    let context = self.context(id, launch, &command, &own, &outside, &folder);
                    container = Some(ContainerSpec::new(&table, context)?);
                }
                format!("rank-{}", slot.rank)
            }
            Part::Prepare => format!("prepare-{}", self.node),
            Part::BeforeLaunch => format!("before-launch-{}", self.node),
            Part::Gateway => {
                let journal = text(&self.home.journal(&launch.job));
                let start = [text(&self.program), "gateway".into(), slot.run.to_string(), journal];
                command.splice(..0, start);
                if let Some(gateway) = &launch.gateway {
                    command.push(gateway.listen.clone());
                    own.insert(env::SERVE.into(), launch_formats::gateway_variable(gateway)?);
                }
                "gateway".into()
            }
        };

        outside.extend(own);
        let path = outside.remove("PATH").or_else(|| std::env::var("PATH").ok());
        let path: Vec<_> = path.into_iter().chain(self.program.parent().map(text)).collect();
        outside.insert("PATH".into(), path.join(":"));
        // A container has a cgroup of its own, and a gateway starts no processes.
        let needs_cgroup = container.is_none() && slot.part() != Part::Gateway;
        Ok(LaunchSpec {
            command,
            folder,
            env: outside,
            owner: launch.owner.clone().map(identity),
            log: self.home.run_logs(slot.run).join(format!("{log}.log")),
            socket: id.file(&self.folder, KEEPER_SUFFIX),
            cgroup_link: needs_cgroup.then(|| id.file(&self.folder, CGROUP_SUFFIX)),
            scratch,
            container,
            is_parked: false,
            import_log: None,
        })
    }

    /// Fills in the `{node.*}` placeholders, anew for each launch since a link that has flapped may
    /// have another GID index. A variable that needs what this machine lacks is left unset, so that
    /// NCCL chooses for itself.
    fn fill_placeholders(&self, launch: &Launch) -> Result<(Vec<String>, Variables), String> {
        let is_marked = |text: &String| text.contains('\0');
        let (mut command, mut env) = (launch.command.clone(), launch.env.clone());
        if command.iter().chain(env.values()).any(is_marked)
            && let Some(found) =
                self.address.parse().ok().and_then(|it| Host::from_env().attachment(it))
        {
            let values = [
                (Local::Interface, Some(found.interface)),
                (Local::Hca, found.hca),
                (Local::GidIndex, found.gid_index.map(|index| index.to_string())),
            ];
            for (local, value) in values {
                let Some(value) = value else { continue };
                for text in command.iter_mut().chain(env.values_mut()) {
                    *text = text.replace(local.mark(), &value);
                }
            }
        }
        env.retain(|_, value| !is_marked(value));
        match command.iter().find(|word| is_marked(word)) {
            None => Ok((command, env)),
            Some(word) => Err(format!(
                "this node has no value for {:?} at {}; `supervisor doctor` shows its RDMA ports",
                word.replace('\0', ""),
                self.address
            )),
        }
    }

    /// Adds the variables that every rank gets. A default never replaces what the user has set, in
    /// the job or in the environment that the rank `inherits`.
    fn add_rank_variables(
        &mut self,
        own: &mut Variables,
        inherits: Option<&Variables>,
        launch: &Launch,
    ) {
        own.insert(env::NODE_SOCKET.into(), text(&self.folder.join(NODE_SOCKET)));
        own.insert(env::ADDRESS.into(), self.address.clone());
        let plugin = self.plugin.as_deref().filter(|_| !launch.is_plugin_off);
        let defaults = [
            // Otherwise a Python program's last lines would be lost in its buffer.
            ("PYTHONUNBUFFERED", Some("1".into())),
            (PLUGIN, plugin.map(text)),
            // Reserved GPUs are named by NVML's indices, and CUDA would count the fastest first.
            ("CUDA_DEVICE_ORDER", (!launch.gpus.is_empty()).then(|| "PCI_BUS_ID".into())),
            (env::RAS, self.ras_ports.next().map(|port| format!("127.0.0.1:{port}"))),
        ];
        for (name, value) in defaults {
            if let Some(value) = value.filter(|_| inherits.is_none_or(|it| !it.contains_key(name)))
            {
                own.entry(name.into()).or_insert(value);
            }
        }
    }

    /// Adds the tuner plugin for a tuned job, or fails without it. One untuned rank would choose
    /// another algorithm than its peers, and NCCL would hang.
    fn add_tuner(&self, own: &mut Variables) -> Result<(), String> {
        if !own.contains_key(ringkeeper_tuning::VARIABLE) {
            return Ok(());
        } else if let Some(plugin) = &self.plugin {
            own.entry(TUNER.into()).or_insert(text(plugin));
        } else if self.has_gpus {
            let fix = "put libringkeeper_nccl_plugin.so beside its `supervisor`";
            return Err(format!("the job is tuned, and this node has no plugin; {fix}"));
        }
        Ok(())
    }

    /// What a rank's container needs of this node.
    fn context<'a>(
        &'a self,
        id: LaunchId,
        launch: &'a Launch,
        command: &'a [String],
        own: &Variables,
        outside: &'a Variables,
        folder: &'a Path,
    ) -> LaunchContext<'a> {
        let store = own.get(env::CHECKPOINT_STORE).map(Path::new).filter(|it| it.is_absolute());
        if let Some(store) = store.filter(|store| store.starts_with(self.home.root())) {
            let _ = make_private(store);
        }
        // Each daemon makes its socket anew, so the socket's folder is mounted and not the socket.
        let shared = store.map(Into::into).into_iter().chain([self.folder.clone()]);
        LaunchContext {
            name: format!("ringkeeper-{id}"),
            marker: id.file(&self.folder, MARKER_SUFFIX),
            command,
            outside,
            env: own.clone(),
            folder,
            shared: shared.collect(),
            plugin: self.plugin.as_deref(),
            supervisor: &self.program,
            cache: self.home.cache(&launch.job),
            run: id.slot.run,
            gpus: self.has_gpus.then_some(&launch.gpus),
        }
    }
}
