//! Which signals a job gives, and so which of its faults can be seen.

use serde::Serialize;
use strum::{Display, EnumIter, EnumString, IntoEnumIterator, IntoStaticStr};

use crate::Phase;
use crate::signal::Process;
use crate::verdict::{JobView, name_ranks};

/// The most ranks that a warning lists.
const MAX_NAMED: usize = 8;

/// A source of signals about a job. It prints as, and parses from, the name that the API uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[derive(Display, EnumIter, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum SignalSource {
    /// The nodes see the ranks' processes exit and stop.
    Processes,
    /// A rank gives a heartbeat.
    Heartbeat,
    /// A rank reports its steps.
    Steps,
    /// A rank counts its collectives.
    Counters,
    /// The gateway watches an engine that has answered.
    Engine,
    /// NVML reports on a rank's GPU.
    Gpu,
    /// NCCL's RAS listens in a rank, and may be asked.
    Ras,
}

impl JobView<'_> {
    /// The sources that at least one live rank has.
    pub(super) fn signals(&self) -> Vec<SignalSource> {
        let spec = &self.job.spec;
        let gives = |process: &Process, source| match source {
            SignalSource::Processes => true,
            SignalSource::Heartbeat => process.heartbeat_age.is_some(),
            SignalSource::Steps => process.step.is_some(),
            SignalSource::Counters => !process.counters.is_empty(),
            SignalSource::Engine => spec.serve.is_some() && self.job.phase == Phase::Running,
            SignalSource::Gpu => process.gpus_in_use > 0,
            SignalSource::Ras => process.nccl.is_some() && !spec.is_ras_off,
        };
        let live = || self.known().map(|seen| seen.process).filter(|it| it.is_alive());
        SignalSource::iter().filter(|source| live().any(|it| gives(it, *source))).collect()
    }

    /// A warning if ranks use NCCL and have never published a counter.
    pub(super) fn uncounted_warning(&self) -> Option<String> {
        let spec = &self.job.spec;
        let live = || self.known().filter(|seen| seen.process.is_alive());
        let users = || live().filter_map(|seen| Some((seen, seen.process.nccl?)));
        // A program on one GPU may make a communicator too, and has nobody to wait for in it.
        let gpus: u32 = users().map(|(seen, _)| seen.process.gpus_in_use.max(1)).sum();
        if gpus < 2 || spec.is_plugin_off || self.job.phase != Phase::Running {
            return None;
        }
        // The plugin is loaded only late in the making of a communicator.
        let uncounted =
            users().filter(|(_, nccl)| !nccl.has_counted && nccl.age >= spec.timeouts.collective);
        let ranks: Vec<_> = uncounted.map(|(seen, _)| seen.rank).collect();
        let who = match ranks.len() {
            0 => return None,
            1..=MAX_NAMED => name_ranks(ranks),
            many => format!("{many} ranks"),
        };
        Some(format!(
            "NCCL runs in {who} and publishes no counters, so a hang there may go unnoticed or \
             unnamed. The plugin needs NCCL 2.26 and NCCL_PROFILER_PLUGIN left unset; \
             NCCL_DEBUG=INFO shows whether it loads"
        ))
    }
}
