//! Ranks on NCCL.
