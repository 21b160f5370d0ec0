//! `supervisor run` and the Python SDK.
