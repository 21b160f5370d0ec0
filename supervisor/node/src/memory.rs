//! Ends ranks before they take the last of the machine's memory.
//!
//! Where the GPU's memory is the host's, exhaustion freezes or resets the machine. So the node acts
//! on the job's floor by itself, and the controller learns of it afterwards.

use std::fs;
use std::sync::Once;

use ringkeeper_fabric::host::Host;
use ringkeeper_proto::node::Alarm;
use ringkeeper_proto::node::alarm::Cause;

use crate::keeper::protocol::Order;
use crate::kept::Kept;

/// If the kernel has to kill something, it should be a rank and not what watches it.
pub(crate) const RANK_OOM_SCORE: i64 = 500;

pub(crate) fn enforce_floors(kept: &mut [Kept]) {
    let is_guarded = |kept: &Kept| kept.terms.memory_floor > 0 && kept.is_alive();
    if !kept.iter().any(is_guarded) {
        return;
    }
    stay_resident();
    let Some(available) = Host::from_env().meminfo("MemAvailable") else { return };
    for kept in kept.iter_mut().filter(|it| is_guarded(it) && available < it.terms.memory_floor) {
        let (available, floor) = (available >> 20, kept.terms.memory_floor >> 20);
        let reason = format!(
            "was ended, as its machine had {available} MiB available and `memory.floor` is {floor} MiB"
        );
        kept.alarm.get_or_insert(Alarm { cause: Cause::Memory.into(), reason });
        kept.order(Order::Dismiss);
    }
}

pub(crate) fn offer_to_the_oom_killer(pid: u32) {
    let _ = fs::write(format!("/proc/{pid}/oom_score_adj"), RANK_OOM_SCORE.to_string());
}

/// Our code is also that of the keepers and the controller, and must not be paged out just when it
/// is needed.
fn stay_resident() {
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
