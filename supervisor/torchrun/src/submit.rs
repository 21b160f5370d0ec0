//! Builds the job for a command line, and submits it under a name that is free.

use ringkeeper_client::Failure;
use ringkeeper_client::job::JobBuilder;
use ringkeeper_core::DEFAULT_RESTART_BUDGET;
use ringkeeper_core::spec::{IdleTimeout, loads_python_hook};
use ringkeeper_host::Home;
use ringkeeper_machine::Settings;
use ringkeeper_machine::run_homes::merged;

use crate::command_file::LocalCommand;
use crate::flags::NodeRange;
use crate::plan::Plan;

/// Submits the job in `home`, and returns the run's number. `nodes` are ordered by node rank.
pub async fn submit(
    user_home: &Home,
    home: &Home,
    plan: &Plan,
    command: &LocalCommand,
    nodes: &[String],
) -> Result<u64, Failure> {
    let (client, machine) = (ringkeeper_machine::client(home), Settings::load(home)?.machine());
    let submit_as = async |name: &str| {
        let path = plan.folder.join("supervisor-run.toml").display().to_string();
        let job = build(plan, name, command.id(), nodes)
            .build(home, path)
            .map_err(|error| Failure::bad_input(error.in_file("the job of this command line")))?;
        Ok(client.submit(&job, &machine, false).await?.run)
    };
    let name = plan.name();
    let is_taken = async || merged::is_name_taken(user_home, &name).await;
    submit_under_free_name(&name, command.id(), is_taken, submit_as).await
}

/// Adds the `suffix` if a job has the `name`, since one script may run several times at once.
async fn submit_under_free_name(
    name: &str,
    suffix: &str,
    is_taken: impl AsyncFn() -> bool,
    submit_as: impl AsyncFn(&str) -> Result<u64, Failure>,
) -> Result<u64, Failure> {
    if !is_taken().await {
        match submit_as(name).await {
            // Another command was quicker. Only a refusal proves that our job was not stored.
            Err(refusal) if refusal.is_bad_input() && is_taken().await => {}
            outcome => return outcome,
        }
    }
    submit_as(&format!("{name}-{suffix}")).await
}

fn build(plan: &Plan, name: &str, command_id: &str, nodes: &[String]) -> JobBuilder {
    let Plan { args, ranks_per_node, .. } = plan;
    // Each machine has its own copy of this program, which its node puts on the ranks' PATH.
    let program = if nodes.len() == 1 {
        ringkeeper_host::program::path().display().to_string()
    } else {
        "supervisor".into()
    };
    let default_store = || format!("checkpoints/{}", plan.name().replace('/', "_"));
    let store = args.extra.checkpoint_store.clone().unwrap_or_else(default_store);
    let NodeRange { min, max } = args.nnodes;

    let mut job = JobBuilder::default()
        .set_literal("name", name)
        .set_literals("command", &[&program, "hook", "--line", command_id])
        .set("nodes", format!("{min}:{max}"))
        .set_literals("on", nodes)
        .set("ranks_per_node", *ranks_per_node)
        .set_literal("checkpoint.store", &store)
        .set("restart.warm", !args.extra.no_warm_restart && loads_python_hook(&plan.command))
        .set_literal("env.ROLE_NAME", &args.role)
        .set("env.ROLE_RANK", "{rank}")
        .set("env.ROLE_WORLD_SIZE", "{world_size}")
        .set("env.GROUP_WORLD_SIZE", "{nodes}")
        .set_literal("env.TORCHELASTIC_RUN_ID", &plan.run_id)
        .set("env.TORCHELASTIC_RESTART_COUNT", "{restarts}")
        .set(
            "env.TORCHELASTIC_MAX_RESTARTS",
            args.max_restarts.unwrap_or(DEFAULT_RESTART_BUDGET).to_string(),
        )
        // Rank 0 hosts the store, so each epoch has an empty one.
        .set("env.TORCHELASTIC_USE_AGENT_STORE", "False");
    job = match args.max_restarts {
        Some(limit) => job.set("restart.limit", limit),
        None => job.set("restart.budget", DEFAULT_RESTART_BUDGET).set("restart.start_budget", 1),
    };
    let timeouts = [
        ("timeouts.silent", args.extra.silent_timeout),
        ("timeouts.collective", args.extra.collective_timeout),
        ("timeouts.busy", args.extra.busy_timeout),
        ("timeouts.stop", Some(plan.shutdown_timeout)),
    ];
    for (key, timeout) in timeouts.into_iter().filter_map(|(key, it)| Some((key, it?))) {
        job = job.set_duration(key, timeout);
    }
    job = match args.extra.idle_timeout.unwrap_or_default() {
        IdleTimeout::Auto => job,
        IdleTimeout::Fixed(timeout) => job.set_duration("timeouts.idle", timeout),
        IdleTimeout::Off => job.set("timeouts.idle", "off"),
    };
    // On one machine the old rank 0 is gone before the new ranks start, so its port can stay.
    if let Some(port) = args.master_port.filter(|port| *port != 0 && max == 1) {
        job = job
            .set_literal("env.MASTER_ADDR", args.master_addr.as_deref().unwrap_or("127.0.0.1"))
            .set("env.MASTER_PORT", port.to_string());
    }
    job
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    /// The names that are tried if the first submission fails with `failure`, and another job has
    /// the name once `taken_after` submissions have been made.
    async fn names_tried(failure: fn() -> Failure, taken_after: usize) -> Vec<String> {
        let tried = RefCell::new(Vec::new());
        let submit_as = async |name: &str| {
            tried.borrow_mut().push(name.to_owned());
            if name == "train" { Err(failure()) } else { Ok(1) }
        };
        let is_taken = async || tried.borrow().len() >= taken_after;
        let _ = submit_under_free_name("train", "1a", is_taken, submit_as).await;
        tried.into_inner()
    }

    #[tokio::test]
    async fn a_job_is_renamed_only_if_its_name_is_taken() {
        let (refused, unanswered) = (|| Failure::bad_input("no"), || Failure::failed("timeout"));
        assert_eq!(names_tried(refused, 0).await, ["train-1a"]);
        assert_eq!(names_tried(refused, 1).await, ["train", "train-1a"]);
        assert_eq!(names_tried(refused, usize::MAX).await, ["train"]);
        // The job that has the name may be this one, whose receipt was lost.
        assert_eq!(names_tried(unanswered, 1).await, ["train"]);
    }
}
