//! The `[performance]` table.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::SpecError;
use super::table::Table;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Performance {}

pub(super) fn read(table: Table, _folder: &Path) -> Result<Performance, SpecError> {
    table.only(&[]).map(|_| Performance {})
}
