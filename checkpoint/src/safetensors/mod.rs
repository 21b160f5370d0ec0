//! Between a store and a safetensors file, a few megabytes at a time.

mod export;
mod header;
mod import;
