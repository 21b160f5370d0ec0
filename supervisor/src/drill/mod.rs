//! `supervisor drill`

use ringkeeper_host::Home;

use crate::failure::Failure;

#[derive(clap::Args)]
pub struct Args {}

pub async fn run(_: &Home, _: Args) -> Result<(), Failure> {
    Err(Failure::failed("not built yet"))
}
