//! A test cluster on one kernel, in which each machine has its own network namespace and home.

use std::path::Path;

use crate::etcd::{self, Etcd};
use crate::json::Job;
use crate::network::{Net, Network};
use crate::process::{freeze, kill};
use crate::{Lab, Ran, wait_for};

/// A cluster of machines. Machine 0 is the founder and has the node `n0`, machine 1 has `n1`, and so on.
pub struct Site {
    pub machines: Vec<Lab>,
    pub etcd: Option<Etcd>,
    pub network: Network,
    /// What `supervisor invite --json` printed.
    invitation: serde_json::Value,
}

impl Site {
    /// A cluster on the embedded store, or `None` where namespaces cannot be made.
    pub fn embedded(machines: usize) -> Option<Self> {
        Some(Self::found(Network::new(machines)?, machines, None).with_all_joined())
    }

    /// Like [`Self::embedded`], with an etcd member on each of the first three machines.
    pub fn with_etcd(machines: usize) -> Option<Self> {
        let network = Network::new(machines)?;
        let etcd = Self::start_etcd(&network);
        Some(Self::found(network, machines, Some(etcd)).with_all_joined())
    }

    /// A cluster of all the network's hosts, each of which runs a copy of this `supervisor`.
    pub fn with_program(network: Network, etcd: Option<Etcd>, supervisor: &Path) -> Self {
        let machine = |host| {
            let mut lab = Lab::in_namespace(network.open(host));
            lab.install(supervisor);
            lab
        };
        let machines = (0..network.hosts()).map(machine).collect();
        Self::found_on(machines, network, etcd).with_all_joined()
    }

    /// Starts an etcd member on each of the network's first three hosts.
    pub fn start_etcd(network: &Network) -> Etcd {
        let member = |host| etcd::Site {
            address: Net::Control.address(host).into(),
            command_prefix: vec![
                "ip".into(),
                "netns".into(),
                "exec".into(),
                network.namespace(host),
            ],
        };
        Etcd::start((0..3).map(member).collect(), &[])
    }

    /// Founds a cluster on machine 0. The other machines have yet to [join](Self::join).
    pub fn found(network: Network, machines: usize, etcd: Option<Etcd>) -> Self {
        let machines = (0..machines).map(|host| Lab::in_namespace(network.open(host))).collect();
        Self::found_on(machines, network, etcd)
    }

    fn found_on(machines: Vec<Lab>, network: Network, etcd: Option<Etcd>) -> Self {
        let mut site = Self { machines, etcd, network, invitation: Default::default() };
        let listen = Net::Control.address(0).to_string();
        let mut invite = vec!["invite", "--json", "--listen", &listen, "--ring-interface", "ring"];
        let urls = site.etcd.as_ref().map(|etcd| etcd.urls().join(","));
        invite.extend(urls.iter().flat_map(|urls| ["--etcd", urls]));
        site.invitation = serde_json::from_str(&site.run(0, &invite).stdout).expect("JSON");
        site
    }

    /// Joins a machine to the cluster. Its daemons inherit `env`.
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

    /// Runs a `supervisor` command on a machine. The command must succeed.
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

    /// Imitates a power cut: the machine's processes die at once, and no peer sees a connection reset.
    pub fn power_off(&mut self, machine: usize) {
        self.network.isolate(machine, &Net::BOTH);
        if let Some(etcd) = self.etcd.as_mut().filter(|_| machine < 3) {
            etcd.kill(machine);
        }
        let lab = &self.machines[machine];
        wait_for("the machine's processes to end", || {
            let processes = lab.processes();
            processes.iter().copied().for_each(freeze);
            processes.iter().copied().for_each(kill);
            processes.is_empty().then_some(())
        });
        lab.remove_leftovers();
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
