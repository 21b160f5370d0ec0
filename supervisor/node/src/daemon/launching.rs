//! Starts what the orders want and the node lacks, as soon as nothing is in its way.

use ringkeeper_proto::node::slot::Part;
use ringkeeper_proto::node::{Launch, Slot};

use super::Daemon;
use crate::keeper::protocol::Ending;
use crate::kept::Kept;
use crate::token::Token;

impl Daemon {
    pub(super) async fn launch_what_is_missing(&mut self) {
        self.holdups.clear();
        let is_due = |it: &&Launch| {
            it.stop_within_ms.is_none() && it.slot.is_some_and(|slot| self.may_launch(slot))
        };
        for launch in self.orders.launches.iter().filter(is_due).cloned().collect::<Vec<_>>() {
            let token = Token::new(launch.slot.unwrap_or_default());
            if token.slot.part() == Part::Rank
                && let Some(holdup) = self.gpus.holdup(&launch.gpus, &self.kept)
            {
                self.holdups.insert(token.slot.run, holdup);
                continue;
            }
            tracing::info!(slot = %token, "launching");
            let mut kept = (self.launch(token, &launch).await)
                .unwrap_or_else(|why| Kept::without_keeper(token, Some(Ending::NotStarted(why))));
            kept.follow(&launch);
            self.kept.push(kept);
        }
    }

    /// Not before the rank has got going, with which its replacement would compete.
    pub(super) async fn park_replacements(&mut self) {
        let is_warm =
            |it: &&Launch| it.restarts_warm && it.ring.is_some() && it.stop_within_ms.is_none();
        for launch in self.orders.launches.iter().filter(is_warm) {
            if let Some(kept) = self.kept.iter_mut().find(|it| launch.slot == Some(it.token.slot))
                && (kept.has_made_progress() && !kept.terms.has_understudy)
            {
                kept.terms.has_understudy = true;
                self.parking.park(&mut self.launcher, kept.token.slot, launch).await;
            }
        }
    }

    async fn launch(&mut self, token: Token, launch: &Launch) -> Result<Kept, String> {
        let charge = self.launcher.charge(token, launch)?;
        let warnings = self.launcher.preflight(launch, &charge)?;
        let link = match self.parking.wake(token.slot, &charge).await {
            Some(link) => link,
            None => {
                let launched = self.launcher.launch(&charge).await;
                launched.map_err(|error| format!("no keeper could be started: {error}"))?.0
            }
        };
        let mut kept = Kept::new(token, link, self.events.0.clone());
        kept.warnings = warnings;
        Ok(kept)
    }

    /// Never twice, never an older launch after a newer, and not until those before it are gone.
    fn may_launch(&self, slot: Slot) -> bool {
        self.kept.iter().all(|kept| {
            let other = kept.token.slot;
            let is_superseded =
                Slot { launch: slot.launch, ..other } == slot && other.launch >= slot.launch;
            // A hook is there to clear up after the ranks before.
            let goes_first = other.part == slot.part
                || (other.part(), slot.part()) == (Part::Rank, Part::BeforeLaunch);
            let is_in_the_way = goes_first && !kept.is_wanted && !kept.is_gone();
            let is_given_up = other.run == slot.run && kept.is_wanted && kept.is_abandoned();
            !is_superseded && !is_in_the_way && !is_given_up
        })
    }
}
