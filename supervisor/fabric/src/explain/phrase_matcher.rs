//! Looks for a few hundred phrases at once.
//!
//! An automaton takes one dependent step for each byte, which caps it near 300 MB/s. Here each
//! position is tested by itself against a table of the phrases' first four bytes, so the processor
//! tests many at a time.

use std::ops::Range;

const HASH_BITS: u32 = 16;
const BATCH: usize = 16;

/// A set of phrases to search for, each with a value.
pub struct PhraseMatcher<T> {
    /// Maps the hash of four bytes to the index of the group of phrases that start with them, or to
    /// 0. Once there are 255 groups, further starts share them.
    table: Box<[u8; 1 << HASH_BITS]>,
    groups: Vec<Vec<(&'static [u8], T)>>,
}

impl<T: Copy> PhraseMatcher<T> {
    pub fn new(phrases: impl Iterator<Item = (&'static str, T)>) -> Self {
        let (mut table, mut groups) = (Box::new([0; 1 << HASH_BITS]), vec![Vec::new(); 256]);
        let mut indices = (1..=u8::MAX).cycle();
        for (phrase, value) in phrases {
            let group = &mut table[hash(phrase.as_bytes())];
            if *group == 0 {
                *group = indices.next().expect("a cycle has no end");
            }
            groups[usize::from(*group)].push((phrase.as_bytes(), value));
        }
        Self { table, groups }
    }

    /// Calls `found` for each phrase that starts within `starts`, in order. Phrases may overlap.
    pub fn find(&self, text: &[u8], starts: Range<usize>, mut found: impl FnMut(Range<usize>, T)) {
        for first in starts.clone().step_by(BATCH) {
            let mut mask = match text[first..].first_chunk::<{ BATCH + 3 }>() {
                Some(batch) => (0..BATCH)
                    .fold(0, |mask, at| mask | u32::from(self.group(&batch[at..]) != 0) << at),
                None => (1 << (text.len() - first).saturating_sub(3)) - 1,
            };
            while mask != 0 {
                let start = first + mask.trailing_zeros() as usize;
                mask &= mask - 1;
                let rest = &text[start..];
                for &(phrase, value) in &self.groups[self.group(rest)] {
                    let ends_alike = rest.get(phrase.len() - 1) == phrase.last();
                    if ends_alike && start < starts.end && rest.starts_with(phrase) {
                        found(start..start + phrase.len(), value);
                    }
                }
            }
        }
    }

    fn group(&self, text: &[u8]) -> usize {
        self.table[hash(text)].into()
    }
}

fn hash(text: &[u8]) -> usize {
    let start = u32::from_le_bytes(*text.first_chunk().expect("at least four bytes"));
    (start.wrapping_mul(0x9e37_79b1) >> (32 - HASH_BITS)) as usize
}
