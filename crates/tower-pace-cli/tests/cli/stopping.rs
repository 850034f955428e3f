//! What ends a run early, ready to resume.

use std::sync::Arc;

use rustls::{ServerConfig, pki_types::PrivateKeyDer};
use tokio::net::{TcpListener, TcpSocket};
use tokio_rustls::TlsAcceptor;
use tower_pace_sim::Provider;

use crate::{
    harness::{Folder, KEY, finish, hear, lines, run},
    server::Scripted,
};

#[cfg(unix)]
mod signals {
    use crate::{
        harness::{Folder, finish, hear, lines, signal, until},
        server::{Scripted, reply},
    };

    #[tokio::test]
    async fn the_first_saves_what_is_in_flight_and_sends_no_more() {
        for name in ["INT", "TERM"] {
            let server = Scripted::ok().await.held();
            let folder = Folder::new(&server.url, lines(20));
            let mut child = folder.batch(&["-c", "3"]).spawn().unwrap();
            until(|| server.count() == 3).await;
            signal(&child, name).await;
            hear(&mut child, "Stopping").await;
            server.release();
            finish(child).await.exits(130).says("3 succeeded, 0 failed, 17 still to do");
            assert_eq!((server.count(), folder.records("out.jsonl").len()), (3, 3));

            folder.run(&[]).await.exits(0);
            assert_eq!((server.count(), folder.records("out.jsonl").len()), (20, 20));
        }
    }

    #[tokio::test]
    async fn requests_that_wait_have_not_failed() {
        let server = Scripted::new(|_| {
            let mut response = reply(429, "{}");
            response.headers_mut().insert("retry-after", "3600".parse().unwrap());
            response
        })
        .await;
        let folder = Folder::new(&server.url, lines(300));
        let mut child = folder.batch(&[]).spawn().unwrap();
        hear(&mut child, "waiting: provider asked to wait, 3").await;
        signal(&child, "INT").await;
        finish(child).await.exits(130).says("0 succeeded, 0 failed, 300 still to do");
        assert!(!folder.path("out.errors.jsonl").exists());
    }

    #[tokio::test]
    async fn the_second_does_not_wait_for_answers() {
        let server = Scripted::ok().await.held();
        let folder = Folder::new(&server.url, lines(1));
        let mut child = folder.batch(&[]).spawn().unwrap();
        until(|| server.count() == 1).await;
        signal(&child, "INT").await;
        hear(&mut child, "Stopping").await;
        signal(&child, "INT").await;
        finish(child).await.exits(130).says("1 still to do");
    }
}

#[tokio::test]
async fn a_bad_key_stops_the_run_early() {
    let provider = Provider::builder().api_key(KEY).build();
    let server = provider.serve().await.unwrap();
    let folder = Folder::new(server.url(), lines(1_000));
    let ran = run(folder.batch(&[]).env("OPENAI_API_KEY", "sk-wrong")).await;
    ran.exits(3).says("check the API key").says("0 failed, 1,000 still to do");
    assert!(provider.stats().attempts <= 256, "{:?}", provider.stats());

    folder.run(&[]).await.exits(0);
    folder.assert_complete(1_000);
}

#[tokio::test]
async fn spent_credit_stops_the_run_and_keeps_all_that_was_paid_for() {
    let provider = Provider::builder().credit(30).track_requests().build();
    let server = provider.serve().await.unwrap();
    let folder = Folder::new(server.url(), lines(200));
    let summary = folder.run(&["-c", "8", "--json"]).await.exits(3).json();
    assert_eq!(summary["stopped"]["code"], "credit_spent");
    assert_eq!(folder.records("out.jsonl").len(), 30);
    assert!(provider.stats().attempts <= 30 + 8);

    provider.restore_credit();
    folder.run(&[]).await.exits(0);
    folder.assert_complete(200);
    assert_eq!(provider.stats().answered_twice, 0);
}

#[tokio::test]
async fn a_host_that_never_answers_is_reported_and_not_waited_out() {
    // Bound, so that no other test gets the port, but not listening.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    let runs = [1, 500].map(async |count| {
        let folder = Folder::new(format!("{url}/v1?key={KEY}"), lines(count));
        let ran = folder.run(&[]).await;
        ran.exits(2).says(&format!("no answer from {url}/v1: ")).says("connect").says("0 failed");
    });
    futures_util::future::join_all(runs).await;
}

#[tokio::test]
async fn a_silent_host_is_told_of_early_and_given_up_only_after_the_timeout() {
    let hung = async {
        let server = Scripted::ok().await.held();
        let ran = Folder::new(&server.url, lines(3)).run(&["--timeout", "4s"]).await;
        ran.exits(2).says("accepts connections and is silent").says("0 failed, 3 still to do");
    };
    let slow = async {
        let server = Scripted::ok().await.held();
        let folder = Folder::new(&server.url, lines(3));
        let mut child = folder.batch(&["-c", "1"]).spawn().unwrap();
        hear(&mut child, "is silent. It may be busy, and is given 10m.").await;
        server.release();
        finish(child).await.exits(0).says("3 succeeded");
    };
    tokio::join!(hung, slow);
}

#[tokio::test]
async fn a_bad_certificate_is_reported() {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
    let tls =
        ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![made.cert.der().clone()], key);
    let acceptor = TlsAcceptor::from(Arc::new(tls.unwrap()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let folder = Folder::new(format!("https://{}", listener.local_addr().unwrap()), lines(20));
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(acceptor.accept(stream));
        }
    });
    folder.run(&[]).await.exits(2).says("certificate").says("0 failed, 20 still to do");
}

#[tokio::test]
async fn a_key_that_is_refused_with_403_stops_the_run_and_each_run_gets_further() {
    let server = Scripted::new(|_| crate::server::reply(403, r#"{"error":"Forbidden."}"#)).await;
    let folder = Folder::new(&server.url, lines(25));
    for (status, sent) in [(3, 10), (3, 20), (1, 25)] {
        folder.run(&["-c", "1"]).await.exits(status).says("Forbidden.");
        assert_eq!(server.take().len(), sent);
    }
}
