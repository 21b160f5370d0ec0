//! Asynchronous, incremental, verified checkpoints on any object store.
