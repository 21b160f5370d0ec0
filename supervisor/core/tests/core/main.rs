//! Tests of the state machine, on a clock that advances only when a test says so.

mod blame;
mod child_processes;
mod departures;
mod evidence;
mod gateways;
mod harness;
mod history;
mod idle_jobs;
mod job_file;
mod nccl_waits;
mod nodes;
mod outages;
mod patience;
mod persistent_roles;
mod quarantine;
mod ras;
mod rendezvous;
mod restart_budget;
mod roles;
mod signals;
mod slow_ranks;
mod start_phases;
mod store_outage;
mod transport;
mod warm_starts;
mod wire_names;
