//! A tensor-parallel Llama server that survives the loss of any rank.
