//! The NCCL plugin that writes the counter page for programs that know nothing of us.
