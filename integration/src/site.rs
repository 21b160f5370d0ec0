//! A cluster of real machines, as near as one kernel allows: each has its own network and home.

use std::path::Path;

use crate::etcd::{self, Etcd};
use crate::json::Job;
use crate::network::{Net, Network};
use crate::process::{freeze, kill};
use crate::{Lab, Ran, wait_for};

/// Machine `n` has the node `nN`, and machine 0 founded the cluster.
pub struct Site {
    pub machines: Vec<Lab>,
    pub etcd: Option<Etcd>,
    pub network: Network,
    /// What `supervisor invite --json` printed.
    invitation: serde_json::Value,
}

impl Site {
    /// With the embedded store. `None` where namespaces cannot be made.
    pub fn embedded(machines: usize) -> Option<Self> {
        Some(Self::found(Network::new(machines)?, machines, None).with_all_joined())
    }

    /// With an etcd member on each of the first three machines.
    pub fn with_etcd(machines: usize) -> Option<Self> {
        let network = Network::new(machines)?;
        let member = |host| etcd::Site {
            address: Net::Control.address(host).into(),
            command_prefix: vec![
                "ip".into(),
                "netns".into(),
                "exec".into(),
                network.namespace(host),
            ],
        };
        let etcd = Etcd::start((0..3).map(member).collect(), &[]);
        Some(Self::found(network, machines, Some(etcd)).with_all_joined())
    }

    /// Only machine 0 is in the cluster yet.
    pub fn found(network: Network, machines: usize, etcd: Option<Etcd>) -> Self {
        let machines = (0..machines).map(|host| Lab::in_namespace(network.open(host))).collect();
        let mut site = Self { machines, etcd, network, invitation: Default::default() };
        let listen = Net::Control.address(0).to_string();
        let mut invite = vec!["invite", "--json", "--listen", &listen, "--ring-interface", "ring"];
        let urls = site.etcd.as_ref().map(|etcd| etcd.urls().join(","));
        invite.extend(urls.iter().flat_map(|urls| ["--etcd", urls]));
        site.invitation = serde_json::from_str(&site.run(0, &invite).stdout).expect("JSON");
        site
    }

    /// The machine's daemons inherit `env`.
    pub fn join(&self, machine: usize, env: &[(&str, &Path)]) {
        let [founder, token] =
            ["address", "token"].map(|key| self.invitation[key].as_str().expect("text"));
        let name = format!("n{machine}");
        let arguments =
            ["join", founder, "--token", token, "--name", &name, "--ring-interface", "ring"];
        let mut join = self.machines[machine].command(arguments);
        let joined = join.envs(env.iter().copied()).output().expect("it starts");
        assert!(joined.status.success(), "{joined:?}");
    }

    fn with_all_joined(self) -> Self {
        (1..self.machines.len()).for_each(|machine| self.join(machine, &[]));
        self
    }

    /// A `supervisor` command, which must succeed.
    #[track_caller]
    pub fn run(&self, machine: usize, arguments: &[&str]) -> Ran {
        let ran = self.machines[machine].run(arguments);
        assert_eq!(ran.code, Some(0), "{arguments:?}: {ran:?}");
        ran
    }

    /// Submits a detached job from a machine, and waits until it runs.
    #[track_caller]
    pub fn up(&self, machine: usize, job: &str) -> Job {
        self.machines[machine].write("supervisor.toml", job);
        self.run(machine, &["up", "--detach"]);
        self.machines[machine].await_running_after(0)
    }

    /// No process gets to say goodbye, and no connection is reset.
    pub fn power_off(&mut self, machine: usize) {
        self.network.isolate(machine, &Net::BOTH);
        if let Some(etcd) = self.etcd.as_mut().filter(|_| machine < 3) {
            etcd.kill(machine);
        }
        let lab = &self.machines[machine];
        wait_for("the machine to go dark", || {
            let processes = lab.processes();
            processes.iter().copied().for_each(freeze);
            processes.iter().copied().for_each(kill);
            processes.is_empty().then_some(())
        });
        lab.free_shared_memory();
    }

    /// Heals every cut, and starts the machine's daemons as its service would.
    pub fn power_on(&mut self, machine: usize) {
        self.network.heal();
        if let Some(etcd) = self.etcd.as_mut().filter(|_| machine < 3) {
            etcd.revive(machine);
        }
        self.run(machine, &["join"]);
    }
}
