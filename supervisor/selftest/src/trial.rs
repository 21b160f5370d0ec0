//! One run of one check: the jobs that it submits, and the record that they leave.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Write;

use ringkeeper_client::job::{JobBuilder, LoadedJob};
use ringkeeper_client::logs::{RemoteNodes, RunLogs};
use ringkeeper_client::{Failure, HasState};
use ringkeeper_core::{JobState, Kind};
use ringkeeper_proto::operator::{Incident, Job, Receipt};
use serde::Serialize;

use crate::node::check_folder;
use crate::notes::{self, Notes};
use crate::report::{NotPassed, Outcome, require};
use crate::testbed::{Size, Testbed};

/// How much of an incident's evidence a failure quotes. The report has all of it.
const QUOTED_EVIDENCE: usize = 4;

pub struct Trial<'a> {
    pub testbed: &'a Testbed<'a>,
    name: &'static str,
    runs: RefCell<Vec<u64>>,
    files: RefCell<BTreeMap<String, String>>,
}

/// A run as it was at one moment, usually its end.
#[derive(Default)]
pub struct Record {
    pub job: Job,
    /// Its incidents, without those that only note a slow rank.
    pub incidents: Vec<Incident>,
    pub notes: Notes,
}

impl<'a> Trial<'a> {
    pub fn new(testbed: &'a Testbed<'a>, name: &'static str) -> Self {
        Self { testbed, name, runs: RefCell::default(), files: RefCell::default() }
    }

    pub fn job(&self, size: Size, command: &[&str]) -> JobBuilder {
        self.testbed.job(self.name, size).set_literals("command", command)
    }

    /// Makes the job one whose ranks run in the check's folder.
    pub fn load(&self, job: &JobBuilder) -> Result<LoadedJob, Failure> {
        let path = check_folder(&self.testbed.folder, self.name).join("job.toml");
        let job = job.build(self.testbed.client.home(), path.display().to_string());
        job.map_err(|error| Failure::failed(error.in_file("the check's job")))
    }

    pub async fn submit(&self, job: &LoadedJob) -> Result<Receipt, Failure> {
        let receipt = self.testbed.submit(job).await?;
        self.runs.borrow_mut().push(receipt.run);
        self.attach(&format!("run-{}.toml", receipt.run), job.file.text().into());
        Ok(receipt)
    }

    /// Runs a job to its end. The check is skipped if the ranks say so.
    pub async fn run(&self, job: JobBuilder) -> Outcome<Record> {
        let run = self.submit(&self.load(&job)?).await?.run;
        self.testbed.client.follow(run).until(Job::has_ended).await?;
        let record = self.record(run).await?;
        match record.notes.get(notes::SKIPPED) {
            Some(why) => Err(NotPassed::Skipped(why.clone())),
            None => Ok(record),
        }
    }

    /// Runs a job that must succeed without any incident.
    pub async fn complete(&self, job: JobBuilder) -> Outcome<Record> {
        let record = self.run(job).await?;
        require!(record.has_succeeded() && record.incidents.is_empty(), "{}", record.describe());
        Ok(record)
    }

    pub async fn record(&self, run: u64) -> Result<Record, Failure> {
        let jobs = self.testbed.client.status(true).await?.live_or_recorded().jobs;
        let mut incidents = self.incidents(run).await?;
        incidents.retain(|it| !it.is(Kind::Jitter) && !it.is(Kind::Straggler));
        let job = jobs.into_iter().find(|job| job.run == run).unwrap_or_default();
        Ok(Record { job, incidents, notes: self.testbed.notes(self.name).await? })
    }

    /// All that a run's ranks have printed.
    pub async fn output(&self, run: u64) -> Result<String, Failure> {
        let Testbed { client, settings, .. } = self.testbed;
        let status = client.status(false).await?;
        let mut remote = RemoteNodes::new(client, &status, settings.cluster_nodes());
        let (mut logs, mut output) = (RunLogs::open(run, &mut remote).await, String::new());
        while let Some((source, line)) = logs.next(&mut remote).await {
            writeln!(output, "{} [{source}] {}", line.time, line.text)?;
        }
        Ok(output)
    }

    /// Adds a file to the check's folder in the report.
    pub fn attach(&self, name: &str, text: String) {
        self.files.borrow_mut().insert(name.into(), text);
    }

    pub fn attach_json(&self, name: &str, document: &impl Serialize) {
        self.attach(name, serde_json::to_string_pretty(document).expect("its keys are text"));
    }

    pub fn latest_run(&self) -> Option<u64> {
        self.runs.borrow().last().copied()
    }

    /// Attaches what the runs have left, and then stops them. One that will not end thus still
    /// leaves its record.
    pub async fn close(&self) -> Result<(), Failure> {
        for run in self.runs.take() {
            self.attach_json(&format!("run-{run}-incidents.json"), &self.incidents(run).await?);
            self.attach(&format!("run-{run}.log"), self.output(run).await?);
            let notes = self.testbed.notes(self.name).await?;
            self.files.borrow_mut().extend(notes);
            self.testbed.stop(run).await?;
        }
        Ok(())
    }

    pub fn take_files(&self) -> BTreeMap<String, String> {
        self.files.take()
    }

    async fn incidents(&self, run: u64) -> Result<Vec<Incident>, Failure> {
        let all = self.testbed.client.incidents().await?.live_or_recorded();
        Ok(all.into_iter().filter(|incident| incident.run == run).collect())
    }
}

impl Record {
    pub fn has_succeeded(&self) -> bool {
        self.job.is(JobState::Succeeded)
    }

    /// What rank 0 found.
    pub fn result(&self) -> Outcome {
        let missing = || NotPassed::Failed(format!("rank 0 left no result\n{}", self.describe()));
        self.notes.get(notes::RESULT).cloned().ok_or_else(missing)
    }

    /// The run's state, its ranks' errors and its incidents, in lines for a person.
    pub fn describe(&self) -> String {
        let Job { state, reason, ranks, warnings, .. } = &self.job;
        let ranks = ranks.iter().map(|it| format!("rank {} {}", it.rank, it.state));
        // After an incident, the job's reason only points to that.
        let reason = reason.clone().filter(|_| self.incidents.is_empty());
        let parts = [format!("job {state}")].into_iter().chain(reason).chain(ranks);
        let mut lines = vec![parts.collect::<Vec<_>>().join(", ")];
        lines.extend(warnings.iter().cloned());
        lines.extend(notes::starting_with(&self.notes, notes::ERROR).map(|it| it.trim().into()));
        for incident in &self.incidents {
            let evidence = incident.evidence.iter().take(QUOTED_EVIDENCE);
            lines.extend(evidence.map(|line| format!("{}: {line}", incident.kind)));
        }
        lines.join("\n")
    }
}
