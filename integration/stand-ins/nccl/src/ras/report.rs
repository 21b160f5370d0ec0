//! A status report in RAS's two formats.

use std::fmt::Write;

use serde_json::{Map, Value, json};

use crate::Status;
use crate::collective::FUNCTIONS;
use crate::mesh::Card;

const HOST: &str = "127.0.0.1";

pub struct Report {
    pub hash: u64,
    pub ranks: Vec<(Card, Answer)>,
}

#[derive(PartialEq)]
pub enum Answer {
    Present { state: Status, counts: [u64; FUNCTIONS.len()] },
    Left,
    Unresponsive,
}

fn version() -> String {
    let code = crate::version();
    format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100)
}

pub fn json(reports: &[Report]) -> String {
    let communicators: Vec<_> = reports.iter().map(Report::json).collect();
    let ranks = reports.iter().flat_map(|report| &report.ranks);
    let timeouts = ranks.filter(|(_, answer)| *answer == Answer::Unresponsive).count();
    let document = json!({
        "nccl_version": version(),
        "cuda_runtime_version": 13000,
        "cuda_driver_version": 13000,
        "communicators_count": communicators.len(),
        "communicators": communicators,
        "ras": { "collection_time_sec": timeouts as f64, "timeouts_count": timeouts },
    });
    let text = format!("{document:#}\n");
    if (22807..22902).contains(&crate::version()) { without_commas(&text) } else { text }
}

/// NCCL 2.28.7 and 2.28.9 leave out the comma after a missing rank's `nvml_dev`.
fn without_commas(text: &str) -> String {
    let mut is_missing = false;
    let lines = text.split_inclusive('\n').map(|line| {
        is_missing = line.contains("\"missing_ranks\": [\n") || (is_missing && !line.contains(']'));
        if is_missing && line.contains("nvml_dev") { line.replace(',', "") } else { line.into() }
    });
    lines.collect()
}

pub fn text(reports: &[Report]) -> String {
    let section =
        |title: &str, body: &str| format!("{title}\n{}\n\n{body}", "=".repeat(title.len()));
    let (mut table, mut errors, mut warnings) = <(String, String, String)>::default();
    for (group, report) in reports.iter().enumerate() {
        let name = format!("#{group}-0 ({:x})", report.hash);
        let (missing, lagging) = (report.missing(), report.lagging());
        let mut flags = Vec::new();
        for (flag, lines, into) in
            [("INCOMPLETE", missing, &mut errors), ("MISMATCH", lagging, &mut warnings)]
        {
            if !lines.is_empty() {
                flags.push(flag);
                let _ = writeln!(into, "{name} {flag}\n{lines}");
            }
        }
        let flags = if flags.is_empty() { "OK".into() } else { flags.join(",") };
        let (size, present) = (report.ranks.len(), report.present().count());
        let _ = writeln!(
            table,
            "{group:5} {:9} {:9} {size:9} {size:9} {present:9}   RUNNING  {flags}",
            1, 1
        );
    }
    format!("NCCL version {} compiled with CUDA 13.0\n\n", version())
        + &section("Communicators...", &(table + "\n"))
        + &section("Errors", &errors)
        + &section("Warnings", &warnings)
}

impl Report {
    fn present(&self) -> impl Iterator<Item = (&Card, &[u64; FUNCTIONS.len()])> {
        self.ranks.iter().filter_map(|(card, answer)| match answer {
            Answer::Present { counts, .. } => Some((card, counts)),
            _ => None,
        })
    }

    fn missing(&self) -> String {
        let missing = self.ranks.iter().filter(|(_, it)| !matches!(it, Answer::Present { .. }));
        let lines: Vec<_> = missing
            .map(|(card, _)| format!("  Rank {} -- {}\n", card.rank, whereabouts(card)))
            .collect();
        match lines.len() {
            0 => String::new(),
            1 => format!("  Missing communicator data from 1 rank\n{}", lines[0]),
            count => format!("  Missing communicator data from {count} ranks\n{}", lines.concat()),
        }
    }

    fn lagging(&self) -> String {
        let mut lines = String::new();
        for (index, function) in FUNCTIONS.map(|name| name.to_string_lossy()).iter().enumerate() {
            let mut ranks: Vec<_> =
                self.present().map(|(card, counts)| (counts[index], card)).collect();
            ranks.sort_by_key(|(count, _)| u64::MAX - count);
            let camps: Vec<_> = ranks.chunk_by(|a, b| a.0 == b.0).collect();
            if camps.len() < 2 {
                continue;
            }
            lines += &format!("  Communicator ranks have different {function} operation counts\n");
            for camp in camps {
                let launched = format!("launched up to operation {}", camp[0].0);
                lines += &match camp {
                    [(_, card)] => {
                        format!("  Rank {} has {launched} -- {}\n", card.rank, whereabouts(card))
                    }
                    _ => format!("  {} ranks have {launched}\n", camp.len()),
                };
            }
        }
        lines
    }

    fn json(&self) -> Value {
        let (mut present, mut missing) = (Vec::new(), Vec::new());
        for (card, answer) in &self.ranks {
            let mut rank = json!({ "rank": card.rank, "host": HOST, "pid": card.pid, "cuda_dev": 0, "nvml_dev": 0 });
            if let Answer::Present { state, counts } = answer {
                let names = FUNCTIONS.map(|name| name.to_string_lossy().into_owned());
                let counts: Map<_, _> = names.into_iter().zip(counts.map(Value::from)).collect();
                rank["collective_counts"] = counts.into();
                rank["status"] = json!({
                    "init_state": 0,
                    "async_error": state,
                    "finalize_called": false,
                    "destroy_flag": false,
                    "abort_flag": false,
                });
                present.push(rank);
            } else {
                let unresponsive = *answer == Answer::Unresponsive;
                rank["status"] = json!({ "unresponsive": unresponsive, "considered_dead": false });
                missing.push(rank);
            }
        }
        json!({
            "hash": format!("{:#x}", self.hash),
            "secondary_hash": "0x0:0x0",
            "size": self.ranks.len(),
            "ranks_count": present.len(),
            "missing_ranks_count": missing.len(),
            "ranks": present,
            "missing_ranks": missing,
        })
    }
}

fn whereabouts(card: &Card) -> String {
    format!("GPU 0 managed by process {} on node {HOST}", card.pid)
}
