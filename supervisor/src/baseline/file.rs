//! Reads and writes a baseline's file. Errors are ready to be shown.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use ringkeeper_baseline::Baseline;
use ringkeeper_fabric::explain::decode;

pub const USUAL: &str = "baseline.json";
/// A thousand nodes and their pairs take a quarter of this.
const LARGEST: u64 = 32 << 20;

pub fn load(path: &Path) -> Result<Baseline, String> {
    let mut text = String::new();
    let read =
        File::open(path).and_then(|file| decode(file)?.take(LARGEST).read_to_string(&mut text));
    let problem = match read.map(|_| Baseline::from_json(text.trim_start_matches('\u{feff}'))) {
        Ok(Ok(baseline)) => return Ok(baseline),
        Ok(Err(unfit)) => unfit.to_string(),
        Err(error) => format!("{error}\nMake one with `supervisor baseline`."),
    };
    Err(format!("cannot use the baseline {}: {problem}", path.display()))
}

/// Asked first, so that no measurement is made in vain and no other file is written over.
pub(super) fn check_place(path: &Path) -> Result<(), String> {
    let problem = if path.exists() && load(path).is_err() {
        "something is there that this release cannot read as a baseline"
    } else if !std::path::absolute(path).is_ok_and(|it| it.parent().is_some_and(Path::is_dir)) {
        "there is no such folder"
    } else {
        return Ok(());
    };
    Err(format!("cannot save as {}: {problem}\nName another file with --output.", path.display()))
}

/// The one before is kept as `NAME.old`.
pub(super) fn save(path: &Path, baseline: &Baseline) -> io::Result<()> {
    let draft = path.with_added_extension("new");
    let mut file = File::create(&draft)?;
    file.write_all((serde_json::to_string_pretty(baseline)? + "\n").as_bytes())?;
    file.sync_all()?;
    if path.exists() {
        fs::copy(path, path.with_added_extension("old"))?;
    }
    fs::rename(draft, path)
}
