//! Against the real header and library, as far as they go with no GPU.

use std::io::Write;
use std::mem::offset_of;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use super::*;

fn wheel() -> PathBuf {
    library::wheel().expect("NVIDIA's NCCL wheel, which scripts/test installs")
}

/// Whether C accepts `claims` after nccl.h, which needs only two types from CUDA.
fn compile(claims: &str) -> Result<(), String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(
        folder.path().join("cuda_runtime.h"),
        "typedef void *cudaStream_t, *cudaEvent_t;",
    )
    .unwrap();
    std::fs::write(folder.path().join("cuda_fp16.h"), "").unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-fsyntax-only", "-x", "c", "-", "-include", "stddef.h", "-include", "nccl.h"]);
    cc.arg("-I").arg(folder.path()).arg("-I").arg(wheel().join("include"));
    let mut cc = cc.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    cc.stdin.take().unwrap().write_all(claims.as_bytes()).unwrap();
    let output = cc.wait_with_output().unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8(output.stderr).unwrap()) }
}

fn equal(name: &str, ours: i64) -> String {
    format!("_Static_assert({name} == {ours}, \"{name}\");\n")
}

#[test]
fn our_layouts_and_constants_are_those_of_the_header() {
    let fields = [
        ("size", offset_of!(Config, size)),
        ("magic", offset_of!(Config, magic)),
        ("version", offset_of!(Config, version)),
        ("blocking", offset_of!(Config, blocking)),
        ("cgaClusterSize", offset_of!(Config, cga_cluster_size)),
        ("minCTAs", offset_of!(Config, min_ctas)),
        ("maxCTAs", offset_of!(Config, max_ctas)),
        ("netName", offset_of!(Config, net_name)),
        ("splitShare", offset_of!(Config, split_share)),
        ("trafficClass", offset_of!(Config, traffic_class)),
        ("commName", offset_of!(Config, comm_name)),
        ("collnetEnable", size_of::<Config>()),
    ];
    let constants = [
        ("NCCL_API_MAGIC", Config::NON_BLOCKING.magic.into()),
        ("NCCL_CONFIG_UNDEF_INT", Config::UNSET.into()),
        ("sizeof(ncclUniqueId)", size_of::<NcclId>() as i64),
        ("sizeof(ncclResult_t)", size_of::<Status>() as i64),
        ("ncclSuccess", SUCCESS.into()),
        ("ncclInProgress", IN_PROGRESS.into()),
        ("ncclSum", ncclRedOp_t::ncclSum as i64),
        ("ncclUint8", data_type(DataType::U8) as i64),
        ("ncclFloat16", data_type(DataType::F16) as i64),
        ("ncclBfloat16", data_type(DataType::BF16) as i64),
        ("ncclFloat32", data_type(DataType::F32) as i64),
    ];
    let fields =
        fields.map(|(name, at)| equal(&format!("offsetof(ncclConfig_t, {name})"), at as i64));
    let constants = constants.map(|(name, ours)| equal(name, ours));
    assert_eq!(compile(&(fields.concat() + &constants.concat())), Ok(()));
    assert!(compile(&equal("ncclInProgress", 6)).is_err(), "a false claim must fail");
}

#[test]
fn the_real_library_has_every_symbol_and_makes_a_new_id_each_time() {
    // SAFETY: no other test reads the environment from C. This keeps an id's listener on loopback.
    unsafe { std::env::set_var("NCCL_SOCKET_IFNAME", "lo") };
    let nccl = Nccl::open(&wheel().join("lib/libnccl.so.2")).unwrap();
    let version = nccl.version().replace('.', ", ");
    let code = format!("NCCL_VERSION({version})");
    assert_eq!(compile(&format!("_Static_assert({code} == NCCL_VERSION_CODE, \"\");")), Ok(()));
    assert_ne!(nccl.fresh_id().unwrap(), nccl.fresh_id().unwrap());
    assert!(nccl.error("try", 5).to_string().contains("NCCL could not try: invalid usage"));
}

#[test]
fn a_library_that_is_absent_or_is_not_nccl_is_an_error() {
    let error = |path: &str| Nccl::open(path.as_ref()).unwrap_err().to_string();
    assert!(error("/nowhere/libnccl.so.2").contains("No such file"));
    assert_eq!(error("libm.so.6"), "libm.so.6 lacks ncclGetVersion; install NCCL 2.14 or newer");
}
