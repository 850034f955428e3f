use std::{
    env,
    sync::{Arc, Mutex},
};

use http::{Request, Response, header::PROXY_AUTHORIZATION, request::Parts};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    process::Command,
};
use tower_pace::{Body, BoxError, Client, signal::Verdict};

use crate::server::*;

/// `user:secret`
const CREDENTIALS: &str = "Basic dXNlcjpzZWNyZXQ=";

/// A CONNECT proxy that asks for a password, and leads to one server only.
struct Proxy {
    port: u16,
    requests: Arc<Mutex<Vec<Parts>>>,
}

impl Proxy {
    async fn to(server: &Server) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = Self { port: listener.local_addr().unwrap().port(), requests: Arc::default() };
        let (requests, target) = (proxy.requests.clone(), server.port);
        let tunnel = service_fn(move |mut request: Request<Incoming>| {
            let is_allowed =
                request.headers().get(PROXY_AUTHORIZATION).is_some_and(|c| c == CREDENTIALS);
            let upgrade = hyper::upgrade::on(&mut request);
            requests.lock().unwrap().push(request.into_parts().0);
            tokio::spawn(async move {
                let mut client = TokioIo::new(upgrade.await?);
                let mut server = TcpStream::connect(("127.0.0.1", target)).await?;
                Ok::<_, BoxError>(copy_bidirectional(&mut client, &mut server).await?)
            });
            let status = if is_allowed { 200 } else { 407 };
            std::future::ready(Response::builder().status(status).body(String::new()))
        });
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let connection =
                    http1::Builder::new().serve_connection(TokioIo::new(socket), tunnel.clone());
                tokio::spawn(connection.with_upgrades());
            }
        });
        proxy
    }

    fn url(&self, password: &str) -> String {
        format!("http://user:{password}@127.0.0.1:{}", self.port)
    }

    fn requests(&self) -> Vec<Parts> {
        self.requests.lock().unwrap().clone()
    }
}

#[tokio::test]
async fn the_proxy_and_the_server_each_see_only_their_own_credential() {
    for protocol in [HTTP1, HTTP2] {
        let server = Server::start(protocol).await;
        let proxy = Proxy::to(&server).await;
        let mut request = server.post("/", "hello");
        request.headers_mut().insert("authorization", 7.into());
        let client = server.client().proxy(proxy.url("secret"), "").build().unwrap();
        assert_eq!(client.send(request).await.unwrap().into_body().bytes().await.unwrap(), "hello");

        let [connect] = &proxy.requests()[..] else { panic!("{:?}", proxy.requests()) };
        assert_eq!(
            (connect.method.as_str(), connect.uri.port_u16()),
            ("CONNECT", Some(server.port))
        );
        assert!(!connect.headers.contains_key("authorization"));
        assert!(!server.requests()[0].headers.contains_key(PROXY_AUTHORIZATION));
    }
}

#[tokio::test]
async fn a_wrong_password_is_tried_once_and_never_shown() {
    let server = Server::start(HTTP1).await;
    let proxy = Proxy::to(&server).await;
    let builder = server.client().proxy(proxy.url("mistyped"), "");
    assert!(!format!("{builder:?}").contains("mistyped"));
    let error = builder.build().unwrap().send(server.post("/", "")).await.unwrap_err();
    assert_eq!((error.signal().verdict, proxy.requests().len()), (Verdict::RouteRefused, 1));
    assert!(!format!("{error} {error:?}").contains("mistyped"));
    assert_eq!(server.connections(), 0);
}

/// A test cannot change its own environment, so this one runs itself again as the client.
#[tokio::test]
async fn the_environment_names_the_proxy_and_the_exceptions() {
    if let (Ok(url), Ok(root)) = (env::var("PROXY_TEST_URL"), env::var("PROXY_TEST_ROOT")) {
        let client = Client::builder().root_certificate(root).build().unwrap();
        let response = bounded(client.send(Request::get(url).body(Body::empty()).unwrap())).await;
        return assert_eq!(response.unwrap().status(), 200);
    }
    let cases = [
        ("HTTPS_PROXY", "", 1),
        ("https_proxy", "other.test", 1),
        ("ALL_PROXY", "", 1),
        ("HTTP_PROXY", "", 0),
        ("HTTPS_PROXY", "other.test, 127.0.0.1", 0),
        ("HTTPS_PROXY", "127.0.0.0/8", 0),
        ("HTTPS_PROXY", "*", 0),
    ];
    for (variable, exceptions, tunnels) in cases {
        let server = Server::start(HTTP2).await;
        let proxy = Proxy::to(&server).await;
        let mut child = Command::new(env::current_exe().unwrap());
        child.arg("the_environment_names_the_proxy").kill_on_drop(true).env_clear();
        child.env("PROXY_TEST_URL", server.url("/")).env("PROXY_TEST_ROOT", &server.authority_pem);
        child.env(variable, proxy.url("secret")).env("NO_PROXY", exceptions);
        let output = bounded(child.output()).await.unwrap();
        assert!(output.status.success(), "{output:?}");
        let counts = (server.requests().len(), proxy.requests().len());
        assert_eq!(counts, (1, tunnels), "{variable}, NO_PROXY={exceptions}");
    }
}
