//! Writes the job file of a plan, and submits it.

use ringkeeper_host::Home;

use super::hook;
use super::line::Line;
use super::plan::Plan;
use crate::client::Client;
use crate::failure::Failure;
use crate::machine::Settings;
use crate::{daemons, job_file, up};

/// The restart budget of a job file, which ranks are told in place of `--max-restarts`.
const BUDGET: u32 = 5;

/// Returns the run's number. `nodes` are in the order of their ranks.
pub async fn submit(
    home: &Home,
    plan: &Plan,
    line: &Line,
    nodes: &[String],
) -> Result<u64, Failure> {
    let (client, machine) = (Client::new(home), Settings::load(home)?.machine());
    let submit_as = async |name: &str| {
        let path = plan.folder.join("supervisor-run.toml").display().to_string();
        let job = job_file::from_text(home, path, &text(plan, name, line.id(), nodes))
            .map_err(|error| Failure::bad_input(error.in_file("the job of this command line")))?;
        Ok(up::submit(&client, &job, machine.clone(), false).await?.run)
    };
    let name = plan.name();
    match submit_as(&name).await {
        // As with torchrun, one script may run several times at once.
        Err(_) if client.has_live_jobs().await => submit_as(&format!("{name}-{}", line.id())).await,
        outcome => outcome,
    }
}

/// The user's words go in as variables, whose braces are never taken for placeholders.
fn text(plan: &Plan, name: &str, line: &str, nodes: &[String]) -> String {
    let Plan { args, ranks_per_node, .. } = plan;
    let quote = |text: &str| serde_json::Value::from(text).to_string().replace('\x7f', "\\u007f");
    // Other machines have their own copy, which is on their ranks' PATH.
    let program = if nodes.len() == 1 {
        daemons::program().display().to_string()
    } else {
        "supervisor".into()
    };
    let default_store = || format!("checkpoints/{}", plan.name().replace('/', "_"));
    let store = args.own.checkpoint_store.clone().unwrap_or_else(default_store);
    let (least, most) = (args.nnodes.least, args.nnodes.most);
    let is_warm = !args.own.no_warm_restart && hook::can_park(&plan.command);

    let mut lines = vec![
        r#"name = "{vars.name}""#.into(),
        format!(r#"command = ["{{vars.program}}", "hook", "--line", "{line}"]"#),
        format!(r#"nodes = "{least}:{most}""#),
        format!("on = {nodes:?}"),
        format!("ranks_per_node = {ranks_per_node}"),
        r#"checkpoint.store = "{vars.store}""#.into(),
        format!("restart.warm = {is_warm}"),
        match args.max_restarts {
            Some(limit) => format!("restart.limit = {limit}"),
            None => format!("restart.budget = {BUDGET}\nrestart.start_budget = 1"),
        },
    ];
    let timeouts = [
        ("silent", args.own.silent_timeout),
        ("collective", args.own.collective_timeout),
        ("busy", args.own.busy_timeout),
        ("stop", Some(plan.shutdown_timeout)),
    ];
    lines.extend(timeouts.iter().filter_map(|(key, timeout)| {
        Some(format!(r#"timeouts.{key} = "{}ms""#, timeout.as_ref()?.as_millis()))
    }));

    let mut vars = vec![
        ("name", name),
        ("program", &program),
        ("store", &store),
        ("role", &args.role),
        ("id", &plan.run_id),
    ];
    let mut env = vec![
        ("ROLE_NAME", "{vars.role}".into()),
        ("ROLE_RANK", "{rank}".into()),
        ("ROLE_WORLD_SIZE", "{world_size}".into()),
        ("GROUP_WORLD_SIZE", "{nodes}".into()),
        ("TORCHELASTIC_RUN_ID", "{vars.id}".into()),
        ("TORCHELASTIC_RESTART_COUNT", "{restarts}".into()),
        ("TORCHELASTIC_MAX_RESTARTS", args.max_restarts.unwrap_or(BUDGET).to_string()),
        // Rank 0 hosts the store, so each epoch has an empty one.
        ("TORCHELASTIC_USE_AGENT_STORE", "False".into()),
    ];
    // On one machine the old rank 0 is gone before the new ranks start, so its port can stay.
    if let Some(port) = args.master_port.filter(|port| *port != 0 && most == 1) {
        vars.push(("master", args.master_addr.as_deref().unwrap_or("127.0.0.1")));
        env.extend([("MASTER_ADDR", "{vars.master}".into()), ("MASTER_PORT", port.to_string())]);
    }
    lines.extend(vars.iter().map(|(key, value)| format!("vars.{key} = {}", quote(value))));
    lines.extend(env.iter().map(|(key, value)| format!("env.{key} = {}", quote(value))));
    lines.join("\n")
}
