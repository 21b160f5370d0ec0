//! `supervisor drain`

use std::time::Duration;

use ringkeeper_host::Home;
use ringkeeper_proto::operator::{NodeRequest, Status};
use tokio::time::{sleep, timeout};

use crate::client::Client;
use crate::failure::Failure;
use crate::print::{self, plain};

#[derive(clap::Args)]
#[command(after_help = "Example: supervisor drain spark-2 && ssh spark-2 sudo reboot")]
pub struct Args {
    node: String,
    /// Put the node back in service, after a drain or a quarantine
    #[arg(long, group = "instead")]
    undo: bool,
    /// Drop a lost node from the cluster's record
    #[arg(long, group = "instead")]
    forget: bool,
    /// How long to wait for its ranks to leave
    #[arg(long, value_name = "DURATION", default_value = "30s")]
    timeout: humantime::Duration,
}

pub async fn run(home: &Home, args: Args) -> Result<(), Failure> {
    let client = Client::new(home);
    let (name, request) = (plain(&args.node), || NodeRequest { node: args.node.clone() });
    let state =
        |status: &Status| Some(status.nodes.iter().find(|it| it.name == args.node)?.state.clone());
    let Some(before) = state(&client.status(false).await?) else {
        return Err(Failure::bad_input(format_args!(
            "there is no node named {name}\n`supervisor status` lists them."
        )));
    };

    if args.undo {
        client.call(async |api| api.reinstate(request()).await).await?;
        print::line(format_args!("{name} takes jobs again."));
    } else if args.forget && before != "lost" {
        return Err(Failure::bad_input(format_args!(
            "{name} is still running\nRun `supervisor leave` there."
        )));
    } else if args.forget {
        client.call(async |api| api.forget(request()).await).await?;
        print::line(format_args!("{name} is forgotten."));
    } else {
        client.call(async |api| api.drain(request()).await).await?;
        print::to_stderr(format_args!("Waiting up to {} for ranks to leave {name}.", args.timeout));
        let vacated = async {
            while matches!(
                state(&client.status(false).await?).as_deref(),
                Some("draining" | "unreachable")
            ) {
                sleep(Duration::from_millis(50)).await;
            }
            Ok::<_, Failure>(())
        };
        timeout(*args.timeout, vacated).await.map_err(|_| {
            Failure::failed(format_args!(
                "ranks are still on {name}: their job has nowhere else to go, or is slow to stop\n\
                 The node takes no new jobs, and these move as soon as they can. \
                 Add a node, or stop them with `supervisor down`."
            ))
        })??;
        print::line(format_args!(
            "{name} is drained. To use it again: supervisor drain --undo {name}"
        ));
    }
    Ok(())
}
