//! A keeper's life while its rank waits as a warm spare.

use ringkeeper_proto::env;
use tokio::time::{Instant, timeout};

use super::protocol::LaunchSpec;
use super::workload::{Workload, WorkloadEvent};
use super::{KILL_INTERVAL, Keeper, receive};
use crate::start_report::StartReport;

const HAS_ENDED: &str = "the parked replacement had ended";

impl Keeper {
    /// Waits for the launch spec that the spare is to take up. `None` dismisses the spare.
    pub(super) async fn stay_parked(&mut self) -> Option<LaunchSpec> {
        loop {
            if self.workload.is_none() {
                self.report_start(StartReport::cold(HAS_ENDED));
            }
            tokio::select! {
                biased;
                event = Workload::next_event(&mut self.workload) => match event {
                    WorkloadEvent::Started { pid, ancestor } => {
                        (self.state.pid, self.state.ancestor) = (Some(pid), Some(ancestor));
                    }
                    WorkloadEvent::Reaped { is_gone: true, .. } => self.workload = None,
                    WorkloadEvent::Reaped { root: Some(_), .. } => self.kill_parked().await,
                    WorkloadEvent::Reaped { .. } => {}
                },
                spec = receive(&mut self.node) => return spec?.ok(),
                () = self.output.pump() => {}
            }
        }
    }

    /// Wakes the spare that was started from `parked`, or else starts `spec` cold.
    pub(super) async fn wake(&mut self, parked: &LaunchSpec, spec: &mut LaunchSpec) {
        let mut woken = spec.clone();
        self.rank_files.expose(&mut woken, &mut self.state);
        let cold_reason = match self.workload {
            Some(_) => find_mismatch(parked, &woken),
            None => Some(HAS_ENDED.into()),
        };
        // What the spare printed while it was parked says nothing of the rank.
        self.output.drain();
        self.output.analyzer = Default::default();
        if let Some(reason) = cold_reason {
            self.kill_parked().await;
            self.start(spec);
            self.report_start(StartReport::cold(&reason));
        } else {
            self.report_start(StartReport { is_warm: true, warning: None });
            self.started = Instant::now();
            self.workload.iter_mut().for_each(|workload| workload.wake(&woken));
        }
    }

    /// Kills a parked rank, without telling the node.
    pub(super) async fn kill_parked(&mut self) {
        while let Some(workload) = &mut self.workload {
            workload.kill();
            let event = timeout(KILL_INTERVAL, Workload::next_event(&mut self.workload)).await;
            if let Ok(WorkloadEvent::Reaped { is_gone: true, .. }) = event {
                self.workload = None;
            }
        }
    }

    fn report_start(&self, report: StartReport) {
        self.state.notes.iter().for_each(|notes| report.write(notes));
    }
}

/// Why a spare that was started from `parked` cannot become the launch `woken`, if it cannot.
fn find_mismatch(parked: &LaunchSpec, woken: &LaunchSpec) -> Option<String> {
    let (before, after) = (parked.variables(), woken.variables());
    let [old_host, new_host] =
        [parked, woken].map(|spec| spec.container.as_ref().map(|it| &it.body.host_config));
    // Only the hook in a Python server takes new arguments, and it cannot unset a variable.
    let is_server = before.contains_key(env::PYTHON_SERVER);
    let is_lost = |name: &&String| is_server && *name != env::PARKED && !after.contains_key(*name);
    if old_host != new_host {
        Some("the container's GPUs, devices or mounts have changed".into())
    } else if !is_server && parked.command != woken.command {
        Some("the command has changed".into())
    } else {
        before.keys().find(is_lost).map(|name| format!("{name} is no longer set"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn spec(port: &str, env: Value) -> LaunchSpec {
        let command = ["server", "--port", port];
        let spec = json!({"command": command, "env": env, "folder": "/", "log": "", "socket": ""});
        serde_json::from_value(spec).unwrap()
    }

    #[test]
    fn only_a_python_server_is_woken_with_other_arguments() {
        let (plain, server) = (json!({}), json!({ env::PYTHON_SERVER: "[]" }));
        assert_eq!(find_mismatch(&spec("1", plain.clone()), &spec("1", plain.clone())), None);
        assert_eq!(find_mismatch(&spec("1", server.clone()), &spec("2", server)), None);
        let mismatch = find_mismatch(&spec("1", plain.clone()), &spec("2", plain));
        assert_eq!(mismatch.unwrap(), "the command has changed");
    }

    #[test]
    fn a_server_that_has_lost_a_variable_starts_cold() {
        let parked = json!({ env::PARKED: "1", env::PYTHON_SERVER: "[]", "NCCL_IB_HCA": "mlx5_0" });
        let woken = json!({ env::PYTHON_SERVER: "[]" });
        let mismatch = find_mismatch(&spec("1", parked), &spec("1", woken));
        assert_eq!(mismatch.unwrap(), "NCCL_IB_HCA is no longer set");
    }
}
