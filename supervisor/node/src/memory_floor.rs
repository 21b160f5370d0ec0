//! Ends ranks before they take the last of the machine's memory.
//!
//! Where the GPU's memory is the host's, exhaustion freezes or resets the machine. So the node acts
//! on the job's floor by itself, and the controller learns of it afterwards.

use std::fs;
use std::sync::Once;

use ringkeeper_fabric::host::Host;
use ringkeeper_proto::node::Alarm;
use ringkeeper_proto::node::alarm::Cause;

use crate::launch_rules::Order;
use crate::managed_process::ManagedProcess;
use crate::warm_spares::WarmSpares;

/// The `oom_score_adj` of ranks, so that the kernel kills a rank before the daemons that watch it.
pub(crate) const RANK_OOM_SCORE: i64 = 500;

/// Ends the warm spares first, and then the ranks if that has not freed enough.
pub(crate) fn enforce_floors(managed: &mut [ManagedProcess], spares: &mut WarmSpares) {
    let is_guarded =
        |managed: &ManagedProcess| managed.requirements.memory_floor > 0 && managed.is_alive();
    if !managed.iter().any(is_guarded) {
        return;
    }
    lock_own_memory();
    let Some(available) = available() else { return };
    let floors = managed.iter().filter(|it| is_guarded(it)).map(|it| it.requirements.memory_floor);
    let Some(highest) = floors.max().filter(|floor| available < *floor) else { return };
    // Below half of the floor there is no time to wait for the spares' memory.
    if spares.free_memory(managed) && available >= highest / 2 {
        return;
    }
    for managed in
        managed.iter_mut().filter(|it| is_guarded(it) && available < it.requirements.memory_floor)
    {
        let (available, floor) = (available >> 20, managed.requirements.memory_floor >> 20);
        let reason = format!(
            "was ended, as its machine had {available} MiB available and `memory.floor` is {floor} MiB"
        );
        managed.alarm.get_or_insert(Alarm { cause: Cause::Memory.into(), reason });
        managed.order(Order::Dismiss);
    }
}

/// The machine's available memory, in bytes.
pub(crate) fn available() -> Option<u64> {
    Host::from_env().meminfo("MemAvailable")
}

pub(crate) fn raise_oom_score(pid: u32) {
    let _ = fs::write(format!("/proc/{pid}/oom_score_adj"), RANK_OOM_SCORE.to_string());
}

/// Keeps our code from being paged out just when it is needed. Keepers and the controller run the
/// same code.
fn lock_own_memory() {
    static LOCKED: Once = Once::new();
    LOCKED.call_once(|| {
        // SAFETY: it changes only where our pages are kept.
        if unsafe { libc::mlockall(libc::MCL_CURRENT) } != 0 {
            tracing::warn!(
                "cannot lock itself in memory; raise `ulimit -l` to be safe from paging"
            );
        }
    });
}
