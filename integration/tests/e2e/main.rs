//! The product as its users meet it: real processes, real signals.

mod alarms;
mod cgroups;
mod checkpoint_commands;
mod checkpointed_jobs;
mod children;
mod cluster;
mod containers;
mod daemons;
mod damaged_state;
mod diagnosis;
mod drills;
mod engines;
mod job_files;
mod launching;
mod lifetime;
mod machines;
mod nccl;
mod observing;
mod performance;
mod placement;
mod restart_rules;
mod sdk_ranks;
mod serving;
mod torch;
mod unmodified_ranks;

/// Three ranks that use the SDK, with short timeouts.
fn ring_job(arguments: &[&str]) -> String {
    let command: Vec<_> = ["test-rank"].iter().chain(arguments).collect();
    format!(
        "command = {command:?}\nranks_per_node = 3\n[timeouts]\nsilent = '2s'\ncollective = '2s'\n"
    )
}

/// Ranks that run a shell script and know nothing of us.
fn shell_job(ranks: u32, script: &str) -> String {
    format!("command = ['sh', '-c', '''{script}''']\nranks_per_node = {ranks}\n")
}
