//! Calls whichever etcd member answers, as etcd-client does not move on from one that fails.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use etcd_client::{Client, ConnectOptions, Txn, TxnResponse};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::EtcdSettings;
use super::trouble::{Trouble, explain};
use crate::store::StoreError;

/// With a password, connecting is a write to etcd and a slow hash.
const CONNECT_WITHIN: Duration = Duration::from_secs(3);

type Answer<T> = Result<T, etcd_client::Error>;

pub(super) struct Endpoints {
    pub all: Vec<Endpoint>,
    /// The one that answered last.
    favourite: AtomicUsize,
}

impl Endpoints {
    pub fn new(settings: &EtcdSettings) -> Result<Self, StoreError> {
        let options = settings.options()?;
        let endpoint = |url: &String| Endpoint {
            url: url.clone(),
            options: options.clone(),
            client: Mutex::default(),
        };
        Ok(Self { all: settings.urls.iter().map(endpoint).collect(), favourite: 0.into() })
    }

    /// Gives each member `patience` to answer. The request must be safe to carry out twice.
    pub async fn call<T, F: Future<Output = Answer<T>>>(
        &self,
        patience: Duration,
        request: impl Fn(Client) -> F,
    ) -> Result<T, StoreError> {
        let first = self.favourite.load(Ordering::Relaxed);
        let mut troubles = Vec::new();
        for index in (first..self.all.len()).chain(0..first) {
            let endpoint = &self.all[index];
            match endpoint.call(patience, &request).await {
                Ok(answer) => {
                    self.favourite.store(index, Ordering::Relaxed);
                    return Ok(answer);
                }
                Err(trouble) => troubles.push((endpoint.url.as_str(), trouble)),
            }
        }
        Err(explain(troubles))
    }

    pub async fn txn(&self, patience: Duration, txn: Txn) -> Result<TxnResponse, StoreError> {
        self.call(patience, |client| {
            let (mut kv, txn) =
                (client.kv_client().max_decoding_message_size(1 << 30), txn.clone());
            async move { kv.txn(txn).await }
        })
        .await
    }
}

pub(super) struct Endpoint {
    url: String,
    options: ConnectOptions,
    client: Mutex<Option<Client>>,
}

impl Endpoint {
    pub async fn call<T, F: Future<Output = Answer<T>>>(
        &self,
        patience: Duration,
        request: impl Fn(Client) -> F,
    ) -> Result<T, Trouble> {
        let was_connected = self.client.try_lock().is_ok_and(|client| client.is_some());
        match self.attempt(patience, &request).await {
            // The connection or its token may merely have been old.
            Err(Trouble::Failure(_)) if was_connected => self.attempt(patience, &request).await,
            answer => answer,
        }
    }

    async fn attempt<T, F: Future<Output = Answer<T>>>(
        &self,
        patience: Duration,
        request: impl Fn(Client) -> F,
    ) -> Result<T, Trouble> {
        let client = within(CONNECT_WITHIN, self.connect()).await?;
        let answer = within(patience, request(client)).await;
        // Whoever holds the lock is making a new connection already.
        if let (Err(_), Ok(mut client)) = (&answer, self.client.try_lock()) {
            *client = None;
        }
        answer
    }

    async fn connect(&self) -> Answer<Client> {
        let mut client = self.client.lock().await;
        if let Some(client) = &*client {
            return Ok(client.clone());
        }
        let new = Client::connect([&self.url], Some(self.options.clone())).await?;
        Ok(client.insert(new).clone())
    }
}

async fn within<T>(limit: Duration, call: impl Future<Output = Answer<T>>) -> Result<T, Trouble> {
    timeout(limit, call).await.map_err(|_| Trouble::Silence(limit))?.map_err(Trouble::Failure)
}
