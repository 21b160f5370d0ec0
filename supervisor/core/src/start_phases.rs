//! Times an engine's start by phase, and remembers how long the last one took.
//!
//! A rank's keeper notes when the engine's log passes from one phase to the next. The phases of a
//! job are those of its rank 0, which waits for the other ranks wherever they are slower.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

use crate::spec::{Engine, JobSpec};
use crate::verdict::JobView;
use crate::{Job, NodeName, Phase, Rank};

/// A phase of an engine's start, in the usual order. It prints as, and parses from, the name that
/// the API uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[derive(Display, EnumString)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum StartPhase {
    /// All that comes before the engine's process: a back-off, setup commands and earlier roles.
    Launch,
    /// Python's imports, the start of the engine's children, and their rendezvous.
    Imports,
    /// Building the model and loading its weights.
    Weights,
    /// Compiling, autotuning, warming up, and allocating the KV cache.
    Compile,
    /// Capturing CUDA graphs.
    Graphs,
    /// Starting the HTTP server, until the gateway has had a token from it.
    FirstToken,
    /// The whole start of an engine whose log has shown no phase.
    Start,
}

/// How long one phase of a start took.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PhaseTime {
    /// The phase.
    pub phase: StartPhase,
    /// All the time that was spent in it.
    pub took: Duration,
}

/// What a node observes of a rank's start. The nodes of older versions say nothing.
#[derive(Clone, Debug, Default)]
pub struct StartSignals {
    /// Each phase that the log has entered, with the rank's age at that moment.
    pub marks: Vec<(StartPhase, Duration)>,
    /// How long the rank is known to have printed, read, written and computed next to nothing.
    pub inactive_for: Duration,
}

/// A start that is under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StartProgress {
    /// The phase that the engine is in.
    pub phase: StartPhase,
    /// How long the last start took from this phase on, if there was one.
    pub estimate: Option<Duration>,
}

/// The starts of a job that have succeeded.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StartHistory {
    /// The latest start. Until the run has had one, it is that of an earlier run.
    pub last: Vec<PhaseTime>,
    /// The latest start that was not warm.
    last_cold: Vec<PhaseTime>,
    /// The ring of the run's latest start. Each of its nodes has the files that its place needs.
    ring: Vec<NodeName>,
}

impl StartHistory {
    /// The history with which a new run begins. `earlier` lists the ended runs, newest first.
    pub fn inherited<'a>(spec: &JobSpec, mut earlier: impl Iterator<Item = &'a Job>) -> Self {
        let is_alike = |job: &&Job| {
            let other = &job.spec;
            (&other.name, &other.command, &other.nodes, &other.container)
                == (&spec.name, &spec.command, &spec.nodes, &spec.container)
        };
        let cold = earlier.find(is_alike).map(|it| it.starts.last_cold.clone()).unwrap_or_default();
        Self { last: cold.clone(), last_cold: cold, ring: Vec::new() }
    }

    pub fn record(&mut self, phases: Vec<PhaseTime>, is_warm: bool, ring: Vec<NodeName>) {
        if !is_warm {
            self.last_cold.clone_from(&phases);
        }
        (self.last, self.ring) = (phases, ring);
    }
}

impl Job {
    /// Whether the ranks are to start without calling the model hub. A ring that has changed may
    /// lack files, and so may one whose restart has already failed.
    pub(crate) fn starts_offline(&self) -> bool {
        self.spec.restarts_offline && self.nodes().eq(&self.starts.ring) && self.open.len() <= 1
    }
}

impl JobView<'_> {
    /// The phase of the start that is under way, if one is.
    pub(crate) fn start_progress(&self) -> Option<StartProgress> {
        if !matches!(self.job.phase, Phase::Launching | Phase::AwaitingEngine) {
            return None;
        }
        let (marks, _) = self.marks()?;
        let phase = marks.last().map(|(phase, _)| *phase).or(self.unmarked_phase())?;
        Some(StartProgress { phase, estimate: self.usual_time_from(phase) })
    }

    /// How long the last start took from `phase` on. A cold start is compared only with a cold one.
    pub(crate) fn usual_time_from(&self, phase: StartPhase) -> Option<Duration> {
        let StartHistory { last, last_cold, .. } = &self.job.starts;
        let phases = if self.is_starting_warm() { last } else { last_cold };
        let rest = phases.iter().filter(|it| it.phase >= phase).map(|it| it.took);
        rest.reduce(|sum, took| sum + took)
    }

    /// The phases of the start that has just ended. `epoch_age` is unknown to a new controller.
    pub(crate) fn start_phases(&self, epoch_age: Option<Duration>) -> Vec<PhaseTime> {
        let Some((marks, age)) = self.marks() else { return Vec::new() };
        let opening = match marks.first() {
            Some((first, _)) => self.unmarked_phase().unwrap_or(*first),
            None => StartPhase::Start,
        };
        let launch = epoch_age.map(|it| (StartPhase::Launch, it.saturating_sub(age)));
        let mut times = BTreeMap::from_iter(launch);
        let beginnings = [(opening, Duration::ZERO)].into_iter().chain(marks.iter().copied());
        let ends = marks.iter().map(|(_, at)| *at).chain([age]);
        for ((phase, began), ended) in beginnings.zip(ends) {
            *times.entry(phase).or_default() += ended.saturating_sub(began);
        }
        times.into_iter().map(|(phase, took)| PhaseTime { phase, took }).collect()
    }

    /// The marks and the present age of rank 0, if it is an engine that starts anew in each epoch.
    fn marks(&self) -> Option<(&[(StartPhase, Duration)], Duration)> {
        let serve = self.job.spec.serve.as_ref()?;
        let head = self.known().find(|seen| seen.rank == Rank(0) && seen.process.pid.is_some())?;
        let age = head.process.age + self.nodes.silence(self.now, &head.assigned.node);
        let is_timed = serve.engine != Engine::Ringkeeper && !self.job.uses_sdk;
        is_timed.then_some((&head.process.start.marks, age))
    }

    /// The phase that the engine is in before its log shows any.
    fn unmarked_phase(&self) -> Option<StartPhase> {
        let engine = self.job.spec.serve.as_ref()?.engine;
        matches!(engine, Engine::Vllm | Engine::Sglang).then_some(StartPhase::Imports)
    }
}
