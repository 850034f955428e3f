use std::io;

use tower_pace::{
    Reason, Rejected,
    signal::{
        Classified,
        Delivery::{self, NeverSent, Unknown},
        Signal,
        Verdict::{self, Fatal, Throttled, Transient},
    },
};

fn read(error: &(dyn std::error::Error + 'static)) -> (Verdict, Delivery) {
    let signal = Signal::of_error(error);
    (signal.verdict, signal.delivery)
}

#[test]
fn errors_are_read_through_their_wrappers() {
    let rejected = Rejected::new(Reason::QueueFull, None);
    let classified = Classified::new(Signal::new(Throttled), rejected);
    assert_eq!(read(&io::Error::other(rejected)), (Fatal, NeverSent));
    assert_eq!(read(&io::Error::other(classified)), (Throttled, Delivery::Refused));
    assert_eq!(read(&io::Error::from(io::ErrorKind::ConnectionRefused)), (Transient, NeverSent));
    assert_eq!(read(&io::Error::from(io::ErrorKind::ConnectionReset)), (Transient, Unknown));
    assert_eq!(read(&std::fmt::Error), (Transient, Unknown));
}

#[cfg(feature = "hyper")]
mod over_loopback {
    use bytes::Bytes;
    use http::Request;
    use http_body_util::Empty;
    use hyper_util::{client::legacy::Client, rt::TokioExecutor};
    use tokio::{
        io::AsyncReadExt,
        net::{TcpListener, TcpSocket, TcpStream},
    };

    use super::*;

    async fn get(url: &str, http2: bool) -> (Verdict, Delivery) {
        let client = Client::builder(TokioExecutor::new()).http2_only(http2).build_http();
        read(
            &client
                .request(Request::get(url).body(Empty::<Bytes>::new()).unwrap())
                .await
                .unwrap_err(),
        )
    }

    /// The address of a server that takes one connection.
    async fn serve<F: Future<Output = ()> + Send>(
        answer: impl FnOnce(TcpStream) -> F + Send + 'static,
    ) -> std::net::SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(async move { answer(listener.accept().await.unwrap().0).await });
        address
    }

    #[tokio::test]
    async fn a_closed_port_and_a_bad_url_send_nothing() {
        // Bound but not listening, so that no one else can take the port.
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let address = socket.local_addr().unwrap();
        assert_eq!(get(&format!("http://{address}"), false).await, (Transient, NeverSent));
        assert_eq!(get(&format!("ftp://{address}"), false).await, (Fatal, NeverSent));
        assert_eq!(get("/relative", false).await, (Fatal, NeverSent));
    }

    #[tokio::test]
    async fn a_hang_up_after_the_request_is_unknown() {
        let address = serve(|mut stream| async move { drop(stream.read_u8().await) }).await;
        assert_eq!(get(&format!("http://{address}"), false).await, (Transient, Unknown));
    }

    #[tokio::test]
    async fn only_a_refused_stream_is_known_to_be_unprocessed() {
        use h2::Reason;
        for (reason, delivery) in
            [(Reason::REFUSED_STREAM, Delivery::Refused), (Reason::INTERNAL_ERROR, Unknown)]
        {
            let address = serve(move |stream| async move {
                let mut connection = h2::server::handshake(stream).await.unwrap();
                while let Some(Ok((_, mut respond))) = connection.accept().await {
                    respond.send_reset(reason);
                }
            });
            assert_eq!(
                get(&format!("http://{}", address.await), true).await,
                (Transient, delivery)
            );
        }
    }
}

#[cfg(feature = "client")]
#[test]
fn a_bad_certificate_refuses_the_route() {
    let tls = rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer);
    let as_hyper_rustls_wraps_it =
        io::Error::other(io::Error::new(io::ErrorKind::InvalidData, tls));
    assert_eq!(read(&as_hyper_rustls_wraps_it), (Verdict::RouteRefused, NeverSent));
}
