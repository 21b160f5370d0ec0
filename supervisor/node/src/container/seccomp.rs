//! The seccomp profile of a container that may use io_uring.
//!
//! Docker's API can replace its default profile, but cannot add to it. So this one refuses what the
//! default refuses to a container with our capabilities, except for io_uring's three calls. The
//! default lists what is allowed, so only that one also refuses the calls of future kernels.

use serde_json::{Value, json};

/// The calls that always fail, by what they would reach.
const REFUSED: [&str; 7] = [
    // Mounts and namespaces.
    "fsconfig fsmount fsopen fspick listns mount mount_setattr move_mount open_by_handle_at \
     open_tree open_tree_attr pivot_root setdomainname sethostname setns umount umount2 unshare",
    // The kernel and the hardware.
    "bpf delete_module finit_module init_module ioperm iopl kexec_file_load kexec_load \
     lookup_dcookie perf_event_open reboot syslog vhangup",
    // The machine's clock, swap, quotas, accounting and security modules.
    "acct clock_settime clock_settime64 fanotify_init file_getattr file_setattr \
     lsm_get_self_attr lsm_list_modules lsm_set_self_attr quotactl quotactl_fd settimeofday stime \
     swapoff swapon",
    // The kernel's keyrings.
    "add_key keyctl request_key",
    // Other processes, and the placement of memory.
    "get_mempolicy kcmp mbind migrate_pages move_pages pidfd_getfd process_madvise set_mempolicy \
     set_mempolicy_home_node userfaultfd",
    // Obsolete calls.
    "_sysctl create_module get_kernel_syms nfsservctl query_module sysfs uselib ustat",
    // Execution domains. The default allows a few, which no engine asks for.
    "personality",
];
const NAMESPACE_FLAGS: [i32; 7] = [
    libc::CLONE_NEWCGROUP,
    libc::CLONE_NEWIPC,
    libc::CLONE_NEWNET,
    libc::CLONE_NEWNS,
    libc::CLONE_NEWPID,
    libc::CLONE_NEWUSER,
    libc::CLONE_NEWUTS,
];
const REFUSED_SOCKETS: [i32; 10] = [
    libc::AF_ALG,
    libc::AF_ATMSVC,
    libc::AF_CAIF,
    libc::AF_DECnet,
    libc::AF_ECONET,
    libc::AF_IEEE802154,
    libc::AF_IRDA,
    libc::AF_ISDN,
    libc::AF_VSOCK,
    libc::AF_WANPIPE,
];

/// The entry of Docker's `SecurityOpt` that sets the profile.
pub(super) fn allowing_io_uring() -> String {
    let refuse = |names: Vec<&str>, errno: i32, arguments: Value| json!({"names": names, "action": "SCMP_ACT_ERRNO", "errnoRet": errno, "args": arguments});
    let mut rules = vec![
        refuse(REFUSED.iter().flat_map(|it| it.split(' ')).collect(), libc::EPERM, json!([])),
        // A filter cannot see this call's flags. The C library falls back to `clone` on ENOSYS.
        refuse(vec!["clone3"], libc::ENOSYS, json!([])),
    ];
    rules.extend(NAMESPACE_FLAGS.map(|flag| {
        let is_set =
            json!({"index": 0, "op": "SCMP_CMP_MASKED_EQ", "value": flag, "valueTwo": flag});
        refuse(vec!["clone"], libc::EPERM, json!([is_set]))
    }));
    rules.extend(REFUSED_SOCKETS.map(|family| {
        // The kernel reads only the low 32 bits of the argument.
        let is_it =
            json!({"index": 0, "op": "SCMP_CMP_MASKED_EQ", "value": u32::MAX, "valueTwo": family});
        refuse(vec!["socket"], libc::EPERM, json!([is_it]))
    }));
    format!("seccomp={}", json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": rules}))
}
