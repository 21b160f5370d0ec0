//! The hidden commands by which a node clears up shared memory and caches as a container's user.

use std::path::PathBuf;

use ringkeeper_client::Failure;
use ringkeeper_terminal::print;

#[derive(clap::Subcommand)]
pub enum Command {
    #[command(hide = true)]
    ListLeftovers { record: PathBuf },
    #[command(hide = true)]
    RemoveLeftovers {
        record: PathBuf,
        #[arg(long)]
        succeeded: bool,
    },
    #[command(hide = true)]
    PruneCache { folder: PathBuf, limit: u64 },
}

impl Command {
    pub async fn run(self) -> Result<(), Failure> {
        match self {
            Self::ListLeftovers { record } => ringkeeper_node::list_leftovers(record).await?,
            Self::RemoveLeftovers { record, succeeded } => {
                ringkeeper_node::remove_leftovers(record, succeeded).await;
            }
            Self::PruneCache { folder, limit } => {
                let freed = ringkeeper_node::prune_cache(&folder, limit).map_err(|error| {
                    Failure::failed(format!("`container.cache_limit` was not applied: {error}"))
                })?;
                if freed > 0 {
                    let size = freed.div_ceil(1 << 20);
                    print::line(format!("removed {size} MiB to keep to `container.cache_limit`"));
                }
            }
        }
        Ok(())
    }
}
