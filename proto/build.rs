//! Compiles the .proto files with protox, so that building needs no `protoc`.

use protox::prost_reflect::prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=ringkeeper");
    let files = ["engine", "fault", "gateway", "machines", "node", "operator", "rank", "task"];
    let descriptors = protox::compile(files.map(|file| format!("ringkeeper/{file}.proto")), ["."])?;
    let mut bare = descriptors.clone();
    bare.file.iter_mut().for_each(|file| file.source_code_info = None);
    std::fs::write(std::env::var("OUT_DIR")? + "/descriptors.bin", bare.encode_to_vec())?;
    tonic_prost_build::configure()
        .btree_map(".")
        // What `--json` prints is these messages.
        .type_attribute(".ringkeeper.operator", "#[derive(serde::Serialize)]")
        // A controller of release 0.1.0 sends a container as JSON.
        .type_attribute(".ringkeeper.node.Container", "#[derive(serde::Deserialize)]")
        .field_attribute("node.Container.allows_io_uring", "#[serde(default)]")
        .type_attribute("node.Container.Entrypoint", "#[serde(transparent)]")
        // The `doctor` of release 0.1.0 sends its request as JSON.
        .type_attribute(".ringkeeper.task.CheckRequest", "#[derive(serde::Deserialize)]")
        // So does its `drill`.
        .type_attribute(".ringkeeper.fault", "#[derive(serde::Deserialize)]")
        .compile_fds(descriptors)?;
    Ok(())
}
