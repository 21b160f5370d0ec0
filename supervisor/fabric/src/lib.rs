//! What is known of NCCL, GPUs and networks.
