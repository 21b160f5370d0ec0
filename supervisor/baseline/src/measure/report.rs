//! How findings travel: rank 0 prints each on a line, and whoever started it reads its log.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Fabric, Machine, Pair, Timing};

/// Libraries write to the same log, and not always whole lines.
const MARK: &str = "measured-v1 ";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Note {
    Ring {
        transport: String,
        nccl: Option<String>,
        ranks_per_node: u32,
    },
    /// One for each node, in the ring's order.
    Machine(Machine),
    Timing(Timing),
    Pair {
        nodes: [usize; 2],
        bus_bandwidth: f64,
    },
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{MARK}{}", serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}

#[derive(Debug, Default)]
pub struct Report {
    pub fabric: Fabric,
    pub timings: Vec<Timing>,
    pub pairs: Vec<Pair>,
}

impl Report {
    /// `nodes` are in the ring's order. `None` unless the log tells of each.
    pub fn read<'a>(log: impl IntoIterator<Item = &'a str>, nodes: &[String]) -> Option<Self> {
        let notes = log.into_iter().filter_map(|line| Some(line.split_once(MARK)?.1));
        let mut report = Self::default();
        for note in notes {
            match serde_json::from_str(note).ok()? {
                Note::Ring { transport, nccl, ranks_per_node } => {
                    report.fabric = Fabric { transport, nccl, ranks_per_node, nodes: Vec::new() };
                }
                Note::Machine(machine) => {
                    let name = nodes.get(report.fabric.nodes.len())?.clone();
                    report.fabric.nodes.push(Machine { name, ..machine });
                }
                Note::Timing(timing) => report.timings.push(timing),
                Note::Pair { nodes: [a, b], bus_bandwidth } => {
                    let nodes = [nodes.get(a)?.clone(), nodes.get(b)?.clone()];
                    report.pairs.push(Pair { nodes, bus_bandwidth });
                }
            }
        }
        (report.fabric.nodes.len() == nodes.len()).then_some(report)
    }
}
