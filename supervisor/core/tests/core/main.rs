//! Stories told to the state machine, in which no time passes but what they say.

mod blame;
mod job_file;
mod nodes;
mod stage;
mod store;
