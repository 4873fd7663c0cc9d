//! The system calls that a sandbox does not get: those that reach past its namespaces, and the
//! large parts of the kernel that no build needs. They fail with ENOSYS, which programs take as
//! "not here" and work around.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

const DENIED: [i64; 14] = [
    libc::SYS_add_key,
    libc::SYS_keyctl,
    libc::SYS_request_key,
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_userfaultfd,
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
    libc::SYS_open_by_handle_at,
    libc::SYS_syslog,
    libc::SYS_setns,
    libc::SYS_fanotify_init,
    // Its flags are behind a pointer, where a filter cannot see them.
    libc::SYS_clone3,
];
/// Others, such as `AF_VSOCK`, are not confined by a network namespace.
const SOCKET_FAMILIES: [i32; 4] = [
    libc::AF_UNIX,
    libc::AF_INET,
    libc::AF_INET6,
    libc::AF_NETLINK,
];
/// x86-64 also takes each call under a second number, with this bit set.
const X32_BIT: i64 = 0x4000_0000;

pub static FILTER: LazyLock<Result<BpfProgram, BackendError>> = LazyLock::new(|| {
    let first_argument = |operation, value: i32| {
        SeccompCondition::new(0, SeccompCmpArgLen::Dword, operation, value as u64)
    };
    let new_user = first_argument(
        SeccompCmpOp::MaskedEq(libc::CLONE_NEWUSER as u64),
        libc::CLONE_NEWUSER,
    )?;
    let other_family = SOCKET_FAMILIES
        .iter()
        .map(|&family| first_argument(SeccompCmpOp::Ne, family))
        .collect::<Result<_, _>>()?;

    let mut rules: BTreeMap<i64, Vec<SeccompRule>> = DENIED.map(|call| (call, Vec::new())).into();
    rules.insert(libc::SYS_socket, vec![SeccompRule::new(other_family)?]);
    for call in [libc::SYS_clone, libc::SYS_unshare] {
        rules.insert(call, vec![SeccompRule::new(vec![new_user.clone()])?]);
    }
    if cfg!(target_arch = "x86_64") {
        let twins: Vec<_> = rules
            .keys()
            .map(|call| (call | X32_BIT, Vec::new()))
            .collect();
        rules.extend(twins);
    }
    let architecture = std::env::consts::ARCH.try_into()?;
    SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        SeccompAction::Errno(libc::ENOSYS as u32),
        architecture,
    )?
    .try_into()
});
