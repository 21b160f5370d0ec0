//! The side that connects.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustls::client::{Resumption, WantsClientCert};
use rustls::{ClientConfig, ConfigBuilder};
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::authority::{DOOR_NAME, LIFETIME, new_key};
use crate::protocol::{self, ALPN, Answer, CRYPTO, Certificate, HANDSHAKE_WITHIN, Knock};
use crate::{Credentials, Pin, Token};

/// Short, since the next try may be at another leader.
const CONNECT_WITHIN: Duration = Duration::from_secs(1);
/// There is only one try at joining, so a lost packet must not end it.
const JOIN_CONNECT_WITHIN: Duration = Duration::from_secs(10);
const RENEW_AFTER: Duration = Duration::from_secs(LIFETIME.as_secs() / 3);

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("{0}")]
    Unreachable(io::Error),
    #[error("it belongs to another cluster, so nothing was sent to it")]
    Stranger,
    #[error("it refused this machine's certificate")]
    CertificateRefused,
    #[error("it refused: {0}")]
    Refused(String),
}

impl From<io::Error> for CallError {
    fn from(error: io::Error) -> Self {
        use rustls::AlertDescription::{
            BadCertificate, CertificateExpired, DecryptError, UnknownCA,
        };
        match protocol::tls_error(&error) {
            Some(rustls::Error::InvalidCertificate(_)) => Self::Stranger,
            Some(rustls::Error::AlertReceived(
                BadCertificate | CertificateExpired | DecryptError | UnknownCA,
            )) => Self::CertificateRefused,
            _ => Self::Unreachable(error),
        }
    }
}

/// Shows the token. Returns the door's welcome, and our own address on the way to it.
pub async fn join<Welcome: DeserializeOwned>(
    door: SocketAddr,
    token: &Token,
    machine: &str,
) -> Result<(Welcome, IpAddr), CallError> {
    let knock = |_: &_| Knock::Join { token: token.to_string(), machine: machine.into() };
    let tcp = within(JOIN_CONNECT_WITHIN, TcpStream::connect(door)).await?;
    let address = tcp.local_addr()?.ip();
    Ok((call(tcp, anonymous(token.pin()), knock).await?.0, address))
}

/// Opens a member's connections, and sees to its certificate.
pub struct Caller {
    machine: String,
    credentials: Credentials,
    /// With when it was obtained.
    certified: Mutex<Option<(TlsConnector, Instant)>>,
}

impl Caller {
    pub fn new(machine: String, credentials: Credentials) -> Self {
        Self { machine, credentials, certified: Mutex::default() }
    }

    pub async fn connect(&self, door: SocketAddr) -> Result<TlsStream<TcpStream>, CallError> {
        let enter = async |tls| Ok(call::<()>(dial(door).await?, tls, |_| Knock::Enter).await?.1);
        let fresh = self.certified().clone().filter(|(_, since)| since.elapsed() < RENEW_AFTER);
        if let Some((tls, _)) = fresh {
            match enter(tls).await {
                // We were suspended, or the door's clock is far from that of the issuer.
                Err(CallError::CertificateRefused) => {}
                outcome => return outcome,
            }
        }
        enter(self.renew(door).await?).await
    }

    /// Each certificate is for a new key.
    async fn renew(&self, door: SocketAddr) -> Result<TlsConnector, CallError> {
        let key = new_key();
        let knock = |tls: &rustls::ClientConnection| Knock::Certify {
            machine: self.machine.clone(),
            public_key: key.public_key_raw().try_into().expect("Ed25519 keys have 32 bytes"),
            proof: protocol::proof(&self.credentials.secret, tls).into(),
        };
        let anonymous = anonymous(self.credentials.pin);
        let (Certificate(certificate), _) = call(dial(door).await?, anonymous, knock).await?;
        self.adopt(certificate, key)
    }

    pub(crate) fn adopt(
        &self,
        certificate: Vec<u8>,
        key: rcgen::KeyPair,
    ) -> Result<TlsConnector, CallError> {
        let config = trusting(self.credentials.pin)
            .with_client_auth_cert(vec![certificate.into()], key.into())
            .map_err(io::Error::other)?;
        Ok(self.certified().insert((connector(config), Instant::now())).0.clone())
    }

    fn certified(&self) -> MutexGuard<'_, Option<(TlsConnector, Instant)>> {
        self.certified.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn dial(door: SocketAddr) -> io::Result<TcpStream> {
    within(CONNECT_WITHIN, TcpStream::connect(door)).await
}

pub(crate) async fn call<T: DeserializeOwned>(
    tcp: TcpStream,
    tls: TlsConnector,
    knock: impl FnOnce(&rustls::ClientConnection) -> Knock,
) -> Result<(T, TlsStream<TcpStream>), CallError> {
    protocol::tune(&tcp)?;
    let exchange = async {
        let mut stream = tls.connect(DOOR_NAME.try_into().expect("a valid name"), tcp).await?;
        let knock = knock(stream.get_ref().1);
        // If this fails, the reason is waiting to be read.
        let _ = protocol::send(&mut stream, &knock).await;
        let answer: Answer<T> = protocol::receive(&mut stream, protocol::LARGEST_ANSWER).await?;
        Ok((answer, stream))
    };
    let (answer, stream) = within(HANDSHAKE_WITHIN, exchange).await?;
    Ok((answer.map_err(CallError::Refused)?, stream))
}

async fn within<T>(limit: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let late = || io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {limit:?}"));
    timeout(limit, work).await.map_err(|_| late())?
}

pub(crate) fn anonymous(pin: Pin) -> TlsConnector {
    connector(trusting(pin).with_no_client_auth())
}

fn trusting(pin: Pin) -> ConfigBuilder<ClientConfig, WantsClientCert> {
    ClientConfig::builder_with_provider(CRYPTO.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect("ring supports TLS 1.3")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(pin))
}

fn connector(mut config: ClientConfig) -> TlsConnector {
    config.alpn_protocols = vec![ALPN.into()];
    config.resumption = Resumption::disabled();
    Arc::new(config).into()
}
