//! Asks the home's controller, or reads its record when none runs.

use std::time::{Duration, Instant};

use ringkeeper_control::Record;
use ringkeeper_host::{Home, Lock};
use ringkeeper_proto::local;
use ringkeeper_proto::operator::operator_client::OperatorClient;
use ringkeeper_proto::operator::{
    Incident, IncidentsRequest, Job, Status, StatusRequest, StopRequest,
};
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tonic::{Code, Response};

use crate::daemons;
use crate::failure::Failure;

const ANSWER_WITHIN: Duration = Duration::from_secs(15);
const LOOK_WITHIN: Duration = Duration::from_secs(3);
const START_AGAIN_EVERY: Duration = Duration::from_millis(500);
pub const POLL: Duration = Duration::from_millis(10);

type Api = OperatorClient<Channel>;
type Answer<T> = Result<Response<T>, tonic::Status>;

pub struct Client<'a> {
    home: &'a Home,
}

impl<'a> Client<'a> {
    pub fn new(home: &'a Home) -> Self {
        Self { home }
    }

    pub async fn status(&self, all_runs: bool) -> Result<Status, Failure> {
        match self.look(async |api| api.get_status(StatusRequest { all_runs }).await).await {
            Some(status) => Ok(status),
            None => Ok(Record::open(self.home, None)?.status(all_runs).await?),
        }
    }

    pub async fn incidents(&self) -> Result<Vec<Incident>, Failure> {
        match self.look(async |api| api.list_incidents(IncidentsRequest {}).await).await {
            Some(listed) => Ok(listed.incidents),
            None => Ok(Record::open(self.home, None)?.incidents().await?),
        }
    }

    pub async fn stop(&self, run: u64, reason: &str) -> Result<(), Failure> {
        self.call(async |api| api.stop(StopRequest { run, reason: reason.into() }).await)
            .await
            .map(drop)
    }

    /// Calls the controller, starting one if need be. The call may be made more than once.
    pub async fn call<T>(&self, call: impl AsyncFn(&mut Api) -> Answer<T>) -> Result<T, Failure> {
        let log = self.home.daemon_log("controller");
        let mut obstacle = format!("the controller does not answer\nSee {}.", log.display());
        let attempts = async {
            let mut last_start = None::<Instant>;
            loop {
                match call(&mut self.api()).await.map_err(|status| (status.code(), status)) {
                    Ok(response) => return Ok(response.into_inner()),
                    Err((Code::InvalidArgument | Code::FailedPrecondition, status)) => {
                        return Err(Failure::bad_input(status.message()));
                    }
                    Err((Code::DataLoss | Code::OutOfRange, status)) => {
                        return Err(Failure::failed(status.message()));
                    }
                    Err((Code::Aborted, status)) => obstacle = status.message().into(),
                    Err(_) => {}
                }
                if !Lock::is_held(&self.home.controller_lock())
                    && last_start.is_none_or(|last| last.elapsed() >= START_AGAIN_EVERY)
                {
                    self.home.create()?;
                    // Whatever would keep a controller from its state is best said here.
                    Record::open(self.home, None)?;
                    daemons::start_controller(self.home)?;
                    last_start = Some(Instant::now());
                }
                sleep(POLL).await;
            }
        };
        let answer = timeout(ANSWER_WITHIN, attempts).await;
        answer.unwrap_or_else(|_| Err(Failure::failed(obstacle)))
    }

    /// With the last job, the daemons go. Waiting for that lets a command promise that nothing is left.
    pub async fn await_retirement(&self) {
        let retired = async {
            while daemons::any_runs(self.home)
                && self.status(false).await.is_ok_and(|status| status.jobs.iter().all(has_ended))
            {
                sleep(POLL).await;
            }
        };
        let _ = timeout(LOOK_WITHIN, retired).await;
    }

    /// Asks a controller if one runs and answers, and starts none.
    async fn look<T>(&self, call: impl AsyncFn(&mut Api) -> Answer<T>) -> Option<T> {
        Some(timeout(LOOK_WITHIN, call(&mut self.api())).await.ok()?.ok()?.into_inner())
    }

    fn api(&self) -> Api {
        Api::new(local::channel(&self.home.controller_socket()))
            .max_decoding_message_size(usize::MAX)
    }
}

pub fn has_ended(job: &Job) -> bool {
    matches!(job.state.as_str(), "succeeded" | "failed" | "stopped")
}

/// The jobs with that name, or all if none is given.
pub fn named(jobs: Vec<Job>, name: Option<&str>) -> Result<Vec<Job>, Failure> {
    let Some(name) = name else { return Ok(jobs) };
    let jobs: Vec<_> = jobs.into_iter().filter(|job| job.name == name).collect();
    if jobs.is_empty() {
        return Err(Failure::bad_input(format_args!(
            "there is no job named {name:?}\n`supervisor status` lists them."
        )));
    }
    Ok(jobs)
}
