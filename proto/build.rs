//! Compiles the .proto files with protox, so that building needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=ringkeeper");
    let files = ["engine", "gateway", "machines", "node", "operator", "rank"];
    let descriptors = protox::compile(files.map(|file| format!("ringkeeper/{file}.proto")), ["."])?;
    tonic_prost_build::configure()
        .btree_map(".")
        // What `--json` prints is these messages.
        .type_attribute(".ringkeeper.operator", "#[derive(serde::Serialize)]")
        .compile_fds(descriptors)?;
    Ok(())
}
