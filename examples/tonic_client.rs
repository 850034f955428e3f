//! A generated gRPC client on a paced channel, calling a server that guards itself.

use futures_util::future::try_join_all;
use tonic::transport::{Channel, Server, server::TcpIncoming};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower_pace::{
    BoxError, ConcurrencyLimitLayer, PerKeyLayer, RateLimitLayer,
    interop::tonic::{Caller, PacedChannel, RefusalLayer},
};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?.with_nodelay(Some(true));
    let url = format!("http://{}", incoming.local_addr()?);
    let (_reporter, health) = tonic_health::server::health_reporter();
    let server = Server::builder()
        .layer((
            RefusalLayer::new(),
            PerKeyLayer::by(Caller::peer, |_| RateLimitLayer::per_second(20).reject().advertise()),
            ConcurrencyLimitLayer::new(100).shed(),
        ))
        .add_service(health);
    tokio::spawn(server.serve_with_incoming(incoming));

    let channel = Channel::from_shared(url)?.connect_lazy();
    let mut client = HealthClient::new(PacedChannel::new(channel));

    let check = async |_| client.clone().check(HealthCheckRequest::default()).await;
    let answers = try_join_all((0..60).map(check)).await?;
    println!("{} calls answered by a server that allows 20 a second", answers.len());

    let mut updates = client.watch(HealthCheckRequest::default()).await?.into_inner();
    println!("first message of a stream: {:?}", updates.message().await?);
    Ok(())
}
