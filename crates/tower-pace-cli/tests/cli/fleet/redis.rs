//! A `redis-server` that lives as long as its test.

use std::{process::Stdio, time::Duration};

use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    process::{Child, Command},
    time::{Instant, sleep_until},
};
use tower_pace::Fleet;

pub(super) struct Redis {
    pub(super) port: u16,
    pub(super) process: Child,
    options: Vec<String>,
    folder: TempDir,
}

fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

impl Redis {
    pub(super) async fn start() -> Self {
        Self::with(|_| String::new()).await
    }

    /// Starts with the options for a free port, and with another if someone took that first.
    pub(super) async fn with(options: impl Fn(u16) -> String) -> Self {
        for _ in 0..10 {
            let (port, folder) = (free_port(), TempDir::new().unwrap());
            let options = format!("--port {port} {}", options(port));
            let options: Vec<_> = options.split_whitespace().map(String::from).collect();
            if let Some(process) = launch(&options, &folder).await {
                return Self { port, process, options, folder };
            }
        }
        panic!("redis-server does not start");
    }

    pub(super) fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// A connection of its own, as another process would have.
    pub(super) async fn fleet(&self) -> Fleet {
        Fleet::connect(&self.url()).await.unwrap()
    }

    /// The URL of a relay for one connection, which holds back each reply.
    pub(super) async fn delayed_by(&self, delay: Duration) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let mut server = TcpStream::connect(("127.0.0.1", self.port)).await.unwrap();
        tokio::spawn(async move {
            let mut client = listener.accept().await.unwrap().0;
            let ((mut asks, mut to_client), (mut replies, mut to_server)) =
                (client.split(), server.split());
            let (late, mut due) = tokio::sync::mpsc::unbounded_channel();
            let read = async {
                let mut reply = Vec::new();
                while replies.read_buf(&mut reply).await.is_ok_and(|length| length > 0) {
                    late.send((Instant::now() + delay, std::mem::take(&mut reply))).unwrap();
                }
            };
            let write = async {
                while let Some((at, reply)) = due.recv().await {
                    sleep_until(at).await;
                    to_client.write_all(&reply).await.unwrap();
                }
            };
            tokio::join!(tokio::io::copy(&mut asks, &mut to_server), read, write)
        });
        url
    }

    pub(super) async fn kill(&mut self) {
        self.process.kill().await.unwrap();
    }

    pub(super) async fn restart_empty(&mut self) {
        self.process = launch(&self.options, &self.folder).await.unwrap();
    }

    pub(super) async fn cli(&self, command: &str) -> String {
        let mut cli = Command::new("redis-cli");
        cli.args(["-h", "127.0.0.1", "-p", &self.port.to_string()]).args(command.split(' '));
        String::from_utf8_lossy(&cli.output().await.unwrap().stdout).trim().into()
    }
}

async fn launch(options: &[String], folder: &TempDir) -> Option<Child> {
    let mut process = Command::new("redis-server")
        .args(["--bind", "127.0.0.1", "--save", ""])
        .args(options)
        .current_dir(folder)
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .expect("redis-server is installed");
    let mut log = BufReader::new(process.stdout.as_mut()?).lines();
    while !log.next_line().await.ok()??.contains("Ready to accept connections") {}
    Some(process)
}
