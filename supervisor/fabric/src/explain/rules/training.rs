//! Rules for a training job's loss and its checkpoints.

use super::{Rule, identity, raises, read, shows};
use crate::explain::Cause::*;
use crate::explain::evidence::Weight::*;
use crate::explain::evidence::{Clue, Evidence, Fact};
use crate::explain::line::Line;

/// How many reports in a row show that the loss is gone for good.
const MIN_NAN_LOSSES: u32 = 3;
/// The same for the gradient beside a sound loss. Loss scaling skips a few steps at the start.
const MIN_NAN_GRADIENTS: u32 = 20;

pub const RULES: &[Rule] = &[
    read(
        loss,
        &[" loss ", "_loss ", "loss=", "loss:", "loss'", "loss\"", "Loss ", "Loss=", "Loss:"],
    ),
    read(gradient, &["grad_norm", "grad norm"]),
    raises(
        NonFiniteLoss,
        &[
            "Minimum loss scale reached",
            "scale already at minimum",
            "returned nan values in its",
            "NaN detected",
        ],
    ),
    read(non_finite_error, &[" NaN", " Nan", " nan", "=nan", "-finite", "not finite", "infinite"]),
    shows(
        NonFiniteLoss,
        Survivable,
        &[
            "found NaN in local",
            "found Inf in local",
            "is nan, stopping training",
            "is inf, stopping training",
        ],
    ),
    shows(WriteFailed, Survivable, &["PytorchStreamWriter failed writing", ". unexpected pos "]),
    raises(WriteFailed, &["Error while serializing", "basic_ios::clear: iostream error"]),
    read(no_room, &["[Errno 28]", "(os error 28)", "Disk quota exceeded"]),
];

/// The figure that follows a label, as in `': '0.5'` or `=tensor(nan)`.
fn figure(after: &str) -> Option<f64> {
    let text = after.trim_start_matches([':', '=', ' ', '\'', '"']);
    let text = text.strip_prefix("tensor(").unwrap_or(text);
    let end = text.find(|it: char| !it.is_ascii_alphanumeric() && !matches!(it, '.' | '-' | '+'));
    text[..end.unwrap_or(text.len())].trim_end_matches('.').parse().ok()
}

/// The figures in a text whose labels end with `label`.
fn figures<'a>(text: &'a str, label: &'a str) -> impl Iterator<Item = f64> + 'a {
    text.split(label).skip(1).filter_map(figure)
}

fn has_non_finite(text: &str) -> bool {
    // `contains` is much the quicker, and nearly all reports are sound.
    ["nan", "NaN", "inf"].iter().any(|it| text.contains(it))
        && figures(text, "oss").chain(figures(text, "norm")).any(|it| !it.is_finite())
}

fn loss(evidence: &mut Evidence, line: &Line) -> Option<()> {
    // A traceback quotes code that computes a loss, and that has no figure.
    let loss = figure(line.after)?;
    if !loss.is_finite() {
        // A model may train well and have no figure for its evaluation.
        let is_evaluation = line.before.trim_end_matches(['_', '/']).ends_with("val");
        return (!is_evaluation).then(|| non_finite(evidence, line, MIN_NAN_LOSSES));
    }
    // Transformers prints 0.0 for a loss that is NaN, and ends with the mean of the whole run.
    if loss != 0.0 && !has_non_finite(line.text) && !line.has("train_runtime") {
        let part = evidence.part();
        (part.non_finite_reports, part.has_diverged, part.is_stopping) = (0, false, false);
        part.step(line.number);
    }
    identity::computes(evidence, line)
}

fn gradient(evidence: &mut Evidence, line: &Line) -> Option<()> {
    (!figure(line.after)?.is_finite()).then_some(())?;
    let has_loss = figures(line.text, "oss").any(|it| it != 0.0);
    non_finite(evidence, line, if has_loss { MIN_NAN_GRADIENTS } else { MIN_NAN_LOSSES });
    Some(())
}

/// Counts a report with a figure that is not finite, once however many such figures it has.
fn non_finite(evidence: &mut Evidence, line: &Line, min_reports: u32) {
    if !has_non_finite(line.before) {
        let part = evidence.part();
        part.non_finite_reports += 1;
        if part.non_finite_reports >= min_reports {
            part.has_diverged = true;
            evidence.record(Clue::Fact(Fact::NonFiniteReport), line);
        }
    }
}

/// Reads an exception about a loss or a gradient, which each program words in its own way.
fn non_finite_error(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let is_whole_word = !line.after.trim_start_matches('s').starts_with(char::is_alphabetic);
    (is_whole_word && line.is_error() && line.has_any(&["loss", "Loss", "grad", "Grad"]))
        .then(|| evidence.record(Clue::Of(NonFiniteLoss, Survivable), line))
}

fn no_room(evidence: &mut Evidence, line: &Line) -> Option<()> {
    let cause = if line.has_any(&["/dev/shm", "/psm_"]) { ShmTooSmall } else { WriteFailed };
    (line.is_error() && !line.has("inotify"))
        .then(|| evidence.record(Clue::Of(cause, Secondary), line))
}
