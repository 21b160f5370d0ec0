//! Keeps a replacement ready for each rank of a job that restarts warm.
//!
//! A parked keeper has no socket and is never adopted: it ends with its link, and the next daemon
//! parks another.

use ringkeeper_proto::env;
use ringkeeper_proto::node::{Launch, Slot};
use tokio::process::Child;

use crate::keeper::protocol::{Charge, Link};
use crate::launcher::Launcher;
use crate::token::Token;

#[derive(Default)]
pub(crate) struct Parking(Vec<Parked>);

struct Parked {
    /// That of the rank that it is to replace.
    slot: Slot,
    command: Vec<String>,
    /// Until it is dismissed.
    link: Option<Link>,
    keeper: Child,
}

impl Parking {
    pub async fn park(&mut self, launcher: &mut Launcher, slot: Slot, launch: &Launch) {
        self.dismiss(|other| is_same_rank(other, slot));
        let Ok(mut charge) = launcher.charge(Token::new(slot), launch) else { return };
        charge.is_parked = true;
        charge.env.insert(env::PARKED.into(), "1".into());
        match launcher.launch(&charge).await {
            Ok((link, keeper)) => {
                self.0.push(Parked { slot, command: charge.command, link: Some(link), keeper });
            }
            Err(error) => tracing::warn!("cannot park a replacement: {error}"),
        }
    }

    /// `None` if none is parked that could run this charge.
    pub async fn wake(&mut self, slot: Slot, charge: &Charge) -> Option<Link> {
        let fits = |it: &Parked| {
            is_same_rank(it.slot, slot) && it.command == charge.command && it.link.is_some()
        };
        let mut link = self.0.remove(self.0.iter().position(fits)?).link?;
        link.send(charge).await.ok().map(|()| link)
    }

    pub fn dismiss(&mut self, is_unwanted: impl Fn(Slot) -> bool) {
        self.0.iter_mut().filter(|it| is_unwanted(it.slot)).for_each(|it| it.link = None);
    }

    /// The runs of all whose keepers have yet to exit.
    pub fn runs(&mut self) -> Vec<u64> {
        self.0.retain_mut(|parked| matches!(parked.keeper.try_wait(), Ok(None)));
        self.0.iter().map(|parked| parked.slot.run).collect()
    }
}

fn is_same_rank(a: Slot, b: Slot) -> bool {
    Slot { launch: b.launch, ..a } == b
}
