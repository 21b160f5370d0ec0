//! The native half of the Python SDK. Users import the `ringkeeper` package, which wraps this
//! module.

#![warn(missing_docs)]

mod checkpoints;
mod deadline;
mod progress;
mod ring;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

pyo3::create_exception!(
    ringkeeper,
    CheckpointError,
    PyRuntimeError,
    "A checkpoint could not be saved or restored. No committed one was harmed."
);

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::CheckpointError;
    #[pymodule_export]
    use super::checkpoints::Checkpointer;
    #[pymodule_export]
    use super::deadline::KillTimer;
    #[pymodule_export]
    use super::progress::{Busy, step};
    #[pymodule_export]
    use super::ring::{Epoch, run};

    /// Sends warnings to standard error, since nothing else reports a save that fails in the
    /// background.
    #[pymodule_init]
    fn show_warnings(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        let log = tracing_subscriber::fmt().with_writer(std::io::stderr).without_time();
        let _ = log.with_max_level(tracing_subscriber::filter::LevelFilter::WARN).try_init();
        Ok(())
    }
}
