//! `supervisor logs`

use std::collections::BTreeSet;

use futures_util::future::join_all;
use ringkeeper_host::Home;
use ringkeeper_host::log::{Line, RunReader};
use ringkeeper_proto::operator::{Job, Status};
use tonic::transport::Channel;

use crate::client::{Client, named};
use crate::failure::Failure;
use crate::machine::Settings;
use crate::print;
use crate::remote_logs::{Lines, Missing, RemoteLogs};

#[derive(clap::Args)]
#[command(after_help = "Example: supervisor logs chat --rank 1 | tail")]
pub struct Args {
    /// The job's name [default: every job]
    job: Option<String>,
    /// Only this rank
    #[arg(long)]
    rank: Option<u32>,
    /// Only this run, as `status` and `incidents` number them
    #[arg(long)]
    run: Option<u64>,
}

pub async fn run(home: &Home, args: Args) -> Result<(), Failure> {
    let (client, settings) = (Client::new(home), Settings::load(home)?);
    let status = match client.status(true).await {
        Ok(status) => status,
        // What is on this machine's disk is needed most when the cluster is in trouble.
        Err(failure) if settings.membership.is_some() && args.job.is_none() => {
            let _ =
                failure.with_advice("So this is only what ranks wrote on this machine.").report();
            nameless_runs(home)
        }
        Err(failure) => return Err(failure),
    };
    let mut others = Others::of(&status, &settings, client.channel());
    let only = args.rank.map(|rank| format!("rank {rank}"));
    let mut is_empty = true;
    for job in named(status.jobs, args.job.as_deref())? {
        if args.run.is_some_and(|run| run != job.run) {
            continue;
        }
        let mut here = RunReader::new(home.run_logs(job.run)).peekable();
        let mut afar = others.open(job.run).await;
        let mut header = Some(format!("== {} (run {})", print::plain(&job.name), job.run));
        while let Some((source, line)) =
            others.earliest(&mut afar, here.peek()).await.or_else(|| here.next())
        {
            if !line.is_transient && only.as_ref().is_none_or(|only| *only == source) {
                header.take().into_iter().for_each(print::line);
                print::line(format_args!("{} [{source}] {}", line.time, line.text));
                is_empty = false;
            }
        }
    }
    if is_empty {
        print::to_stderr("No output has been logged for that.");
    }
    // Last, where it is seen.
    others.missing.iter().for_each(|missing| print::to_stderr(format_args!("warning: {missing}")));
    Ok(())
}

fn nameless_runs(home: &Home) -> Status {
    let runs: BTreeSet<_> = home.logged_runs().into_iter().collect();
    let job = |run| Job { run, name: "a job".into(), ..Job::default() };
    Status { jobs: runs.into_iter().map(job).collect(), ..Status::default() }
}

/// The nodes of other machines. One that fails is not asked again.
struct Others {
    leader: Channel,
    nodes: Vec<String>,
    missing: Vec<Missing>,
}

impl Others {
    fn of(status: &Status, settings: &Settings, leader: Channel) -> Self {
        let (own, all) = (settings.nodes(), status.nodes.iter().map(|node| node.name.clone()));
        let nodes = all.filter(|node| settings.membership.is_some() && !own.contains(node));
        let mut others = Self { leader, nodes: nodes.collect(), missing: Vec::new() };
        if status.controller.is_none() {
            let missing = |node| Missing { node, reason: "no controller leads".into() };
            others.missing = others.nodes.drain(..).map(missing).collect();
        }
        others
    }

    /// One reader for each machine, with its first page.
    async fn open(&mut self, run: u64) -> Vec<(RemoteLogs, Lines)> {
        let first_page = async |node: &String| {
            let mut logs = RemoteLogs::new(self.leader.clone(), node.clone(), run, false);
            logs.page().await.map(|lines| (logs, lines))
        };
        let answers = join_all(self.nodes.iter().map(first_page)).await;
        let mut machines = BTreeSet::new();
        let readers = answers.into_iter().filter_map(|it| it.map_err(|it| self.give_up(it)).ok());
        readers.filter(|(logs, _)| machines.insert(logs.machine.clone())).collect()
    }

    /// Takes the earliest line of any other machine, unless `ours` is earlier.
    async fn earliest(
        &mut self,
        readers: &mut [(RemoteLogs, Lines)],
        ours: Option<&(String, Line)>,
    ) -> Option<(String, Line)> {
        for (logs, lines) in
            readers.iter_mut().filter(|(it, lines)| it.has_more && lines.is_empty())
        {
            match logs.page().await {
                Ok(page) => *lines = page,
                Err(missing) => {
                    logs.has_more = false;
                    self.give_up(missing);
                }
            }
        }
        let waiting = readers.iter_mut().map(|(_, lines)| lines).filter(|lines| !lines.is_empty());
        let lines = waiting.min_by(|a, b| a[0].1.time.cmp(&b[0].1.time))?;
        lines.pop_front_if(|(_, line)| ours.is_none_or(|(_, ours)| line.time < ours.time))
    }

    fn give_up(&mut self, missing: Missing) {
        self.nodes.retain(|node| *node != missing.node);
        self.missing.push(missing);
    }
}
