//! URLs, passwords, TLS, clusters and what is stored.

use std::time::Duration;

use tower_pace_sim::{Dialect, Limit, Provider, Server};

use super::redis::Redis;
use crate::harness::{Folder, KEY, lines, run};

async fn batch() -> (Folder, Server) {
    let limit = Limit::requests(6000, Duration::from_secs(60));
    let provider = Provider::builder().limit(limit).dialect(Dialect::OpenAi).build();
    let server = provider.serve().await.unwrap();
    (Folder::new(server.url(), lines(20)), server)
}

#[tokio::test]
async fn a_wrong_url_is_named_without_its_password() {
    let (folder, _server) = batch().await;
    // A server of our own that hangs up on every caller.
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move { while listener.accept().await.is_ok() {} });
    for (url, problem) in [
        (format!("http://:hunter2@{address}"), "the Redis URL is not of the form"),
        ("redis://:hunter2@127.0.0.1:port".into(), "the Redis URL is not of the form"),
        (format!("redis://:hunter2@{address}"), &format!("Redis at {address} cannot be used")),
    ] {
        let ran = folder.run(&["--redis", &url]).await;
        assert!(!ran.exits(2).says(problem).stderr.contains("hunter2"));
    }
    let help = run(folder.batch(&["--help"]).env("PACE_REDIS_URL", "redis://:hunter2@host")).await;
    assert!(!help.says("PACE_REDIS_URL").stdout.contains("hunter2"));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_password_comes_from_the_url_and_is_never_shown() {
    let redis = Redis::with(|_| "--requirepass hunter/2".into()).await;
    let (folder, _server) = batch().await;
    let url = |user: &str| format!("redis://{user}127.0.0.1:{}", redis.port);
    for wrong in ["", ":hunter3@", "nobody:hunter%2F2@"] {
        let ran = folder.run(&["--redis", &url(wrong)]).await;
        assert!(!ran.exits(2).says("refused the user name or password").stderr.contains("hunter"));
    }
    folder.run(&["--redis", &url(":hunter%2F2@")]).await.exits(0);
    folder.assert_complete(20);
    let fleet = tower_pace::Fleet::connect(&url(":hunter%2F2@")).await.unwrap();
    assert!(!format!("{fleet:?}").contains("hunter"));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn tls_works_with_a_trusted_certificate_and_only_with_one() {
    let (folder, _server) = batch().await;
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    folder.write("cert.pem", identity.cert.pem());
    folder.write("key.pem", identity.signing_key.serialize_pem());
    let [cert, key] = ["cert.pem", "key.pem"].map(|name| folder.path(name).display().to_string());
    let files = format!("--tls-cert-file {cert} --tls-key-file {key} --tls-auth-clients no");
    let redis = Redis::with(|port| format!("--port 0 --tls-port {port} {files}")).await;

    let options = ["--redis", &format!("rediss://127.0.0.1:{}", redis.port)];
    folder.run(&options).await.exits(2).says("certificate");
    run(folder.batch(&options).env("SSL_CERT_FILE", cert)).await.exits(0);
    folder.assert_complete(20);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn every_key_is_versioned_expires_and_holds_no_credential() {
    let (redis, (folder, _server)) = (Redis::start().await, batch().await);
    folder.run(&["--redis", &redis.url(), "--rpm", "6000", "--tpm", "9000000"]).await.exits(0);

    let keys = redis.cli("keys *").await;
    assert_eq!(keys.lines().count(), 2, "{keys}");
    for key in keys.lines() {
        assert!(key.starts_with("pace:v1:{") && !key.contains(KEY));
        assert!(redis.cli(&format!("pttl {key}")).await.parse::<i64>().unwrap() > 0);
        let value = redis.cli(&format!("get {key}")).await;
        assert!(value.contains("meters") && !value.contains(KEY));
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn any_node_of_a_cluster_serves() {
    let node = || Redis::with(|_| "--cluster-enabled yes".into());
    let nodes = [node().await, node().await, node().await];
    let addresses = nodes.each_ref().map(|node| format!("127.0.0.1:{}", node.port)).join(" ");
    let created = nodes[0].cli(&format!("--cluster create {addresses} --cluster-yes")).await;
    for node in &nodes {
        let mut looks = 0..600;
        while !node.cli("cluster info").await.contains("cluster_state:ok") {
            assert!(looks.next().is_some(), "{created}");
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    let (folder, _server) = batch().await;
    for node in &nodes {
        folder.write("out.jsonl", "");
        folder.run(&["--redis", &node.url(), "--rpm", "6000"]).await.exits(0);
        folder.assert_complete(20);
    }
    let mut keys = Vec::new();
    for node in &nodes {
        keys.push(node.cli("keys *:quota").await.lines().count());
    }
    keys.sort();
    assert_eq!(keys, [0, 0, 2]);
}
