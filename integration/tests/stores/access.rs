//! URLs, certificates and passwords: the right ones work, and wrong ones are explained.

use etcd_client::Permission;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use ringkeeper_control::{EtcdSettings, Store};
use ringkeeper_integration::etcd::{Etcd, Site};

use crate::rig::{Rig, epochs, job, jobs};

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    /// A certificate and its key.
    fn issue(&self, name: &str) -> (Option<String>, Option<String>) {
        let (params, key) =
            (CertificateParams::new([name.into()]).unwrap(), KeyPair::generate().unwrap());
        (Some(params.signed_by(&key, &self.0).unwrap().pem()), Some(key.serialize_pem()))
    }
}

/// Asserts that the rig's settings, once spoilt, are refused with these words.
async fn is_refused(rig: &Rig, words: &str, spoil: impl FnOnce(&mut EtcdSettings)) {
    let mut settings = rig.settings.clone().unwrap();
    spoil(&mut settings);
    let check = async { Store::open(&rig.home, Some(&settings))?.check().await };
    let refusal = check.await.expect_err(words).to_string();
    assert!(refusal.contains(words), "{words:?} is not in: {refusal}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wrong_url_is_explained() {
    let rig = Rig::with_etcd(1);
    for url in ["", "127.0.0.1", "ftp://127.0.0.1:1", "http://127.0.0.1:1/v3", "http://a b:1"] {
        is_refused(&rig, "such as http://", |it| it.urls = vec![url.into()]).await;
    }
    is_refused(&rig, "has no URL", |it| it.urls.clear()).await;
    is_refused(&rig, "apart", |it| it.urls = vec!["http://me:secret@127.0.0.1:1".into()]).await;
    is_refused(&rig, "cannot name a cluster", |it| it.cluster = "a/b".into()).await;
    let nobody = format!("http://{}:1", Site::on_loopback().address);
    is_refused(&rig, "Check that etcd is running", |it| it.urls = vec![nobody]).await;
    is_refused(&rig, "has no users", |it| {
        (it.user, it.password) = (Some("a".into()), Some("b".into()))
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn mutual_tls_works_with_the_right_certificates_only() {
    let (rig, site) = (Rig::sqlite(), Site::on_loopback());
    let (ours, foreign) = (Authority::new("ours"), Authority::new("foreign"));
    let flag = |name: &str, pem: Option<String>| {
        let path = rig.home.root().join(name);
        std::fs::write(&path, pem.unwrap()).unwrap();
        format!("--{name}={}", path.display())
    };
    let (certificate, key) = ours.issue(&site.address.to_string());
    let flags = [
        &flag("cert-file", certificate),
        &flag("key-file", key),
        &flag("trusted-ca-file", Some(ours.0.pem())),
        "--client-cert-auth",
    ];
    let etcd = Etcd::start(vec![site], &flags);
    let mut rig = rig.turned_to(etcd);
    let settings = rig.settings();
    settings.ca = Some(ours.0.pem());
    (settings.certificate, settings.key) = ours.issue("controller");

    let leader = rig.lead("a").await;
    leader.commit(jobs([job(1, 1)])).await;
    assert_eq!(epochs(&leader.store).await, [(1, 1)]);

    is_refused(&rig, "authority that signed", |it| it.ca = Some(foreign.0.pem())).await;
    is_refused(&rig, "authority that signed", |it| it.ca = None).await;
    is_refused(&rig, "no PEM", |it| it.ca = Some("/etc/etcd/ca.pem".into())).await;
    is_refused(&rig, "client certificate", |it| (it.certificate, it.key) = foreign.issue("x"))
        .await;
    is_refused(&rig, "client certificate", |it| (it.certificate, it.key) = (None, None)).await;
    is_refused(&rig, "key that belongs", |it| it.key = ours.issue("another").1).await;
    is_refused(&rig, "Write https://", |it| it.urls[0] = it.urls[0].replace("https", "http")).await;
    is_refused(&rig, "https://", |it| {
        it.urls[0] = it.urls[0].replace("https", "http");
        (it.ca, it.certificate, it.key) = (None, None, None);
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_password_works_even_after_its_token_has_gone() {
    let etcd = Etcd::start(vec![Site::on_loopback()], &["--bcrypt-cost=4"]);
    let mut rig = Rig::sqlite().turned_to(etcd);
    let mut admin = rig.client().await;
    for name in ["root", "keeper", "stranger"] {
        admin.user_add(name, format!("{name}'s secret"), None).await.unwrap();
        admin.role_add(name).await.unwrap();
        admin.user_grant_role(name, name).await.unwrap();
    }
    admin
        .role_grant_permission("keeper", Permission::read_write("/ringkeeper/").with_prefix())
        .await
        .unwrap();
    admin.auth_enable().await.unwrap();
    let log_in = |name: &str| (Some(name.to_owned()), Some(format!("{name}'s secret")));
    let settings = rig.settings();
    (settings.user, settings.password) = log_in("keeper");
    assert!(!format!("{settings:?}").contains("secret"));

    let leader = rig.lead("a").await;
    let reader = rig.open();
    reader.check().await.unwrap();
    // Setting a password voids the user's tokens, just as their expiry does.
    admin.update_user(Some(("root".into(), "root's secret".into()))).await.unwrap();
    admin.user_change_password("keeper", "keeper's secret").await.unwrap();
    leader.store.commit(leader.term(), jobs([job(1, 1)])).await.unwrap();
    assert_eq!(epochs(&reader).await, [(1, 1)]);

    is_refused(&rig, "Check the user and password", |it| it.password = Some("guess".into())).await;
    is_refused(&rig, "wants a user", |it| (it.user, it.password) = (None, None)).await;
    is_refused(&rig, "both or neither", |it| it.password = None).await;
    is_refused(&rig, "Grant the user's role", |it| (it.user, it.password) = log_in("stranger"))
        .await;
}
