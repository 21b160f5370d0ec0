//! Watches the foreground commands that runs must not outlive.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use ringkeeper_core::{Job, Owner, RunId};
use ringkeeper_host::process::Identity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

#[derive(Default)]
pub(crate) struct Owners(BTreeMap<RunId, Option<OwnedFd>>);

impl Owners {
    /// The runs whose owner has ended since the last call.
    pub fn orphans<'a>(&mut self, live: impl Iterator<Item = &'a Job>) -> Vec<RunId> {
        let mut known = std::mem::take(&mut self.0);
        let mut orphans = Vec::new();
        for job in live {
            let Some(Owner { boot_id, pid, start_ticks }) = &job.origin.owner else { continue };
            let watch = || {
                Identity { boot_id: boot_id.clone(), pid: *pid, start_ticks: *start_ticks }.watch()
            };
            let (is_news, fd) = match known.remove(&job.run) {
                Some(fd) => (fd.is_some(), fd),
                None => (true, watch()),
            };
            let fd = fd.filter(|fd| !has_ended(fd));
            if is_news && fd.is_none() {
                orphans.push(job.run);
            }
            self.0.insert(job.run, fd);
        }
        orphans
    }
}

fn has_ended(process: &OwnedFd) -> bool {
    poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}
