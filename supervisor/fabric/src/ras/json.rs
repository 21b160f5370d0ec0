//! The JSON report, of NCCL 2.28.7 and later.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Deserialize;

use super::{Member, Report, Suspect, Trouble};
use crate::pattern;

#[derive(Deserialize)]
struct Document {
    nccl_version: Option<String>,
    communicators: Vec<Communicator>,
}

#[derive(Deserialize)]
struct Communicator {
    ranks: Vec<Rank>,
    #[serde(default)]
    missing_ranks: Vec<Rank>,
}

#[derive(Deserialize)]
struct Rank {
    rank: u32,
    host: Option<String>,
    /// The process id, which is not positive for a process that RAS has no record of.
    pid: Option<i64>,
    #[serde(default)]
    status: Status,
    #[serde(default)]
    collective_counts: BTreeMap<String, u64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    init_state: i32,
    async_error: i32,
    abort_flag: bool,
    unresponsive: bool,
    considered_dead: bool,
}

pub fn parse(text: &str) -> Option<Report> {
    // NCCL 2.28.7 and 2.28.9 leave out a comma in each missing rank.
    let text = pattern!(r#"("nvml_dev": -?[0-9]+)(\s+")"#).replace_all(text, "$1,$2");
    let Document { nccl_version, mut communicators } = serde_json::from_str(&text).ok()?;
    communicators.sort_by_key(|it| Reverse(it.ranks.len() + it.missing_ranks.len()));
    let largest = communicators.iter().take(1);
    let mut members: Vec<_> =
        largest.flat_map(|it| it.ranks.iter().chain(&it.missing_ranks)).map(Rank::member).collect();
    members.sort_by_key(|it| it.rank);
    let suspects = communicators.iter().flat_map(Communicator::suspects).collect();
    Some(Report::new(nccl_version, members, suspects))
}

impl Communicator {
    fn suspects(&self) -> Vec<Suspect> {
        let missing = self.missing_ranks.iter().map(|rank| {
            rank.with(match rank.status {
                Status { considered_dead: true, .. } => Trouble::Dead,
                Status { unresponsive: true, .. } => Trouble::Unresponsive,
                _ => Trouble::Left,
            })
        });
        let is_in_use = self.ranks.iter().any(|it| !it.status.abort_flag);
        let present = self.ranks.iter().filter_map(|rank| {
            let error =
                [rank.status.init_state, rank.status.async_error].into_iter().find_map(error);
            let failed = error.map(|error| Trouble::Failed { error: error.into() });
            let left = (rank.status.abort_flag && is_in_use).then_some(Trouble::Left);
            Some(rank.with(failed.or(left)?))
        });
        let functions = self.ranks.iter().take(1).flat_map(|it| it.collective_counts.keys());
        missing.chain(present).chain(functions.flat_map(|it| self.last_in(it))).collect()
    }

    /// The ranks that have launched the fewest calls of `function`. Ranks that are less far behind
    /// may only be waiting for them.
    fn last_in(&self, function: &str) -> impl Iterator<Item = Suspect> {
        let count = move |rank: &Rank| rank.collective_counts.get(function).copied();
        let launched = self.ranks.iter().filter_map(count).min().unwrap_or(0);
        let others = self.ranks.iter().filter_map(count).max().unwrap_or(0);
        let last =
            self.ranks.iter().filter(move |it| launched < others && count(it) == Some(launched));
        last.map(move |it| it.with(Trouble::Behind { function: function.into(), launched, others }))
    }
}

impl Rank {
    fn member(&self) -> Member {
        let pid = self.pid.and_then(|pid| u32::try_from(pid).ok()).filter(|&pid| pid > 0);
        Member { rank: Some(self.rank), host: self.host.clone(), pid }
    }

    fn with(&self, trouble: Trouble) -> Suspect {
        Suspect { member: self.member(), trouble, line: None }
    }
}

/// The meaning of an `ncclResult_t`. `None` for success, and for "in progress".
fn error(result: i32) -> Option<&'static str> {
    Some(match result {
        0 | 7 => return None,
        1 => "unhandled CUDA error",
        2 => "unhandled system error",
        3 => "internal error",
        4 => "invalid argument",
        5 => "invalid usage",
        6 => "remote process error",
        8 => "timeout",
        _ => "unknown error",
    })
}
