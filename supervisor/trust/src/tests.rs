use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;

use crate::authority::{LIFETIME, new_key};
use crate::caller::{anonymous, call};
use crate::protocol::Knock;
use crate::token::Moment;
use crate::*;

const HOUR: Duration = Duration::from_secs(3600);

/// A door on loopback that lets in whoever it may, and keeps a diary.
struct House {
    credentials: Credentials,
    address: SocketAddr,
    diary: mpsc::Receiver<String>,
}

impl House {
    async fn new() -> Self {
        let credentials = Credentials::found();
        let door = Door::new(credentials.clone()).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, (pen, diary)) = (listener.local_addr().unwrap(), mpsc::channel(16));
        tokio::spawn(async move {
            loop {
                let entry = match door.answer(listener.accept().await.unwrap().0).await {
                    Ok(Visitor::Member(member)) => member.admit().await.map(|_| "entered".into()),
                    Ok(Visitor::Joiner(it)) => it.reply(Ok(7)).await.map(|()| "joined".into()),
                    Ok(Visitor::Certified { machine }) => Ok(format!("certified {machine}")),
                    Err(refusal) => Ok(refusal.to_string()),
                };
                pen.send(entry.unwrap()).await.unwrap();
            }
        });
        Self { credentials, address, diary }
    }

    fn member(&self) -> Caller {
        Caller::new("b".into(), Credentials { authority: None, ..self.credentials.clone() })
    }

    fn member_certified_by(&self, issuer: &Credentials, at: SystemTime) -> Caller {
        let (caller, key) = (self.member(), new_key());
        let public = key.public_key_raw().try_into().unwrap();
        let certificate = issuer.authority.as_ref().unwrap().certify_member("b", public, at);
        caller.adopt(certificate.unwrap().to_vec(), key).unwrap();
        caller
    }

    async fn saw(&mut self, entries: &[&str]) {
        for entry in entries {
            assert_eq!(self.diary.recv().await.unwrap(), *entry);
        }
    }
}

#[tokio::test]
async fn a_member_obtains_one_certificate_and_enters_with_it() {
    let mut house = House::new().await;
    let token = Token::new(&house.credentials, HOUR).to_string().parse().unwrap();
    assert_eq!(join::<u8>(house.address, &token, "b").await.unwrap().0, 7);
    let member = house.member();
    member.connect(house.address).await.unwrap();
    member.connect(house.address).await.unwrap();
    house.saw(&["joined", "certified b", "entered", "entered"]).await;
}

#[tokio::test]
async fn a_certificate_out_of_date_or_foreign_is_refused_and_replaced() {
    let mut house = House::new().await;
    let (own, foreign, now) = (house.credentials.clone(), Credentials::found(), SystemTime::now());
    for (issuer, at, refusal) in [
        (&own, now - LIFETIME - HOUR, "its certificate is out of date"),
        (&own, now + LIFETIME + HOUR, "its certificate is out of date"),
        (&foreign, now, "its certificate is not from this cluster"),
    ] {
        house.member_certified_by(issuer, at).connect(house.address).await.unwrap();
        house.saw(&[refusal, "certified b", "entered"]).await;
    }
}

#[tokio::test]
async fn a_clock_that_jumps_by_an_hour_changes_nothing() {
    let mut house = House::new().await;
    for at in [SystemTime::now() - HOUR, SystemTime::now() + HOUR] {
        house.member_certified_by(&house.credentials, at).connect(house.address).await.unwrap();
        house.saw(&["entered"]).await;
    }

    let made = Moment::now();
    let token = Token::expiring(&house.credentials, made.after(HOUR / 2));
    let holds = |now| token.check(&house.credentials, now).is_ok();
    let later = made.after(HOUR);
    assert!(holds(Moment { wall_ms: later.wall_ms, ..made }));
    assert!(!holds(Moment { wall_ms: made.wall_ms, ..later }));
    // After a reboot, the wall clock is all there is.
    assert!(holds(Moment { boot: !made.boot, wall_ms: made.wall_ms, ..later }));
    assert!(!holds(Moment { boot: !made.boot, wall_ms: later.wall_ms, ..made }));
}

#[test]
fn no_character_of_a_token_can_be_changed_or_left_off() {
    let credentials = Credentials::found();
    let text = Token::new(&credentials, HOUR).to_string();
    let holds = |text: &str| {
        text.parse().is_ok_and(|token: Token| {
            token.pin() == credentials.pin && token.check(&credentials, Moment::now()).is_ok()
        })
    };
    assert!(holds(&text));
    for at in 0..text.len() {
        let other = if &text[at..=at] == "A" { "B" } else { "A" };
        assert!(!holds(&[&text[..at], other, &text[at + 1..]].concat()) && !holds(&text[..at]));
    }
}

#[tokio::test]
async fn nothing_is_sent_to_a_door_of_another_cluster() {
    let mut house = House::new().await;
    let token = Token::new(&Credentials::found(), HOUR);
    assert!(matches!(join::<u8>(house.address, &token, "b").await, Err(CallError::Stranger)));
    house.saw(&["its token or its membership is of another cluster"]).await;
}

#[tokio::test]
async fn the_pin_alone_opens_nothing() {
    let mut house = House::new().await;
    let guessed = Credentials { pin: house.credentials.pin, ..Credentials::found() };
    assert!(join::<u8>(house.address, &Token::new(&guessed, HOUR), "b").await.is_err());
    assert!(Caller::new("b".into(), guessed).connect(house.address).await.is_err());
    let tcp = TcpStream::connect(house.address).await.unwrap();
    assert!(call::<()>(tcp, anonymous(house.credentials.pin), |_| Knock::Enter).await.is_err());
    let refusals =
        ["the token is wrong", "the cluster's secret is wrong", "it showed no certificate"];
    house.saw(&refusals).await;
}

#[tokio::test]
async fn plain_text_and_silence_are_refused() {
    let mut house = House::new().await;
    let mut plain = TcpStream::connect(house.address).await.unwrap();
    plain.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").await.unwrap();
    let _silent = TcpStream::connect(house.address).await.unwrap();
    house.saw(&["it does not speak TLS", "it did not finish its handshake within 5s"]).await;
}
