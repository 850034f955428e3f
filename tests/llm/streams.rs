//! Answers that arrive as server-sent events.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::Response;
use http_body::Frame;
use http_body_util::StreamBody;
use tokio::time::{Instant, sleep, timeout};
use tower_pace::{
    Body, BoxError, Client,
    client::Builder,
    event::Event,
    llm::chat::{ChatStream, Error},
};

use crate::support::*;

const FIRST: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"Grüß \"}}]}\r\n\r\n";
const REST: &str = ": keep-alive\n\nevent: ping\ndata: {}\n\n\
    data: {\"choices\":[{\"delta\":\ndata: {\"content\":\"🦀 [DONE]\"},\"finish_reason\":\"stop\"}]}\n\n\
    data: {\"choices\":[],\"usage\":{\"prompt_tokens\":7,\"completion_tokens\":9}}\n\n\
    data: [DONE]";
const OVERLOADED: &str = "data: {\"error\":{\"code\":503,\"message\":\"Overloaded\"}}\n\n";

/// A 200 whose pieces come a second apart, and which then ends or breaks.
fn events(pieces: Vec<Bytes>, breaks: bool) -> Result<Response<Body>, BoxError> {
    let frames = pieces.into_iter().map(|piece| Ok(Frame::data(piece)));
    let frames = frames.chain(breaks.then(|| Err(BoxError::from("reset"))));
    let slowly = stream::iter(frames).then(|frame| async {
        sleep(SECOND).await;
        frame
    });
    reply(200, "text/event-stream", Body::new(StreamBody::new(slowly)))
}

fn split(text: &str, at: usize) -> Vec<Bytes> {
    let mut whole = Bytes::from(text.to_owned());
    vec![whole.split_to(at), whole]
}

async fn read(mut stream: ChatStream) -> (String, Result<(), Error>) {
    let mut text = String::new();
    loop {
        match stream.chunk().await {
            Ok(Some(chunk)) => text += &chunk.text(),
            end => return (text, end.map(drop)),
        }
    }
}

/// The input and output tokens of each settlement.
type Settled = Arc<Mutex<Vec<(u64, u64)>>>;

fn settling() -> (Builder, Settled) {
    let settled = Settled::default();
    let log = Arc::clone(&settled);
    let builder = Client::builder().on_event(move |event| {
        if let Event::Tokens(usage) = event {
            log.lock().unwrap().push((usage.input, usage.output));
        }
    });
    (builder, settled)
}

#[tokio::test(start_paused = true)]
async fn events_split_at_any_byte_give_the_same_text_and_usage() {
    let whole = format!("{FIRST}{REST}\n\n");
    let bytewise = whole.bytes().map(|byte| vec![byte].into()).collect();
    for pieces in (0..whole.len()).map(|at| split(&whole, at)).chain([bytewise]) {
        let (builder, settled) = settling();
        let (client, seen) = scripted(builder, move |_| events(pieces.clone(), false));
        let (text, end) = read(chat(client).stream(&hello()).await.unwrap()).await;

        assert_eq!((text.as_str(), end.ok()), ("Grüß 🦀 [DONE]", Some(())));
        assert_eq!(*settled.lock().unwrap(), [(7, 9)]);
        assert!(str::from_utf8(seen.lock().unwrap()[0].body()).unwrap().contains("include_usage"));
    }
}

#[tokio::test(start_paused = true)]
async fn anthropics_stream_settles_its_tokens_wherever_it_is_split() {
    const STREAM: &str = "event: message_start\n\
        data: {\"message\":{\"usage\":{\"input_tokens\":7,\"output_tokens\":1}}}\n\n\
        event: message_delta\ndata: {\"usage\":{\"output_tokens\":9}}\n\n";
    for at in 0..STREAM.len() {
        let (builder, settled) = settling();
        let (client, _) = scripted(builder, move |_| events(split(STREAM, at), false));
        let request = post("http://anthropic.test/v1/messages", r#"{"model":"m","messages":[]}"#);
        assert_eq!(client.send(request).await.unwrap().into_body().bytes().await.unwrap(), STREAM);
        assert_eq!(*settled.lock().unwrap(), [(7, 9)]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_cut_at_any_byte_is_an_error_and_is_not_replayed() {
    for (at, breaks) in (0..=REST.len()).flat_map(|at| [(at, false), (at, true)]) {
        let pieces = vec![FIRST.into(), split(REST, at).remove(0)];
        let (client, seen) = scripted(ordered(2), move |_| events(pieces.clone(), breaks));
        let (_, end) = read(chat(client).stream(&hello()).await.unwrap()).await;

        let is_whole = at == REST.len() && !breaks;
        assert_eq!(matches!(end, Err(Error::Cut(_))), !is_whole, "{at}: {end:?}");
        assert_eq!(seen.lock().unwrap().len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_in_the_first_event_fails_over_wherever_it_is_split() {
    for at in 0..OVERLOADED.len() {
        let (client, _) = scripted(ordered(2), move |earlier| match earlier {
            0 => events(split(OVERLOADED, at), false),
            _ => events(vec![FIRST.into(), REST.into()], false),
        });
        let stream = chat(client).stream(&hello()).await.unwrap();
        assert_eq!(&*stream.receipt().route.as_ref().unwrap().0, "1");
        assert_eq!(read(stream).await.0, "Grüß 🦀 [DONE]");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_ends_before_its_first_event_is_retried() {
    for (start, breaks) in [("", false), (": wait\n\ndata: {", false), ("data: {", true)] {
        let (client, _) = scripted(Client::builder(), move |earlier| match earlier {
            0 => events(vec![start.into()], breaks),
            _ => events(vec![FIRST.into(), REST.into()], false),
        });
        let (text, end) = read(chat(client).stream(&hello()).await.unwrap()).await;
        assert_eq!(text, "Grüß 🦀 [DONE]", "{start:?}: {end:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_after_output_ends_the_stream_and_replays_nothing() {
    const UNUSUAL: &str = "data: {\"id\":\"x\",\"error\":{\"message\":\"Overloaded\"}}\n\n";
    for error in [OVERLOADED, UNUSUAL] {
        let pieces = vec![FIRST.into(), error.into(), REST.into()];
        let (client, seen) = scripted(ordered(2), move |_| events(pieces.clone(), false));
        let items: Vec<_> = chat(client).stream(&hello()).await.unwrap().collect().await;

        let [Ok(_), Err(Error::Api(error))] = &items[..] else { panic!("{items:?}") };
        assert_eq!(error.message.as_deref(), Some("Overloaded"));
        assert_eq!(seen.lock().unwrap().len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn each_event_reaches_the_caller_as_it_arrives() {
    let (client, _) = scripted(Client::builder(), |_| events(vec![FIRST.into(); 3], false));
    let start = Instant::now();
    let stream = chat(client).stream(&hello()).await.unwrap();
    let times: Vec<_> = stream.take(3).map(|_| start.elapsed().as_secs()).collect().await;
    assert_eq!(times, [1, 2, 3]);
}

#[tokio::test(start_paused = true)]
async fn dropping_a_stream_frees_its_permit() {
    let builder = Client::builder().max_concurrency(1);
    let chat = chat(scripted(builder, |_| events(vec![FIRST.into(); 100], false)).0);
    let mut first = chat.stream(&hello()).await.unwrap();
    first.chunk().await.unwrap();
    assert!(timeout(10 * SECOND, chat.stream(&hello())).await.is_err());

    drop(first);
    assert!(timeout(2 * SECOND, chat.stream(&hello())).await.is_ok());
}

#[tokio::test]
async fn dropping_a_stream_closes_its_connection() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let server = async {
        let (mut socket, _) = listener.accept().await.unwrap();
        socket.read_u8().await.unwrap();
        let head = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n";
        socket.write_all(format!("{head}{FIRST}").as_bytes()).await.unwrap();
        socket.read_to_end(&mut Vec::new()).await
    };
    let client = Client::builder().no_proxy().build().unwrap();
    let chat = tower_pace::llm::Chat::builder().base_url(url).build(client).unwrap();
    let caller = async { chat.stream(&hello()).await.unwrap().chunk().await.unwrap().unwrap() };

    let (_, chunk) = timeout(60 * SECOND, async { tokio::join!(server, caller) }).await.unwrap();
    assert_eq!(chunk.text(), "Grüß ");
}

#[tokio::test(start_paused = true)]
async fn a_first_event_that_is_slow_to_come_is_still_retried() {
    let (client, _) = scripted(Client::builder(), |earlier| match earlier {
        0 => events([vec![": queued\n\n".into(); 30], vec![OVERLOADED.into()]].concat(), false),
        _ => events(vec![FIRST.into(), REST.into()], false),
    });
    assert_eq!(read(chat(client).stream(&hello()).await.unwrap()).await.0, "Grüß 🦀 [DONE]");
}
