//! Leaves the cluster as the drill found it, and checks that the job has too.

use std::collections::BTreeSet;
use std::time::Duration;

use ringkeeper_proto::operator::{NodeRequest, Status};
use tokio::time::timeout;

use super::{Drill, LEAST_PATIENCE};
use crate::dispatch::is_here;
use crate::sabotage::processes::Run;
use crate::sabotage::{Deed, Order, Word};
use crate::score::{Flaw, check_orphans};
use crate::watch::{View, controller};

impl Drill<'_> {
    /// The faults are ours, and must not put a sound node in quarantine.
    pub(super) async fn reinstate(&self, before: &Status) {
        let mut api = controller::connect(self.home);
        let Some(now) = controller::status(&mut api).await else { return };
        let blamed = self.findings.entries.last().into_iter().flat_map(|it| &it.incidents);
        let blamed: BTreeSet<_> = blamed.flat_map(|it| &it.culprits).map(|it| &it.node).collect();
        for node in blamed {
            let state = |status: &Status| {
                Some(status.nodes.iter().find(|it| it.name == *node)?.state.clone())
            };
            // Reinstating would also end a drain, or a quarantine that was deserved.
            if state(before).is_some_and(|it| it == "ready" || it == "spare")
                && state(&now).is_some_and(|it| !it.starts_with("drain"))
            {
                let request = NodeRequest { node: node.clone() };
                let _ = timeout(controller::ANSWER_WITHIN, api.reinstate(request)).await;
            }
        }
    }

    pub(super) async fn stop(&mut self) {
        let Some(subject) = self.subject.take() else { return };
        // What is seen after a fault that was not seen through says nothing new.
        let is_calm = self.lookout.read(|view| view.pulse.calm_since.is_some());
        let (run, pids) = (subject.run, self.lookout.read(View::pids));
        let has_ended = subject.end(self.options.spec.timeouts.stop + LEAST_PATIENCE).await;
        if !has_ended {
            self.findings
                .problems
                .push(Flaw::Hang.because("the job did not stop when it was told to"));
        }
        // By now the ranks' last lines have been read.
        if is_calm {
            self.judge_calm();
        } else if self.options.is_borrowed {
            return;
        }
        self.search_for_orphans(run, if self.options.is_borrowed { pids } else { Vec::new() })
            .await;
    }

    /// Here, and on each other node that has had a rank. Only `pids` should be left.
    async fn search_for_orphans(&mut self, run: u64, pids: Vec<u32>) {
        let here = Run { home: self.home, number: run }.lasting_orphans(&pids).await;
        self.findings.problems.extend(check_orphans(&here));
        let status =
            controller::status(&mut controller::connect(self.home)).await.unwrap_or_default();
        let afar = status
            .nodes
            .iter()
            .filter(|it| self.nodes.contains(&it.name) && !is_here(self.home, &it.name));
        for node in afar {
            let deed = Deed::Census { pids: pids.clone() };
            let order =
                Order { run, deed, not_before: None, lasts: LEAST_PATIENCE, is_tethered: false };
            let word = async {
                self.dispatcher().send(&node.name, 0, order).await.ok()?.word(Duration::ZERO).await
            };
            match word.await {
                Some(Word::Orphans(pids)) => self.findings.problems.extend(check_orphans(&pids)),
                _ => self.lookout.change(|it, _| {
                    it.note(format!("{} was not searched for orphans.", node.name))
                }),
            }
        }
    }
}
