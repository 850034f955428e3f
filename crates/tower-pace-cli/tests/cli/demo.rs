//! `pace demo`, at a size that is just over the simulated quota.

use crate::{
    harness::{Folder, PACE, run},
    server::Scripted,
};

#[tokio::test]
async fn it_needs_no_key_or_server_and_accounts_for_every_request() {
    let server = Scripted::ok().await;
    let folder = Folder::new(&server.url, "");
    let mut command = folder.program(PACE);
    let ran = run(command.args(["demo", "--requests", "200"]).env_remove("OPENAI_API_KEY")).await;
    ran.exits(0).says("answered    lost   refused      time");

    let counts = |side: &str| -> Vec<u64> {
        let row = ran.stdout.lines().find_map(|line| line.strip_prefix(side)).unwrap();
        row.split_whitespace().take(3).map(|count| count.parse().unwrap()).collect()
    };
    let (plain, paced) = (counts("plain retry"), counts("tower-pace"));
    assert_eq!((plain[0] + plain[1], &paced[..2]), (200, &[200, 0][..]));
    assert!(paced[2] < plain[2], "{ran:#?}");
    assert_eq!(server.count(), 0);
}
