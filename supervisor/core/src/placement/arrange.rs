//! Puts nodes in a ring that needs no dead link, moving as few ranks as it can.

use std::collections::BTreeSet;

use crate::NodeName;
use crate::nodes::{Pair, pair};
use crate::spec::Topology;

/// The search gives up after this many steps, which only a large cluster in pieces can take.
const EFFORT: u32 = 20_000;

pub(super) struct Arranger<'a> {
    /// The job's last ring. A rank that stays on its node keeps its process, or at least its caches.
    pub homes: &'a [NodeName],
    pub cuts: &'a BTreeSet<Pair>,
    pub topology: Topology,
}

impl Arranger<'_> {
    /// Indices into `pool`, which is in order of preference.
    pub fn arrange(&self, pool: &[&NodeName], size: usize) -> Option<Vec<usize>> {
        if pool.len() < size {
            return None;
        }
        let mut search = Search { arranger: self, pool, size, chosen: Vec::new(), effort: EFFORT };
        search.extend().then(|| match self.topology {
            Topology::Ring => search.chosen,
            Topology::Mesh => self.send_home(pool, search.chosen),
        })
    }

    fn send_home(&self, pool: &[&NodeName], mut chosen: Vec<usize>) -> Vec<usize> {
        let mut take = |place| {
            let home = self.homes.get(place)?;
            Some(chosen.remove(chosen.iter().position(|index| pool[*index] == home)?))
        };
        let at_home: Vec<_> = (0..pool.len().min(self.homes.len())).map(&mut take).collect();
        let size = at_home.iter().flatten().count() + chosen.len();
        let mut movers = at_home.iter().skip(size).flatten().copied().chain(chosen);
        (0..size)
            .filter_map(|place| at_home.get(place).copied().flatten().or_else(|| movers.next()))
            .collect()
    }
}

struct Search<'a> {
    arranger: &'a Arranger<'a>,
    pool: &'a [&'a NodeName],
    size: usize,
    chosen: Vec<usize>,
    effort: u32,
}

impl Search<'_> {
    fn extend(&mut self) -> bool {
        if self.chosen.len() == self.size {
            return true;
        }
        for next in self.options() {
            if self.effort == 0 {
                return false;
            }
            self.effort -= 1;
            if self.fits(next) {
                self.chosen.push(next);
                if self.extend() {
                    return true;
                }
                self.chosen.pop();
            }
        }
        false
    }

    fn options(&self) -> Vec<usize> {
        let (place, homes) = (self.chosen.len(), self.arranger.homes);
        match self.arranger.topology {
            // Order does not matter to a mesh, so each set is tried once.
            Topology::Mesh => {
                let first = self.chosen.last().map_or(0, |last| last + 1);
                (first..=self.pool.len() - (self.size - place)).collect()
            }
            Topology::Ring => {
                let later = homes.get(place + 1..self.size.min(homes.len())).unwrap_or_default();
                let mut options: Vec<_> =
                    (0..self.pool.len()).filter(|it| !self.chosen.contains(it)).collect();
                let node = |index: &usize| self.pool[*index];
                options.sort_by_cached_key(|it| {
                    (homes.get(place) != Some(node(it)), later.contains(node(it)))
                });
                options
            }
        }
    }

    fn fits(&self, next: usize) -> bool {
        let cuts = self.arranger.cuts;
        let reaches = |other: &usize| !cuts.contains(&pair(self.pool[*other], self.pool[next]));
        let closes = self.chosen.len() + 1 == self.size;
        cuts.is_empty()
            || match self.arranger.topology {
                Topology::Mesh => self.chosen.iter().all(reaches),
                Topology::Ring => self
                    .chosen
                    .last()
                    .into_iter()
                    .chain(self.chosen.first().filter(|_| closes))
                    .all(reaches),
            }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Nodes are letters.
    fn arrange(
        topology: Topology,
        homes: &str,
        pool: &str,
        cuts: &[&str],
        size: usize,
    ) -> Option<String> {
        let names = |text: &str| text.chars().map(|c| NodeName(c.into())).collect::<Vec<_>>();
        let cuts = cuts.iter().map(|cut| pair(&names(cut)[0], &names(cut)[1])).collect();
        let (homes, pool) = (names(homes), names(pool));
        let order = Arranger { homes: &homes, cuts: &cuts, topology }
            .arrange(&pool.iter().collect::<Vec<_>>(), size)?;
        Some(order.into_iter().map(|index| pool[index].0.as_str()).collect())
    }

    #[test]
    fn a_newcomer_takes_the_empty_place_and_nobody_else_moves() {
        for topology in [Topology::Mesh, Topology::Ring] {
            assert_eq!(arrange(topology, "abc", "acs", &[], 3).unwrap(), "asc");
            assert_eq!(arrange(topology, "abc", "bcs", &[], 3).unwrap(), "sbc");
            assert_eq!(arrange(topology, "abcd", "ad", &[], 2).unwrap(), "ad");
            assert_eq!(arrange(topology, "ac", "acb", &[], 3).unwrap(), "acb");
        }
    }

    #[test]
    fn a_mesh_gives_up_one_end_of_a_cut_and_keeps_its_head_if_it_can() {
        assert_eq!(arrange(Topology::Mesh, "abc", "abcs", &["ab"], 3).unwrap(), "asc");
        assert_eq!(arrange(Topology::Mesh, "abc", "abcs", &["ab", "ac"], 3).unwrap(), "sbc");
        assert_eq!(arrange(Topology::Mesh, "abcd", "abcd", &["ab"], 4), None);
    }

    #[test]
    fn a_ring_is_reordered_around_a_cut() {
        assert_eq!(arrange(Topology::Ring, "abcd", "abcd", &["ab"], 4).unwrap(), "acbd");
        assert_eq!(arrange(Topology::Ring, "abcd", "abcd", &["ad"], 4).unwrap(), "abdc");
        assert_eq!(arrange(Topology::Ring, "abc", "abc", &["ab"], 3), None);
    }
}
