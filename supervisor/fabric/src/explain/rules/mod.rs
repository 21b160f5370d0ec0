//! What programs print, and what each phrase is evidence of.
//!
//! A phrase is a part of a message that has stayed the same across versions. Rules only take
//! note: what outweighs what is for `judge`.

mod collectives;
mod engines;
mod exits;
mod identity;
mod machine;
mod network;
mod stops;
mod training;

use std::sync::LazyLock;

use super::Cause;
use super::evidence::{Clue, Evidence, Fact, Weight};
use super::line::Line;
use super::phrase_matcher::PhraseMatcher;

/// Every rule's phrases.
pub static PHRASES: LazyLock<PhraseMatcher<&Rule>> = LazyLock::new(|| {
    PhraseMatcher::new(all().flat_map(|rule| rule.phrases.iter().map(move |&it| (it, rule))))
});

/// Some phrases, and what to do with a line that holds one.
pub struct Rule {
    pub phrases: &'static [&'static str],
    action: Action,
}

/// What a rule does with a line.
enum Action {
    Note(Clue),
    /// Notes the cause if the line is an error, since warnings and quoted code have the same words.
    NoteIfError(Cause),
    Read(Reader),
}

/// A function that records what a line shows. It returns `None` if the line is not what its phrase
/// suggested.
type Reader = fn(&mut Evidence, &Line) -> Option<()>;

pub fn all() -> impl Iterator<Item = &'static Rule> {
    [
        identity::RULES,
        machine::RULES,
        network::RULES,
        collectives::RULES,
        engines::RULES,
        training::RULES,
        stops::RULES,
        exits::RULES,
    ]
    .into_iter()
    .flatten()
}

impl Rule {
    pub fn apply(&self, evidence: &mut Evidence, line: &Line) {
        match self.action {
            Action::Note(clue) => evidence.record(clue, line),
            Action::NoteIfError(cause) if line.is_error() => {
                evidence.record(Clue::Of(cause, Weight::Survivable), line);
            }
            Action::NoteIfError(_) => {}
            Action::Read(read) => read(evidence, line).unwrap_or(()),
        }
    }
}

const fn note(clue: Clue, phrases: &'static [&'static str]) -> Rule {
    Rule { phrases, action: Action::Note(clue) }
}

const fn shows(cause: Cause, weight: Weight, phrases: &'static [&'static str]) -> Rule {
    note(Clue::Of(cause, weight), phrases)
}

const fn raises(cause: Cause, phrases: &'static [&'static str]) -> Rule {
    Rule { phrases, action: Action::NoteIfError(cause) }
}

const fn fact(fact: Fact, phrases: &'static [&'static str]) -> Rule {
    note(Clue::Fact(fact), phrases)
}

const fn read(reader: Reader, phrases: &'static [&'static str]) -> Rule {
    Rule { phrases, action: Action::Read(reader) }
}
