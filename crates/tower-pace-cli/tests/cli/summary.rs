//! The figures at the end of a run.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use serde_json::json;

use crate::{
    harness::{Folder, lines, run},
    server::{Scripted, reply},
};

const PRICES: [&str; 6] = ["--input-price", "2", "--cached-price", "0.5", "--output-price", "10"];

/// Refuses the first two attempts.
async fn server() -> Scripted {
    let attempts = Arc::new(AtomicU32::new(0));
    Scripted::new(move |_| {
        if attempts.fetch_add(1, SeqCst) < 2 {
            let mut response = reply(429, "{}");
            response.headers_mut().insert("retry-after-ms", "10".parse().unwrap());
            return response;
        }
        let usage = json!({
            "prompt_tokens": 1000,
            "prompt_tokens_details": {"cached_tokens": 400},
            "completion_tokens": 50,
        });
        reply(200, json!({"usage": usage}).to_string())
    })
    .await
}

#[tokio::test]
async fn for_people() {
    let folder = Folder::new(server().await.url, lines(5));
    let ran = folder.run(&PRICES).await;
    ran.exits(0)
        .says("Requests  5 succeeded, 0 failed\n")
        .says("Attempts  2 retried, 2 refused by a rate limit\n")
        .says("Latency   p50 ")
        .says("Tokens    5,000 in, 250 out, 2,000 of the input cached\n")
        .says("Cost      0.0095\n");
}

#[tokio::test]
async fn for_scripts() {
    let folder = Folder::new(server().await.url, lines(5));
    // Without a price for answers, any cost would be too low.
    let mut summary = folder.run(&["--json", "--input-price", "2"]).await.exits(0).json();
    let (latency, seconds) = (summary["latency_seconds"].take(), summary["seconds"].take());
    let times = [&latency["p50"], &latency["p90"], &latency["p99"], &latency["max"]];
    let times = times.map(|time| time.as_f64().unwrap());
    assert!(times.is_sorted() && times[0] > 0.0 && seconds.as_f64().unwrap() >= times[0]);
    assert_eq!(
        summary,
        json!({
            "total": 5, "succeeded": 5, "failed": 0, "skipped": 0, "remaining": 0,
            "retries": 2, "refusals": 2, "seconds": null, "latency_seconds": null,
            "tokens": {"input": 5000, "cached_input": 2000, "output": 250, "unreported": 0},
            "cost": null, "errors_file": null, "stopped": null,
        })
    );
}

#[tokio::test]
async fn latency_leaves_out_the_queue_and_missing_usage_is_not_free() {
    let folder = Folder::new(Scripted::ok().await.url, lines(3));
    let summary = run(folder.batch(&PRICES).args(["--json", "--rpm", "40"])).await.exits(0).json();
    let [median, whole] = [&summary["latency_seconds"]["p50"], &summary["seconds"]];
    // The three are 1.5 s apart, so with its wait the middle one would take half of the run.
    assert!(median.as_f64().unwrap() < whole.as_f64().unwrap() * 0.4, "{summary}");
    assert_eq!((&summary["tokens"]["unreported"], &summary["cost"]), (&json!(3), &json!(null)));
}
