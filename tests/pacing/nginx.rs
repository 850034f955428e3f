//! A real nginx, whose `limit_req` sends nothing but a bare 429.

use std::{
    net::{SocketAddr, TcpListener},
    process::Stdio,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use tokio::{net::TcpStream, process::Command};
use tower_pace::{Client, event::Event};
use tower_pace_sim::{Chat, Provider};

const RATE: u64 = 200;
const BURST: u64 = 40;
const REQUESTS: u64 = 4000;

fn config(front: SocketAddr, backend: SocketAddr) -> String {
    let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let temp_paths = temp_paths.map(|kind| format!("{kind}_temp_path {kind};")).join(" ");
    format!(
        "daemon off; master_process off; pid nginx.pid; error_log stderr crit;
         events {{ worker_connections 900; }}
         http {{
           access_log off; {temp_paths}
           keepalive_requests 100000;
           limit_req_zone $server_port zone=api:1m rate={RATE}r/s;
           upstream backend {{ server {backend}; keepalive 64; }}
           server {{
             listen {front};
             location / {{
               limit_req zone=api burst={BURST} nodelay;
               limit_req_status 429;
               proxy_pass http://backend;
               proxy_http_version 1.1;
               proxy_set_header Connection \"\";
             }}
           }}
         }}"
    )
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn nothing_is_lost_behind_nginx() -> Result<(), tower_pace::BoxError> {
    let provider = Provider::builder().track_requests().build();
    let backend = provider.serve().await?;
    let front = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("nginx.conf"), config(front, backend.addr()))?;
    let mut nginx = Command::new("nginx");
    nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder.path());
    let _nginx = nginx.stdin(Stdio::null()).kill_on_drop(true).spawn()?;
    for _ in 0..200 {
        if TcpStream::connect(front).await.is_ok() {
            break;
        }
        tokio::time::sleep(Duration::from_millis(25)).await;
    }

    let (refusal, refusals) = std::sync::mpsc::channel();
    let client = Client::builder().deadline(Duration::from_secs(300)).on_event(move |event| {
        if matches!(event, Event::Retry { .. }) {
            refusal.send(()).ok();
        }
    });
    let (client, origin, start) = (client.build()?, format!("http://{front}"), Instant::now());
    let send = async |id| {
        let response = client.send(Chat::new(id).request_to(&origin).ok()?).await.ok()?;
        let answer = response.into_body().bytes().await.ok()?;
        String::from_utf8_lossy(&answer).contains(&format!("request-{id} ")).then_some(())
    };
    let answers = stream::iter(0..REQUESTS).map(send).buffer_unordered(256);
    let answered = answers.filter_map(std::future::ready).count().await;

    let best = (REQUESTS - BURST - 1) as f64 / RATE as f64;
    let waste = 100.0 * refusals.try_iter().count() as f64 / REQUESTS as f64;
    println!(
        "{waste:.1} refusals per 100, {:.3} times the best time",
        start.elapsed().as_secs_f64() / best
    );
    assert_eq!((answered as u64, provider.stats().answered_twice), (REQUESTS, 0));
    Ok(())
}
