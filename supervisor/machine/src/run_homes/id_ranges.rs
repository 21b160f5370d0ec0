//! Gives each run home its own range of run and incident numbers.
//!
//! A store numbers onward from the highest run and incident that it holds. So a new one is given an
//! ended system job, with an incident, at the start of its range. System jobs are shown nowhere.

use std::time::Duration;

use ringkeeper_client::Failure;
use ringkeeper_client::job::JobBuilder;
use ringkeeper_control::{Store, Term};
use ringkeeper_core::spec::SYSTEM_JOB_PREFIX;
use ringkeeper_core::{
    Cluster, Epoch, Incident, IncidentOutcome, Input, Kind, Now, Origin, Outcome, Phase, RunId,
    StoredState, WallTime,
};
use ringkeeper_host::Home;

const NUMBERS_PER_HOME: u64 = 1_000_000;

/// The run home whose range holds this run or incident. 0 stands for the user's own home.
pub fn home_number(number: u64) -> u64 {
    number / NUMBERS_PER_HOME
}

/// Whether this run or incident only marks the start of a range.
pub fn is_marker(number: u64) -> bool {
    number.is_multiple_of(NUMBERS_PER_HOME)
}

/// Creates the store of the run home with this number, and marks the start of its range.
pub async fn reserve(home: &Home, home_number: u64) -> Result<(), Failure> {
    let (id, name) = (home_number * NUMBERS_PER_HOME, format!("{SYSTEM_JOB_PREFIX}numbering"));
    let marker = JobBuilder::default().set("name", name.as_str()).set("command", vec!["true"]);
    let marker = marker.build(home, "/numbering.toml".into()).expect("the job is valid");
    let mut cluster = Cluster::new(StoredState::default());
    cluster.submit(marker.spec().clone(), Origin::default())?;
    let mut commit = cluster.step(Now::default(), Input::Tick).expect("a new job is to be stored");
    for job in &mut commit.jobs {
        (job.run, job.phase) = (RunId(id), Phase::Ended(Outcome::Succeeded));
    }
    commit.incidents = vec![Incident {
        id,
        run: RunId(id),
        job: name,
        epoch: Epoch(0),
        kind: Kind::Jitter,
        culprits: Vec::new(),
        ras_suspects: Vec::new(),
        phases: Vec::new(),
        evidence: Vec::new(),
        action: String::new(),
        outcome: IncidentOutcome::Cleared,
        detected_at: WallTime(0),
        detected_after: Duration::ZERO,
        outage_began: None,
        recovered_at: None,
        recovered_after: None,
    }];
    Ok(Store::open(home, None)?.commit(Term(0), commit).await?)
}
