//! The gRPC services. They translate and pass on; the driver decides.

mod daemons;
mod operator;
mod standard;

use std::pin::Pin;

use tokio::sync::oneshot;
use tokio_stream::{Stream, StreamExt};
use tonic::{Response, Status};

pub(crate) use self::standard::standard_services;
use crate::driver::{Handle, Request};

type Outgoing<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

#[derive(Clone)]
pub(crate) struct Api {
    driver: Handle,
}

impl Api {
    pub fn new(driver: Handle) -> Self {
        Self { driver }
    }

    async fn tell(&self, request: Request) -> Result<(), Status> {
        self.driver.requests.send(request).await.map_err(|_| retiring())
    }

    async fn ask<T>(
        &self,
        request: impl FnOnce(oneshot::Sender<T>) -> Request,
    ) -> Result<T, Status> {
        let (reply, answer) = oneshot::channel();
        self.tell(request(reply)).await?;
        answer.await.map_err(|_| retiring())
    }
}

fn outgoing<T: 'static>(messages: impl Stream<Item = T> + Send + 'static) -> Response<Outgoing<T>> {
    Response::new(Box::pin(messages.map(Ok)))
}

fn retiring() -> Status {
    Status::unavailable("the controller is exiting")
}
