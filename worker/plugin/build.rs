fn main() {
    // NCCL closes the plugin with its last communicator, and opens it again for the next.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
