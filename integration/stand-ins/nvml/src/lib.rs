//! An NVML that tests can script.
