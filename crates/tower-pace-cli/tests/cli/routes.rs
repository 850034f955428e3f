//! `--routes`: failover and sharing between providers.

use tower_pace_sim::{Outage, Provider};

use crate::{
    harness::{Folder, KEY, Ran, finish, hear, lines, run},
    server::{Scripted, reply},
};

const SPARE_KEY: &str = "spare-0123456789-0123456789";

fn route(url: &str, more: &str) -> String {
    format!("[[route]]\nbase_url = \"{url}\"\napi_key_env = \"OPENAI_API_KEY\"\n{more}\n")
}

fn spare(url: &str, more: &str) -> String {
    route(url, more).replace("OPENAI_API_KEY", "SPARE_KEY")
}

fn command(folder: &Folder, routes: &[String]) -> tokio::process::Command {
    folder.write("routes.toml", routes.concat());
    let mut command = folder.batch(&["--routes", "routes.toml"]);
    command.env("SPARE_KEY", SPARE_KEY);
    command
}

async fn run_over(folder: &Folder, routes: &[String]) -> Ran {
    run(&mut command(folder, routes)).await
}

#[tokio::test]
async fn requests_pass_a_route_that_is_down_and_one_that_is_out_of_credit() {
    let providers = [(); 3].map(|()| Provider::builder().track_requests().build());
    providers[0].go_down(Outage::Unavailable);
    providers[1].spend_credit();
    let (mut servers, mut routes) = (Vec::new(), Vec::new());
    for (provider, name) in providers.iter().zip(["down", "spent", "sound"]) {
        let server = provider.serve().await.unwrap();
        routes.push(route(&server.url(), &format!("name = \"{name}\"")));
        servers.push(server);
    }
    let folder = Folder::new(servers[0].url(), lines(1_000));
    run_over(&folder, &routes).await.exits(0).says("Route spent is set aside: quota_exhausted");

    folder.assert_complete(1_000);
    assert!(folder.records("out.jsonl").iter().all(|record| record["pace"]["route"] == "sound"));
    assert_eq!(providers[2].stats().answered_twice, 0);
}

#[tokio::test]
async fn each_route_gets_its_own_key_path_and_model() {
    let (first, second) = (Scripted::new(|_| reply(401, "{}")).await, Scripted::ok().await);
    let folder = Folder::new(&first.url, lines(1));
    let routes = [
        spare(
            &format!("{}/openai/v1", second.url),
            "rank = 7\nmodel = \"other\"\napi_key_header = \"x-api-key\"",
        ),
        route(&first.url, "rank = 2"),
    ];
    run(command(&folder, &routes).args(["-H", "x-team: a"])).await.exits(0);

    let (first, second) = (&first.take()[0], &second.take()[0]);
    assert_eq!(first.headers()["authorization"], format!("Bearer {KEY}"));
    assert_eq!(second.headers()["x-api-key"], SPARE_KEY);
    assert!(!first.headers().contains_key("x-api-key"));
    assert!(!second.headers().contains_key("authorization"));
    assert_eq!(second.headers()["x-team"], "a");
    assert_eq!(second.uri(), "/openai/v1/chat/completions");
    assert_eq!(*second.body(), first.body().replace("\"sim\"", "\"other\""));
}

#[tokio::test]
async fn equal_ranks_share_the_load_within_their_declared_limits() {
    let (first, second) = (Scripted::ok().await, Scripted::ok().await);
    let folder = Folder::new(&first.url, lines(3));
    let routes =
        [route(&first.url, "rank = 0\nrpm = 1"), spare(&second.url, "rank = 0\ntpm = 150")];
    let mut child = command(&folder, &routes).spawn().unwrap();
    hear(&mut child, "2/3, ").await;
    assert_eq!((first.count(), second.count()), (1, 1));
    child.start_kill().unwrap();
    finish(child).await;
}

#[tokio::test]
async fn the_run_stops_when_no_route_has_a_key_and_credit() {
    let refusing = Scripted::new(|_| reply(401, format!(r#"{{"message":"{SPARE_KEY}?"}}"#))).await;
    let spent = Scripted::new(|_| reply(429, r#"{"error":{"code":"insufficient_quota"}}"#)).await;
    let folder = Folder::new(&spent.url, lines(500));
    let routes = [route(&spent.url, "name = \"main\""), spare(&refusing.url, "name = \"spare\"")];
    let ran = run_over(&folder, &routes).await;
    ran.exits(3).says("0 failed, 500 still to do").says("main: ").says("spare: ");
    ran.says("\"job-");
    assert!(!ran.stdout.contains(SPARE_KEY));
}

#[tokio::test]
async fn a_line_too_large_for_the_only_sound_route_fails_alone() {
    let large = r#"{"custom_id":"large","body":{"model":"sim","prompt":"x","max_tokens":900000}}"#;
    for (status, rank) in [(402, 0), (402, 2), (401, 0)] {
        let barred = Scripted::new(move |_| reply(status, "{}")).await;
        let sound = Scripted::ok().await;
        let folder = Folder::new(&sound.url, format!("{large}\n{}", lines(3)));
        let routes = [
            route(&barred.url, &format!("rank = {rank}")),
            spare(&sound.url, "rank = 1\ntpm = 100000"),
        ];
        let ran = run(command(&folder, &routes).args(["-c", "1"])).await;
        ran.exits(1).says("3 succeeded, 1 failed").says("\"large\" failed: request not sent");
        assert_eq!(folder.records("out.errors.jsonl")[0]["error"]["code"], "too_large");
    }
}

#[tokio::test]
async fn a_mistake_in_the_file_is_named_with_its_line() {
    let server = Scripted::ok().await;
    let folder = Folder::new(&server.url, lines(1));
    let sound = route(&server.url, "name = \"a\"");
    for (second, problem) in [
        (route(&server.url, &format!("api_key = \"{KEY}\"")), "line 8: unknown field `api_key`"),
        ("[[route]]\napi_key_env = \"SPARE_KEY\"".into(), "line 5: missing field `base_url`"),
        ("[[routes]]".into(), "line 5: unknown field `routes`"),
        (route(&server.url, "rpm = 0"), "line 8: invalid value"),
        (route("nowhere", ""), "line 5: base_url: "),
        (sound.replace("OPENAI_API_KEY", "UNSET"), "line 5: api_key_env: UNSET is not set"),
        (sound.replace("OPENAI_API_KEY", KEY), "not the key itself"),
        (sound.clone(), "the same name"),
    ] {
        run_over(&folder, &[sound.clone(), second]).await.exits(2).says(problem);
    }
    run_over(&folder, &[]).await.exits(2).says("routes.toml has no [[route]] table");
    for (option, value, problem) in [
        ("--base-url", &*server.url, "cannot be used with"),
        ("-H", "x-api-key: k", "every route"),
        ("-H", "OpenAI-Project: p", "openai-project belongs to one account"),
        ("-H", "Host: h", "host belongs to one account or host"),
    ] {
        let mut command = command(&folder, std::slice::from_ref(&sound));
        run(command.args([option, value])).await.exits(2).says(problem);
    }
    let mut command = command(&folder, &[route(&server.url, "api_key_header = \"X-Pass\"")]);
    run(command.args(["-H", "x-pass: p"])).await.exits(2).says("also given as a --header");
    assert_eq!(server.count(), 0);
}
