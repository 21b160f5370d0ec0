//! Writes down what restarts nothing.

use std::time::Duration;

use super::Turn;
use crate::verdict::unreachable;

impl Turn<'_> {
    pub(super) fn record_jitter(&mut self) {
        let scene = self.watch.scene(self.job, self.nodes, self.now.steady);
        for verdict in self.watch.episodes.follow(&scene) {
            let mut incident = self.docket.draft(self.job, verdict, self.now.wall);
            incident.action = "none: it cleared in time".into();
            self.docket.close(incident, self.now.wall, Some(Duration::ZERO));
        }
    }

    pub(super) fn record_unreachable(&mut self) {
        let now = self.now.steady;
        let scene = self.watch.scene(self.job, self.nodes, now);
        for (node, verdict) in unreachable(&scene) {
            if !self.watch.unreachable.contains_key(node) {
                let mut incident = self.docket.draft(self.job, verdict, self.now.wall);
                incident.action = "none: its ranks go on".into();
                self.docket.file(incident.clone());
                self.watch.unreachable.insert(node.clone(), (incident, now));
            }
        }
        let heard = self.watch.unreachable.extract_if(.., |node, _| self.nodes.is_fresh(now, node));
        for (_, (incident, since)) in heard {
            self.docket.close(incident, self.now.wall, Some(now - since));
        }
    }
}
