//! The nodes that a selftest runs on, and how its jobs are laid out on them.
//!
//! A member of a cluster uses the cluster. Any other machine gets daemons of its own in a throw-away
//! home, as for `supervisor run`, so that its settings and its record stay as they are.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{join_all, try_join_all};
use ringkeeper_client::job::{JobBuilder, LoadedJob};
use ringkeeper_client::{Client, Failure, HasState, RunningTask, describe_exit};
use ringkeeper_core::NodeState;
use ringkeeper_host::{Home, program};
use ringkeeper_machine::run_homes::{RunHome, merged};
use ringkeeper_machine::{Settings, await_own_nodes, await_retirement};
use ringkeeper_proto::SYSTEM_JOB_PREFIX;
use ringkeeper_proto::node::Launch;
use ringkeeper_proto::operator::{Job, Node, Receipt};
use ringkeeper_proto::task::event::Kind;
use serde::de::DeserializeOwned;

use crate::Options;
use crate::node::{Inventory, check_folder};
use crate::notes::Notes;

/// The fewest ranks of which a majority can tell which one is at fault.
const MIN_RANKS: usize = 3;
const FETCH_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Testbed<'a> {
    user_home: &'a Home,
    pub options: &'a Options,
    run_home: Option<RunHome>,
    pub settings: Settings,
    pub client: Client,
    /// The scratch folder, which has the same path on every node.
    pub folder: String,
    /// The nodes that have been asked what they have, with their answers.
    pub nodes: Vec<(Node, Inventory)>,
    /// Each node's task that keeps its scratch folder.
    holders: Vec<RunningTask>,
    runs: RefCell<Vec<u64>>,
}

/// How many ranks a job has.
#[derive(Clone, Copy)]
pub enum Size {
    One,
    /// Two stages of two ranks.
    Four,
    /// At least three, and as many on every node.
    Whole,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    pub nodes: usize,
    pub ranks_per_node: usize,
}

impl Layout {
    fn new(size: Size, available: usize) -> Self {
        let (nodes, ranks) = match size {
            Size::One => (1, 1),
            Size::Four => (1 << available.ilog2().min(2), 4),
            Size::Whole => (available, MIN_RANKS),
        };
        Self { nodes, ranks_per_node: usize::div_ceil(ranks, nodes) }
    }

    pub fn ranks(self) -> usize {
        self.nodes * self.ranks_per_node
    }
}

impl<'a> Testbed<'a> {
    /// Chooses the home. Nothing runs before [`Self::start`].
    pub async fn new(user_home: &'a Home, options: &'a Options) -> Result<Self, Failure> {
        let mut run_home = None;
        if options.here || !Settings::load(user_home)?.is_standing_member(user_home) {
            run_home.insert(RunHome::create(user_home).await?).create_store().await?;
        }
        let home = run_home.as_ref().map_or(user_home, |it| &it.home);
        let (settings, client) = (Settings::load(home)?, ringkeeper_machine::client(home));
        let folder = format!("/tmp/ringkeeper-selftest-{:016x}", fastrand::u64(..));
        let (nodes, holders, runs) = Default::default();
        Ok(Self { user_home, options, run_home, settings, client, folder, nodes, holders, runs })
    }

    /// Asks each ready node that offers GPUs what it has, and has it keep a scratch folder for up
    /// to `limit`.
    pub async fn start(&mut self, limit: Duration) -> Result<(), Failure> {
        await_own_nodes(self.client.home()).await?;
        let mut nodes = self.client.live_status().await?.nodes;
        // A lone machine is asked in any case, since CUDA may work where NVML does not.
        let is_lone = self.run_home.is_some() && self.settings.gpus.is_none();
        nodes.retain(|node| node.is(NodeState::Ready) && (is_lone || !node.gpus.is_empty()));
        let command = ["selftest-node", &self.folder, &self.options.python];
        self.holders = nodes.iter().map(|it| self.start_task(&it.name, &command, limit)).collect();
        let tasks = nodes.iter().zip(&mut self.holders);
        let inventories = try_join_all(tasks.map(|(node, task)| answer(&node.name, task))).await?;
        self.nodes = nodes.into_iter().zip(inventories).collect();
        Ok(())
    }

    /// Submits a job that ends with this process at the latest.
    pub async fn submit(&self, job: &LoadedJob) -> Result<Receipt, Failure> {
        let receipt = self.client.submit(job, &self.settings.machine(), false).await?;
        self.runs.borrow_mut().push(receipt.run);
        Ok(receipt)
    }

    /// Stops the jobs that an interrupt has left, removes the scratch folders, and waits for a lone
    /// machine's daemons to exit.
    pub async fn close(&mut self) {
        for run in self.runs.take() {
            let _ = self.stop(run).await;
        }
        join_all(self.holders.iter_mut().map(RunningTask::stop)).await;
        await_retirement(self.client.home()).await;
    }

    /// Stops a run, and waits until its processes are gone.
    pub async fn stop(&self, run: u64) -> Result<(), Failure> {
        self.client.stop(run, "its check is over").await?;
        self.client.follow(run).until(Job::has_ended).await.map(drop)
    }

    /// The nodes on which CUDA shows a GPU.
    pub fn gpu_nodes(&self) -> impl Iterator<Item = &(Node, Inventory)> {
        self.nodes.iter().filter(|(_, inventory)| matches!(inventory.gpus, Ok(1..)))
    }

    pub fn layout(&self, size: Size) -> Layout {
        Layout::new(size, self.gpu_nodes().count())
    }

    /// Whether ranks may meet on one GPU, which NCCL allows only if it takes them for other hosts'.
    pub fn shares_gpus(&self, layout: Layout) -> bool {
        let hosts: BTreeSet<_> = self.gpu_nodes().map(|(node, _)| &node.host).collect();
        let has_too_few =
            |it: &Inventory| it.gpus.as_ref().is_ok_and(|n| *n < layout.ranks_per_node);
        hosts.len() < self.gpu_nodes().count() || self.gpu_nodes().any(|(_, it)| has_too_few(it))
    }

    /// A job that lacks only its command. It is not restarted, and reserves no GPU.
    pub fn job(&self, check: &str, size: Size) -> JobBuilder {
        let layout = self.layout(size);
        let nodes: Vec<_> = self.gpu_nodes().map(|(node, _)| &node.name).collect();
        let mut variables = vec![("NCCL_DEBUG", "WARN"), ("CUDA_DEVICE_ORDER", "PCI_BUS_ID")];
        // NCCL flushes each line only to a file that is named, so a killed rank would lose its last.
        variables.push(("NCCL_DEBUG_FILE", "/dev/stdout"));
        let interface = if layout.nodes == 1 { "lo" } else { "{node.interface}" };
        variables.extend([("NCCL_SOCKET_IFNAME", interface), ("GLOO_SOCKET_IFNAME", interface)]);
        if self.shares_gpus(layout) {
            variables.extend([
                ("NCCL_HOSTID", "rank-{rank}"),
                ("NCCL_MNNVL_ENABLE", "0"),
                ("NCCL_MAX_NCHANNELS", "2"),
            ]);
        }
        variables.extend(match layout.nodes {
            1 => [("NCCL_NET", "Socket"), ("NCCL_NET_PLUGIN", "none")],
            _ => [("NCCL_IB_HCA", "{node.hca}"), ("NCCL_IB_GID_INDEX", "{node.gid_index}")],
        });
        let job = JobBuilder::default()
            .set("name", job_name(check))
            .set_literals("on", &nodes[..layout.nodes])
            .set("nodes", layout.nodes as i64)
            .set("ranks_per_node", layout.ranks_per_node as i64)
            .set("restart.budget", 0)
            .set_duration("restart.patience", Duration::ZERO)
            .set_duration("timeouts.silent", self.options.scale(Duration::from_secs(60)))
            .set_duration("timeouts.collective", self.options.scale(Duration::from_secs(60)))
            .set_duration("timeouts.stop", Duration::from_secs(1));
        let job =
            variables.into_iter().fold(job, |job, (name, it)| job.set(&format!("env.{name}"), it));
        self.variables().fold(job, |job, (name, it)| job.set_literal(&format!("env.{name}"), &it))
    }

    /// How a node finds one of our programs. On this machine, another copy on `PATH` must not win.
    pub fn program(&self, name: &str) -> String {
        let own = program::path();
        let path = if name == "supervisor" { own.into() } else { own.with_file_name(name) };
        let is_usable = self.run_home.is_some() && path.exists();
        if is_usable { path.display().to_string() } else { name.into() }
    }

    /// The notes that a check's ranks have left on all nodes.
    pub async fn notes(&self, check: &str) -> Result<Notes, Failure> {
        let folder = check_folder(&self.folder, check).display().to_string();
        let command = ["selftest-notes", &folder];
        let fetch = async |(node, _): &(Node, Inventory)| {
            let mut task = self.start_task(&node.name, &command, self.options.scale(FETCH_TIMEOUT));
            let notes = answer::<Notes>(&node.name, &mut task).await;
            // A task that is dropped before its end keeps a lone machine's daemons for seconds.
            while task.next().await.is_some() {}
            notes
        };
        Ok(try_join_all(self.gpu_nodes().map(fetch)).await?.into_iter().flatten().collect())
    }

    /// The name of another job that has not ended, if there is one.
    pub async fn live_job(&self) -> Result<Option<String>, Failure> {
        let jobs = merged::status(self.user_home, false).await?.jobs;
        Ok(jobs
            .into_iter()
            .find(|it| !it.has_ended() && !it.name.starts_with(&job_name("")))
            .map(|it| it.name))
    }

    /// The name of a node that forbids drills, if there is one.
    pub async fn drill_ban(&self) -> Result<Option<String>, Failure> {
        let status = self.client.live_status().await?;
        let here = self.user_home.drill_ban().exists().then(|| self.settings.machine());
        Ok(here.or(status.nodes.into_iter().find(|it| it.forbids_drills).map(|it| it.name)))
    }

    /// The variables that the user has asked for, with `--gpus` or `--env`.
    fn variables(&self) -> impl Iterator<Item = (String, String)> {
        let gpus = self.settings.gpus.as_ref().filter(|_| self.run_home.is_some());
        let gpus = gpus.map(|gpus| ("CUDA_VISIBLE_DEVICES".into(), gpus.join(",")));
        gpus.into_iter().chain(self.options.env.iter().cloned())
    }

    fn start_task(&self, node: &str, arguments: &[&str], limit: Duration) -> RunningTask {
        let arguments = arguments.iter().map(|it| it.to_string());
        let command = [self.program("supervisor")].into_iter().chain(arguments).collect();
        let (env, launch) =
            (self.variables().collect(), self.settings.task_launch(node, "/".into()));
        self.client.start_task(node, Launch { command, env, ..launch }, None, limit)
    }
}

fn job_name(check: &str) -> String {
    format!("{SYSTEM_JOB_PREFIX}selftest {check}")
}

/// Reads a task's output until it is a whole JSON document.
async fn answer<T: DeserializeOwned>(node: &str, task: &mut RunningTask) -> Result<T, Failure> {
    let (mut output, mut errors) = (Vec::new(), Vec::new());
    let ending = loop {
        match task.next().await {
            Some(Ok(Kind::Stdout(bytes))) => output.extend(bytes),
            Some(Ok(Kind::Stderr(bytes))) => errors.extend(bytes),
            Some(Ok(Kind::Exit(exit))) => break describe_exit(&exit),
            Some(Ok(_)) => {}
            Some(Err(failure)) => break format!("failed: {failure}"),
            None => break "did not answer".into(),
        }
        if output.ends_with(b"}\n")
            && let Ok(answer) = serde_json::from_slice(&output)
        {
            return Ok(answer);
        }
    };
    let errors = String::from_utf8_lossy(&errors);
    let failure = Failure::failed(format!("the task on {node} {ending}\n{errors}").trim());
    Err(failure.with_advice("Every node needs this release of `supervisor`, first on its PATH."))
}

#[test]
fn a_job_has_enough_ranks_on_any_number_of_nodes() {
    let layouts = |size| {
        [1, 2, 3, 5, 8].map(|nodes| Layout::new(size, nodes)).map(|it| (it.nodes, it.ranks()))
    };
    assert_eq!(layouts(Size::Whole), [(1, 3), (2, 4), (3, 3), (5, 5), (8, 8)]);
    assert_eq!(layouts(Size::Four), [(1, 4), (2, 4), (2, 4), (4, 4), (4, 4)]);
}
