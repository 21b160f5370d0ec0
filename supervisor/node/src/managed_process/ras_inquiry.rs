//! Asks NCCL's RAS through one rank, when the controller suspects a fault and at no other time.

use std::net::SocketAddr;
use std::time::Duration;

use ringkeeper_fabric::ras::{self, Member, MinVersion, Report, Trouble};
use ringkeeper_proto::millis;
use ringkeeper_proto::node::{self as pb, ras::Suspect};
use tokio::task::JoinSet;

/// A rank that is behind counts only if a second answer says the same.
const MAX_QUERIES: usize = 2;
const TIMEOUT: Duration = Duration::from_secs(12);

/// The queries about one suspected fault.
#[derive(Default)]
pub(crate) struct RasInquiry {
    id: u64,
    /// The controller's order, for as long as it stands.
    order: Option<pb::RasQuery>,
    /// The query that is under way, if one is.
    pending: JoinSet<Result<Report, ras::Error>>,
    answers: Vec<Report>,
    /// Why the last query failed. No other follows it.
    error: Option<ras::Error>,
    /// The time since the order first came.
    age: Duration,
    /// The value of `age` at which the next query is due.
    due: Duration,
}

impl RasInquiry {
    pub fn follow(&mut self, order: Option<pb::RasQuery>) {
        if let Some(order) = order.filter(|order| order.id != self.id) {
            *self = Self { id: order.id, ..Self::default() };
        }
        self.order = order;
    }

    /// Collects an answer, and asks if a query is due.
    pub fn poll(&mut self, elapsed: Duration, address: SocketAddr) {
        self.age += elapsed;
        if let Some(Ok(answer)) = self.pending.try_join_next() {
            match answer {
                Ok(report) => self.answers.push(report),
                Err(error) => self.error = Some(error),
            }
            self.due = self.age + Duration::from_millis(self.order.map_or(0, |it| it.pause_ms));
        }
        let has_more = self.answers.len() < MAX_QUERIES && self.error.is_none();
        let is_due = has_more && self.pending.is_empty() && self.age >= self.due;
        if let Some(order) = self.order.filter(|_| is_due && address.ip().is_loopback()) {
            let oldest = if order.needs_2_29 { MinVersion::V2_29 } else { MinVersion::V2_28_7 };
            self.pending.spawn(ras::status_if_at_least(oldest, address, TIMEOUT));
        }
    }

    pub fn report(&self) -> Option<pb::Ras> {
        let report = match (&self.answers[..], &self.error) {
            ([], None) => return None,
            ([], Some(error)) => pb::Ras { summary: vec![excuse(error)], ..pb::Ras::default() },
            ([first], _) => findings(first, &Report::default()),
            ([.., earlier, latest], _) => findings(latest, earlier),
        };
        Some(pb::Ras { age_ms: millis(self.age), ..report })
    }
}

fn excuse(error: &ras::Error) -> String {
    match error {
        ras::Error::Refused { .. } => {
            "RAS was not asked, since a query could crash this version of NCCL".into()
        }
        error => format!("RAS gave no report: {error}"),
    }
}

fn findings(latest: &Report, earlier: &Report) -> pb::Ras {
    // A rank with an error is most often a victim, and so is any rank while another is unheard.
    let is_complete = latest.unheard().next().is_none();
    let suspects = latest
        .unchanged(earlier)
        .filter(|it| is_complete && matches!(it.trouble, Trouble::Left | Trouble::Behind { .. }));
    pb::Ras {
        summary: latest.summary(),
        suspects: suspects.filter_map(identity).collect(),
        unheard: latest.unheard().filter_map(identity).collect(),
        ..pb::Ras::default()
    }
}

fn identity(suspect: &ras::Suspect) -> Option<Suspect> {
    let Member { rank, host, pid } = suspect.member.clone();
    Some(Suspect { rank: rank?, host: host?, pid: pid? })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn rank(rank: u32, all_reduces: u64, status: Value) -> Value {
        json!({"rank": rank, "host": "10.0.0.1", "pid": 70 + rank, "status": status,
            "collective_counts": {"AllReduce": all_reduces}})
    }

    fn report(counts: [u64; 2], error_of_rank_0: u32, missing: &[Value]) -> Report {
        let status = json!({"async_error": error_of_rank_0});
        let ranks = [rank(0, counts[0], status), rank(1, counts[1], json!({}))];
        let document = json!({"communicators": [{"ranks": ranks, "missing_ranks": missing}]});
        Report::parse(&document.to_string()).unwrap()
    }

    /// The ranks that are suspects, and those that are unheard.
    fn named(latest: &Report, earlier: &Report) -> [Vec<u32>; 2] {
        let pb::Ras { suspects, unheard, .. } = findings(latest, earlier);
        [suspects, unheard].map(|list| list.iter().map(|it| it.rank).collect())
    }

    #[test]
    fn a_rank_is_a_suspect_only_if_it_stays_behind_while_all_are_heard() {
        let behind = report([9, 8], 0, &[]);
        assert_eq!(named(&behind, &behind), [vec![1], vec![]]);
        assert_eq!(named(&behind, &Report::default()), [[0; 0]; 2]);
        assert_eq!(named(&behind, &report([8, 7], 0, &[])), [[0; 0]; 2]);

        let incomplete = report([9, 8], 0, &[rank(2, 0, json!({"unresponsive": true}))]);
        assert_eq!(named(&incomplete, &incomplete), [vec![], vec![2]]);
        let victim = report([9, 9], 6, &[]);
        assert_eq!(named(&victim, &victim), [[0; 0]; 2]);
    }
}
