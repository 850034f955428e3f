use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::stream;
use http::HeaderMap;
use http_body::{Body, Frame};
use http_body_util::{BodyExt, Full, StreamBody};
use tower_pace::body::{Peek, Peeked, Truncated};

use crate::script::{Step, body, data, drain, pieces};

const SECOND: Duration = Duration::from_secs(1);
const TEXT: &str = "0123456789";

#[tokio::test(start_paused = true)]
async fn any_split_and_any_cap_lose_nothing() {
    for size in 1..=TEXT.len() {
        for cap in 0..=TEXT.len() + 1 {
            let peeked = Peek::new(body(pieces(TEXT, size)), cap, SECOND).await;
            assert_eq!(peeked.prefix(), &TEXT.as_bytes()[..cap.min(TEXT.len())]);
            assert_eq!(peeked.is_complete(), cap >= TEXT.len());
            assert!(matches!(drain(peeked).await, (text, None) if text == TEXT));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_detached_copy_is_whole_or_ends_in_an_error() {
    for cap in [0, 4, 10] {
        let peeked = Peek::new(Full::<Bytes>::from(TEXT), cap, SECOND).await;
        assert_eq!(peeked.size_hint().exact(), Some(10));
        let copy = peeked.detach();
        assert_eq!(copy.size_hint().exact(), (cap == 10).then_some(10));
        let (text, error) = drain(copy).await;
        assert_eq!(text, TEXT[..cap]);
        assert_eq!(error.is_some_and(|error| error.is::<Truncated>()), cap < 10);
    }
    assert!(drain(Peeked::whole(Full::<Bytes>::from(TEXT)).detach()).await.1.is_some());
}

#[tokio::test(start_paused = true)]
async fn detaching_lets_go_of_a_body_that_hangs() {
    let permit = Arc::new(());
    let held = Arc::clone(&permit);
    let hanging = body(vec![data("a"), Step::Hang]).map_frame(move |frame| {
        let _ = &held;
        frame
    });
    let copy = Peek::new(hanging, 100, SECOND).await.detach();
    assert_eq!(Arc::strong_count(&permit), 1);
    assert_eq!(copy.prefix(), b"a");
}

#[tokio::test(start_paused = true)]
async fn trailers_and_errors_come_after_the_data() {
    let trailers = HeaderMap::from_iter([(http::header::ETAG, "1".parse().unwrap())]);
    let peeked =
        Peek::new(body(vec![data("a"), Step::Trailers(trailers.clone())]), 9, SECOND).await;
    assert_eq!(peeked.detach().collect().await.unwrap().trailers(), Some(&trailers));

    let peeked = Peek::new(body(vec![data("a"), Step::Cut]), 9, SECOND).await;
    assert!(!peeked.is_complete());
    let (text, error) = drain(peeked.detach()).await;
    assert!(text == "a" && error.unwrap().is::<std::io::Error>());
}

#[tokio::test(start_paused = true)]
async fn endless_empty_frames_do_not_outlast_the_timeout() {
    let empty =
        StreamBody::new(stream::repeat_with(|| Ok::<_, Infallible>(Frame::data(Bytes::new()))));
    let (peeked, ()) = tokio::join!(Peek::new(empty, 9, SECOND), tokio::time::advance(2 * SECOND));
    assert!(!peeked.is_complete());
}

#[tokio::test(start_paused = true)]
async fn a_predicate_stops_the_read() {
    let peeked =
        Peek::until(body(pieces(TEXT, 1)), 99, None, |seen: &[u8]| seen.ends_with(b"2")).await;
    assert_eq!(peeked.prefix(), b"012");
}
