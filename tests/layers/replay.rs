use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};
use tower::{Layer, service_fn};
use tower_pace::{Body, BoxError, body::Recording};

use crate::{api::*, retry::exact};

/// A body that cannot be cloned, has no known length and is not always ready.
fn streamed(frames: Vec<Result<Frame<Bytes>, &'static str>>) -> Body {
    Body::new(StreamBody::new(stream::iter(frames).then(|frame| async {
        tokio::task::yield_now().await;
        frame
    })))
}

fn chunks(count: u8) -> Vec<Result<Frame<Bytes>, &'static str>> {
    (0..count).map(|n| Ok(Frame::data(vec![n; 100].into()))).collect()
}

#[tokio::test]
async fn every_attempt_gets_the_same_bytes_wherever_earlier_ones_stopped() {
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let count = rng.u8(..6);
        let trailers = rng.bool().then(|| HeaderMap::from_iter([(http::header::ETAG, 1.into())]));
        let mut frames = chunks(count);
        frames.extend(trailers.clone().map(|trailers| Ok(Frame::trailers(trailers))));

        let mut body = streamed(frames);
        let recording = Recording::start(&mut body, 1000);
        for _ in 0..rng.usize(1..4) {
            for _ in 0..rng.u8(..count + 3) {
                body.frame().await;
            }
            let mut earlier = std::mem::replace(&mut body, recording.replay().unwrap());
            assert!(earlier.frame().await.unwrap().is_err(), "seed {seed}");
        }
        let _kept = rng.bool().then_some(recording);
        assert!(body.size_hint().lower() <= u64::from(count) * 100, "seed {seed}");
        let sent = body.collect().await.unwrap();
        assert_eq!(sent.trailers(), trailers.as_ref(), "seed {seed}");
        assert_eq!(sent.to_bytes(), streamed(chunks(count)).bytes().await.unwrap(), "seed {seed}");
    }
}

#[tokio::test]
async fn a_body_that_failed_is_not_replayed_short() {
    let mut frames = chunks(1);
    frames.push(Err("the disk failed"));
    let mut body = streamed(frames);
    let recording = Recording::start(&mut body, 1000);
    assert!(body.bytes().await.is_err());
    assert!(recording.replay().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_replayed_up_to_the_cap_and_sent_once_beyond_it() {
    for (count, sent) in [(10, vec![1000; 5]), (11, vec![1100])] {
        let lengths = Arc::new(Mutex::new(Vec::new()));
        let log = lengths.clone();
        let api = service_fn(move |request: Request<Body>| {
            let log = log.clone();
            async move {
                let length = request.into_body().bytes().await?.len();
                log.lock().unwrap().push(length);
                Ok::<_, BoxError>(Response::builder().status(502).body(Body::empty())?)
            }
        });
        let request = Request::put("/").body(streamed(chunks(count))).unwrap();
        let response = exact().max_replay_bytes(1000).layer(api).send(request).await.unwrap();
        assert_eq!(response.status(), 502);
        assert_eq!(*lengths.lock().unwrap(), sent);
    }
}
