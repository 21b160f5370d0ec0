//! Makes a baseline of what nccl-tests printed, or wrote with `-J`.
//!
//! That program says OK to a run that measured nothing, so each is judged here before it counts.

mod json;
#[cfg(test)]
mod tests;
mod text;

use std::collections::{BTreeMap, BTreeSet};

use ringkeeper_fabric::explain::{Cause, Explainer, Finding, Severity};
use ringkeeper_tuning::{Collective, Shape};

use crate::{Baseline, Fabric, InvalidBaseline, Machine, Source, Timing};

/// Why output of nccl-tests cannot be imported.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The figures cannot serve as a baseline.
    #[error(transparent)]
    Unfit(#[from] InvalidBaseline),
    /// The output has no table of results.
    #[error("it holds no results of nccl-tests\nGive the whole output, with its # lines.")]
    NoResults,
    /// The output has no list of ranks.
    #[error("it does not list its ranks\nGive the whole output, with its `# Rank` lines.")]
    NoRanks,
    /// The list of ranks has gaps.
    #[error(
        "its list of ranks is incomplete: it names rank {highest}, but not rank {first_missing}\n\
         Give the whole output, with every `# Rank` line."
    )]
    MissingRanks {
        /// The lowest rank that the list lacks.
        first_missing: u32,
        /// The highest rank that it has.
        highest: u32,
    },
    /// The program failed before it had a result, for this reason.
    #[error("the test failed before its first result: {0}")]
    Failed(String),
    /// The ranks ran in several communicators side by side.
    #[error("NCCL_TESTS_SPLIT divided its ranks into groups\nRun it without that variable.")]
    Split,
    /// The processes never formed one communicator.
    #[error("{0}")]
    SeparateWorlds(String),
    /// The program's own check of the results failed.
    #[error("nccl-tests found wrong results in it\nMend the fabric: see `supervisor doctor`.")]
    WrongResults,
    /// The nodes had different numbers of ranks.
    #[error("its nodes have unequal numbers of ranks, as no job's do\nRun it with equally many.")]
    Uneven,
    /// Neither the output nor the user names the collective.
    #[error(
        "it does not say which collective it ran\n\
         Add --collective all-reduce, all-gather or reduce-scatter. No other can be imported."
    )]
    UnknownCollective,
    /// The output is of a program whose collective no baseline holds.
    #[error(
        "it is the output of {0}_perf\nOnly all-reduce, all-gather and reduce-scatter can be imported."
    )]
    OtherCollective(String),
    /// The bandwidths do not fit this collective on this many ranks.
    #[error(
        "its bus bandwidth is not that of {0} on as many ranks as it lists ({1})\n\
         Either the end of its list of ranks is missing, or it ran another collective."
    )]
    Inconsistent(Collective, u32),
    /// Two runs were made on these different fabrics.
    #[error("its runs were made on different fabrics: {0}; and {1}\nImport them apart.")]
    Mixed(String, String),
}

/// One start of one of nccl-tests' programs.
#[derive(Debug, Default)]
struct Run {
    /// Such as "all_reduce", if the output says.
    program: Option<String>,
    nccl: Option<String>,
    /// Each rank's host and GPU.
    ranks: BTreeMap<u32, (String, String)>,
    /// The groups that the ranks are in. Old versions name none.
    groups: BTreeSet<u64>,
    rows: Vec<Row>,
    has_wrong_results: bool,
}

/// One result at one size, either out of place or in place.
#[derive(Debug)]
struct Row {
    bytes: u64,
    reduces: bool,
    micros: f64,
    algorithm_bandwidth: f64,
    bus_bandwidth: f64,
}

/// Gathers any number of runs on one fabric. Repeated ones give the baseline its spread.
#[derive(Default)]
pub struct Importer {
    fabric: Option<Fabric>,
    samples: BTreeMap<(Collective, u64), Vec<f64>>,
}

impl Importer {
    /// Adds the runs in one program's output. `collective` is for runs that do not name theirs.
    pub fn add(&mut self, output: &str, collective: Option<Collective>) -> Result<(), Error> {
        let output = output.trim_start_matches('\u{feff}');
        let runs = json::read(output).map_or_else(|| text::read(output), |run| vec![run]);
        let runs: Vec<_> = runs.into_iter().filter(|run| !run.rows.is_empty()).collect();
        if runs.is_empty() {
            let failure = explain(output).find(|it| it.severity == Severity::Fault);
            return Err(failure.map_or(Error::NoResults, |it| Error::Failed(describe(&it))));
        }
        runs.iter().try_for_each(Run::check)?;
        check_one_world(output)?;
        runs.iter().try_for_each(|run| self.add_run(run, collective))
    }

    fn add_run(&mut self, run: &Run, collective: Option<Collective>) -> Result<(), Error> {
        let collective = run.collective(collective)?;
        let fabric = run.fabric()?;
        let known = self.fabric.get_or_insert_with(|| fabric.clone());
        if known.shape() != fabric.shape() || !known.differences(&fabric).is_empty() {
            return Err(Error::Mixed(known.to_string(), fabric.to_string()));
        }
        for row in run.rows.iter().filter(|row| row.bytes > 0 && row.micros > 0.0) {
            self.samples.entry((collective, row.bytes)).or_default().push(row.micros);
        }
        Ok(())
    }

    /// Makes the baseline of all runs that were added.
    pub fn finish(self) -> Result<Baseline, Error> {
        let fabric = self.fabric.ok_or(Error::NoResults)?;
        let ranks = fabric.shape().ranks();
        let timings = self.samples.iter();
        let timings = timings.map(|(&(it, bytes), samples)| Timing::of(it, ranks, bytes, samples));
        Ok(Baseline::new(Source::NcclTests, fabric, timings.collect(), Vec::new())?)
    }
}

/// Processes that never met each print a healthy table of their own node.
fn check_one_world(output: &str) -> Result<(), Error> {
    match explain(output).find(|it| it.cause == Cause::SeparateWorlds) {
        Some(it) => Err(Error::SeparateWorlds(describe(&it))),
        None => Ok(()),
    }
}

fn explain(output: &str) -> impl Iterator<Item = Finding> {
    let mut explainer = Explainer::default();
    // Text in memory can always be read.
    let _ = explainer.read("", output.as_bytes());
    explainer.finish().into_iter()
}

fn describe(finding: &Finding) -> String {
    format!("{}\n{}", finding.summary, finding.advice)
}

impl Run {
    fn check(&self) -> Result<(), Error> {
        let (&highest, _) = self.ranks.last_key_value().ok_or(Error::NoRanks)?;
        if let Some(first_missing) = (0..highest).find(|it| !self.ranks.contains_key(it)) {
            return Err(Error::MissingRanks { first_missing, highest });
        }
        match self.ranks.len() {
            _ if self.groups.len() > 1 => Err(Error::Split),
            // One rank alone has no bus bandwidth, so a run that has some had more ranks.
            1 if self.fastest().bus_bandwidth <= 0.0 => Err(InvalidBaseline::OneRank.into()),
            _ if self.has_wrong_results => Err(Error::WrongResults),
            _ if self.fastest().bus_bandwidth <= 0.0 => Err(InvalidBaseline::NoBandwidth.into()),
            _ => Ok(()),
        }
    }

    /// The row that rounding has harmed least.
    fn fastest(&self) -> &Row {
        let fastest = self.rows.iter().max_by(|a, b| a.bus_bandwidth.total_cmp(&b.bus_bandwidth));
        fastest.expect("runs without rows were dropped")
    }

    fn fabric(&self) -> Result<Fabric, Error> {
        let mut hosts = BTreeMap::<_, (u32, _)>::new();
        for (host, gpu) in self.ranks.values() {
            hosts.entry(host).or_insert((0, gpu)).0 += 1;
        }
        let shape = Shape::of(hosts.len() as u32, self.ranks.len() as u32);
        let shape = shape.filter(|it| hosts.values().all(|host| host.0 == it.ranks_per_node));
        let machine = |(host, (_, gpu)): (&String, (u32, &String))| Machine {
            name: host.clone(),
            processor: Some(gpu.clone()).filter(|gpu| !gpu.is_empty()),
            ..Machine::default()
        };
        Ok(Fabric {
            transport: "nccl".into(),
            nccl: self.nccl.clone(),
            ranks_per_node: shape.ok_or(Error::Uneven)?.ranks_per_node,
            nodes: hosts.into_iter().map(machine).collect(),
        })
    }

    /// A reduction shows which it is by the ratio of its bandwidths. A gather has the ratio of an
    /// all-to-all, and so must be named.
    fn collective(&self, given: Option<Collective>) -> Result<Collective, Error> {
        let (row, ranks) = (self.fastest(), self.ranks.len() as u32);
        let fits = |collective: &Collective| {
            let expected = row.algorithm_bandwidth * collective.bus_factor(ranks);
            (row.bus_bandwidth - expected).abs() <= 0.02 + 0.001 * expected
        };
        let named = match &self.program {
            Some(program) => {
                let collective = program.replace('_', "-").parse();
                Some(collective.map_err(|_| Error::OtherCollective(program.clone()))?)
            }
            None => given.or_else(|| {
                let reductions = [Collective::AllReduce, Collective::ReduceScatter];
                row.reduces.then(|| reductions.into_iter().find(fits).unwrap_or(reductions[0]))
            }),
        };
        let collective = named.ok_or(Error::UnknownCollective)?;
        Some(collective).filter(fits).ok_or(Error::Inconsistent(collective, ranks))
    }
}

/// "all_reduce", from a word such as "./build/all_reduce_perf".
fn program(word: &str) -> Option<String> {
    let (name, _) = word.rsplit('/').next()?.split_once("_perf")?;
    // A host or a folder may be named so too.
    let kinds = ["reduce", "gather", "scatter", "alltoall", "broadcast", "sendrecv", "hypercube"];
    kinds.iter().any(|kind| name.contains(kind)).then(|| name.into())
}

/// "2.30.7", from 23007.
fn version(code: u64) -> String {
    format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100)
}
