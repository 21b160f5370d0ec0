//! Leaves the cluster as the drill found it, and checks that the job has left nothing behind.

use std::collections::BTreeSet;
use std::time::Duration;

use ringkeeper_client::{Client, HasState};
use ringkeeper_core::NodeState::{Drained, Draining, Ready, Spare};
use ringkeeper_proto::fault::fault_event::Kind as FaultEvent;
use ringkeeper_proto::fault::fault_request::Injection;
use ringkeeper_proto::fault::{FaultRequest, Processes};
use ringkeeper_proto::operator::Status;
use tokio::time::timeout;

use super::{Drill, MIN_PATIENCE};
use crate::Submitter;
use crate::inject::processes::RunProcesses;
use crate::observe::JobView;
use crate::score::{ProblemKind, check_orphans};

const REINSTATE_TIMEOUT: Duration = Duration::from_secs(3);

impl<S: Submitter> Drill<'_, S> {
    /// Reinstates the nodes that the last fault had blamed, so that the drill puts no sound node in
    /// quarantine.
    pub(super) async fn reinstate(&self, before: &Status) {
        let Some((now, _)) = self.observer.read(|view| view.status.clone()) else { return };
        let blamed = self.report.entries.last().into_iter().flat_map(|it| &it.incidents);
        let blamed: BTreeSet<_> = blamed.flat_map(|it| &it.culprits).map(|it| &it.node).collect();
        for node in blamed {
            let state = |status: &Status| status.nodes.iter().find(|it| it.name == *node)?.state();
            // Reinstating would also end a drain, or a quarantine that was deserved.
            if matches!(state(before), Some(Ready | Spare))
                && !matches!(state(&now), None | Some(Draining | Drained))
            {
                let _ = timeout(REINSTATE_TIMEOUT, Client::new(self.home).reinstate(node)).await;
            }
        }
    }

    /// Undoes any fault, stops a job that the drill started, and scores how it ends.
    pub(super) async fn stop(&mut self) {
        self.injector.await_undone().await;
        let Some(job) = self.job.take() else { return };
        // What is seen after a trial that was cut short says nothing new.
        let is_undisturbed = self.observer.read(|view| view.progress.undisturbed_since.is_some());
        let (receipt, pids) = (job.receipt, self.observer.read(JobView::pids));
        if !job.end(&self.config.client, self.config.spec.timeouts.stop + MIN_PATIENCE).await {
            let problem = ProblemKind::Hang.because("the job did not stop when it was told to");
            self.report.problems.push(problem);
        }
        if is_undisturbed {
            self.score_undisturbed_time();
        } else if receipt.existing {
            return;
        }
        self.find_orphans(receipt.run, if receipt.existing { pids } else { Vec::new() }).await;
    }

    /// Notes where a job that was running before the drill has been left, since faults may move it.
    pub(super) fn note_place(&self) {
        let Some(before) = self.first_place.as_ref().filter(|_| self.config.was_running) else {
            return;
        };
        self.observer.change(|view, _| {
            let (state, place) = (&view.job.state, view.place());
            let note = if view.job.has_ended() || view.job.ranks.is_empty() {
                format!("The job is not running. Its state is {state}: {}", view.job.reason())
            } else if place == *before {
                format!("The job is left {state} {place}, where it was.")
            } else {
                format!("The job has moved, and is left {state} {place}. It was {before}.")
            };
            view.note(note);
        });
    }

    /// Looks for processes of the run other than `members`, on each machine that has had a rank.
    async fn find_orphans(&mut self, run: u64, members: Vec<u32>) {
        // This machine needs no task, and a lone one has no daemon left to run one.
        let here = RunProcesses { home: self.home, run }.lasting_orphans(&members).await;
        self.report.problems.extend(check_orphans(&here));
        let injection = Some(Injection::FindOrphans(Processes { pids: members }));
        let request = FaultRequest { run, injection, ..FaultRequest::default() };
        for node in &self.remote_nodes {
            match self.injector.start(node, request.clone()).next(Duration::ZERO).await {
                Ok(FaultEvent::Orphans(it)) => self.report.problems.extend(check_orphans(&it.pids)),
                _ => self
                    .observer
                    .change(|it, _| it.note(format!("{node} was not searched for orphans."))),
            }
        }
        self.injector.await_undone().await;
    }
}
