//! Runs the binary in a folder of its own.

use std::{fs, path::PathBuf, process::Stdio, time::Duration};

use serde_json::Value;
use tempfile::TempDir;
use tokio::{
    process::{Child, Command},
    time::{sleep, timeout},
};
use tower_pace_sim::Chat;

pub(crate) const KEY: &str = "sk-test-0123456789/abcdefghij";
pub(crate) const PACE: &str = env!("CARGO_BIN_EXE_pace");
pub(crate) const BATCH: [&str; 4] = ["batch", "in.jsonl", "--output", "out.jsonl"];

/// Only a hang takes this long.
const HANG: Duration = Duration::from_secs(120);

pub(crate) fn line(id: u64) -> String {
    let body = Chat::new(id).json();
    format!(r#"{{"custom_id":"job-{id}","method":"POST","url":"{}","body":{body}}}"#, Chat::PATH)
}

pub(crate) fn lines(count: u64) -> String {
    (0..count).map(|id| line(id) + "\n").collect()
}

pub(crate) struct Folder {
    folder: TempDir,
    pub(crate) base_url: String,
}

impl Folder {
    pub(crate) fn new(base_url: impl Into<String>, input: impl AsRef<[u8]>) -> Self {
        let folder = Self { folder: TempDir::new().unwrap(), base_url: base_url.into() };
        folder.write("in.jsonl", input);
        folder
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    /// Empty if there is no such file.
    pub(crate) fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into()
    }

    pub(crate) fn records(&self, name: &str) -> Vec<Value> {
        self.read(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub(crate) fn ids(&self, name: &str) -> Vec<String> {
        let id = |record: &Value| record["custom_id"].as_str().unwrap().to_owned();
        let mut ids: Vec<_> = self.records(name).iter().map(id).collect();
        ids.sort();
        ids
    }

    /// Checks that each of `lines(count)` has the simulator's answer to it, once.
    pub(crate) fn assert_complete(&self, count: u64) {
        let mut expected: Vec<_> = (0..count).map(|id| format!("job-{id}")).collect();
        expected.sort();
        assert_eq!(self.ids("out.jsonl"), expected);
        for record in self.records("out.jsonl") {
            let label = record["custom_id"].as_str().unwrap().replace("job", "request") + " ";
            let answer = &record["response"]["body"]["choices"][0]["message"]["content"];
            assert!(answer.as_str().unwrap().starts_with(&label), "{record}");
        }
        assert!(!self.path("out.errors.jsonl").exists());
    }

    /// The base URL is always set, so that no test can reach a real provider.
    pub(crate) fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(&self.folder)
            .env("OPENAI_BASE_URL", &self.base_url)
            .env("OPENAI_API_KEY", KEY)
            .env_remove("PACE_REDIS_URL")
            .env("NO_PROXY", "*")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        command
    }

    pub(crate) fn batch(&self, options: &[&str]) -> Command {
        let mut command = self.program(PACE);
        command.args(BATCH).args(options);
        command
    }

    /// A batch that starts after the shell has run `setup`.
    #[cfg(unix)]
    pub(crate) fn batch_after(&self, setup: &str) -> Command {
        let mut command = self.program("sh");
        command.args(["-c", &format!("{setup}; exec \"$@\""), "sh", PACE]).args(BATCH);
        command
    }

    pub(crate) async fn run(&self, options: &[&str]) -> Ran {
        run(&mut self.batch(options)).await
    }
}

#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Ran {
    #[track_caller]
    pub(crate) fn exits(&self, status: i32) -> &Self {
        assert_eq!(self.status, Some(status), "{self:#?}");
        self
    }

    #[track_caller]
    pub(crate) fn says(&self, text: &str) -> &Self {
        assert!(self.stdout.contains(text) || self.stderr.contains(text), "{text}: {self:#?}");
        self
    }

    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

pub(crate) async fn run(command: &mut Command) -> Ran {
    finish(command.spawn().unwrap()).await
}

/// Every run is also checked for the key and for terminal escapes.
pub(crate) async fn finish(child: Child) -> Ran {
    let output = timeout(HANG, child.wait_with_output()).await.unwrap().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    for text in [&stdout, &stderr] {
        assert!(!text.contains(KEY) && !text.contains(['\x1b', '\r', '\u{9b}']), "{text:?}");
    }
    Ran { status: output.status.code(), stdout, stderr }
}

pub(crate) async fn until(mut condition: impl FnMut() -> bool) {
    let wait = async {
        while !condition() {
            sleep(Duration::from_millis(2)).await;
        }
    };
    timeout(HANG, wait).await.unwrap();
}

/// Reads standard error up to the first line that holds `text`, and then closes it.
pub(crate) async fn hear(child: &mut Child, text: &str) -> String {
    use tokio::io::{AsyncBufReadExt, BufReader};

    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    let listen = async {
        while let Some(line) = lines.next_line().await.unwrap() {
            if line.contains(text) {
                return line;
            }
        }
        panic!("never said {text}");
    };
    timeout(HANG, listen).await.unwrap()
}

#[cfg(unix)]
pub(crate) async fn signal(child: &Child, name: &str) {
    let kill = format!("kill -{name} {}", child.id().unwrap());
    assert!(Command::new("sh").args(["-c", &kill]).status().await.unwrap().success());
}
