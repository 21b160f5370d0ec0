//! The folder in which a job's containers keep what they compile, and its limit.
//!
//! The folder is cut down once for each run, before its first container starts, so that nothing is
//! taken from a running engine and no restart waits. That is done in a container of the job's own
//! image, because the files mostly belong to root.

use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use bollard::models::{ContainerCreateBody, HostConfig};
use futures_util::StreamExt;
use ringkeeper_host::Lock;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::task::spawn_blocking;

use super::docker::{Docker, remove_by_marker};
use super::spec::{ContainerSpec, PROGRAM};

/// The folder's path in a container.
pub(super) const FOLDER: &str = "/ringkeeper/cache";
/// The variable by which each library is told where to cache, and its place in the folder.
pub(super) const VARIABLES: [(&str, &str); 15] = [
    ("VLLM_CACHE_ROOT", "vllm"),
    ("SGLANG_CACHE_DIR", "sglang"),
    ("SGLANG_JIT_CACHE_DIR", "sglang-jit"),
    ("TRITON_CACHE_DIR", "triton"),
    ("TORCHINDUCTOR_CACHE_DIR", "inductor"),
    ("TORCH_EXTENSIONS_DIR", "torch-extensions"),
    ("FLASHINFER_WORKSPACE_BASE", "flashinfer"),
    ("CUDA_CACHE_PATH", "cuda"),
    ("CUTE_DSL_CACHE_DIR", "cute"),
    ("B12X_CUTE_COMPILE_CACHE_DIR", "b12x"),
    ("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", "flash-attention"),
    ("DG_JIT_CACHE_DIR", "deep-gemm"),
    ("HUMMING_CACHE_DIR", "humming"),
    ("TILELANG_CACHE_DIR", "tilelang"),
    ("TVM_FFI_CACHE_DIR", "tvm-ffi"),
];
/// The place of an engine's KV cache. Each of its files stands alone, which a compiler's do not.
const KV_FOLDER: &str = "kv";

/// The limit on a job's folder. Its field names are part of the keeper protocol.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CacheLimit {
    /// The folder's path on the node.
    pub folder: PathBuf,
    pub bytes: u64,
    pub run: u64,
}

/// Prunes the folder of a rank that is about to start, if that is due. The rank starts even if this
/// fails, and its log then says so.
pub(super) async fn prune(docker: &Docker, rank: &ContainerSpec, log: &mut pipe::Sender) {
    let Some(limit) = rank.cache_limit.clone() else { return };
    let body = limit.pruner(&rank.body);
    let Ok(Ok(Some(_lock))) = spawn_blocking(move || limit.claim()).await else { return };
    match super::create_and_start(docker, rank, body).await {
        Ok(mut attached) => {
            while let Some(Ok(chunk)) = attached.output.next().await {
                let _ = log.write_all(chunk.as_ref()).await;
            }
        }
        Err(error) => {
            let warning = format!("warning: `container.cache_limit` was not applied: {error}\n");
            let _ = log.write_all(warning.as_bytes()).await;
        }
    }
    remove_by_marker(rank.marker.clone()).await;
}

impl CacheLimit {
    /// Waits for any other keeper that is pruning. If the folder has yet to be pruned for this run,
    /// that falls to the caller, who holds the lock meanwhile.
    fn claim(&self) -> io::Result<Option<Lock>> {
        let (stamp, run) = (self.folder.join(".pruned-for-run"), self.run.to_string());
        let lock = Lock::wait(&self.folder.join(".lock"))?;
        if fs::read_to_string(&stamp).is_ok_and(|it| it == run) {
            return Ok(None);
        }
        fs::write(stamp, run).map(|()| Some(lock))
    }

    /// The request for the container that prunes the folder of the rank that `body` describes.
    fn pruner(&self, body: &ContainerCreateBody) -> ContainerCreateBody {
        let mut mounts = body.host_config.clone().and_then(|it| it.mounts).unwrap_or_default();
        mounts.retain(|it| matches!(it.target.as_deref(), Some(PROGRAM | FOLDER)));
        let host = HostConfig {
            network_mode: Some("none".into()),
            mounts: Some(mounts),
            ..HostConfig::default()
        };
        let command = [PROGRAM, "prune-cache", FOLDER, &self.bytes.to_string()];
        ContainerCreateBody {
            image: body.image.clone(),
            user: body.user.clone(),
            labels: body.labels.clone(),
            entrypoint: Some(command.map(String::from).into()),
            host_config: Some(host),
            ..ContainerCreateBody::default()
        }
    }
}

/// Cuts a job's cache folder down to `limit` bytes, and returns how many it has freed.
///
/// While the compile caches alone are too large, the largest is removed whole. The KV cache keeps
/// as many of its newest files as then fit.
pub fn prune_cache(folder: &Path, limit: u64) -> io::Result<u64> {
    let mut compiled = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() && entry.file_name() != KV_FOLDER {
            compiled.push((files(&entry.path()).map(|it| it.bytes).sum::<u64>(), entry.path()));
        }
    }
    compiled.sort();
    let mut blocks: Vec<_> = files(&folder.join(KV_FOLDER)).collect();
    blocks.sort_by_key(|it| std::cmp::Reverse(it.modified));

    let (mut kept, mut freed) = (0, 0);
    for (bytes, path) in compiled {
        if kept + bytes <= limit {
            kept += bytes;
        } else {
            fs::remove_dir_all(path)?;
            freed += bytes;
        }
    }
    for File { path, bytes, .. } in blocks {
        kept += bytes;
        if kept > limit {
            fs::remove_file(path)?;
            freed += bytes;
        }
    }
    Ok(freed)
}

struct File {
    path: PathBuf,
    bytes: u64,
    modified: SystemTime,
}

/// The files under a folder. Links are not followed.
fn files(folder: &Path) -> impl Iterator<Item = File> + use<> {
    let entries = walkdir::WalkDir::new(folder).follow_root_links(false).into_iter().flatten();
    entries.filter(|it| it.file_type().is_file()).filter_map(|entry| {
        let facts = entry.metadata().ok()?;
        Some(File { bytes: facts.len(), modified: facts.modified().ok()?, path: entry.into_path() })
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// The files that are left of these, which are listed oldest first with their sizes.
    fn left_of(sizes: &[(&'static str, usize)], limit: u64) -> Vec<&'static str> {
        let folder = tempfile::tempdir().unwrap();
        for ((name, size), second) in sizes.iter().zip(1..) {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, vec![0; *size]).unwrap();
            let modified = SystemTime::UNIX_EPOCH + Duration::from_secs(second);
            fs::File::open(path).unwrap().set_modified(modified).unwrap();
        }
        let freed = prune_cache(folder.path(), limit).unwrap();
        let (left, gone): (Vec<_>, Vec<_>) =
            sizes.iter().partition(|(name, _)| folder.path().join(name).exists());
        assert_eq!(freed, gone.iter().map(|(_, size): &(_, usize)| *size as u64).sum::<u64>());
        left.into_iter().map(|(name, _)| name).collect()
    }

    #[test]
    fn old_contexts_go_first_and_a_compile_cache_goes_only_whole() {
        let sizes =
            [("triton/a", 10), ("vllm/a/b", 20), ("vllm/c", 20), ("kv/m/old", 5), ("kv/new", 5)];
        assert_eq!(left_of(&sizes, 60).len(), 5);
        assert_eq!(left_of(&sizes, 59), ["triton/a", "vllm/a/b", "vllm/c", "kv/new"]);
        assert_eq!(left_of(&sizes, 49), ["triton/a", "kv/m/old", "kv/new"]);
        assert_eq!(left_of(&sizes, 0), [""; 0]);
    }

    #[test]
    fn the_folder_is_pruned_once_for_each_run() {
        let folder = tempfile::tempdir().unwrap();
        let is_due = |run| {
            CacheLimit { folder: folder.path().into(), bytes: 0, run }.claim().unwrap().is_some()
        };
        assert_eq!([1, 1, 2, 2].map(is_due), [true, false, true, false]);
    }
}
