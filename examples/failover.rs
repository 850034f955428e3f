//! Sends 200 requests through three routes: the first is down, and the second runs out of credit.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::try_join_all;
use tower_pace::{
    BoxError, Client, Route,
    event::Event,
    llm::{Chat, ChatRequest},
};
use tower_pace_sim::{Outage, Provider};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let provider = |key| Provider::builder().api_key(key).latency(Duration::from_millis(100));
    let main = provider("key-1").outage(Duration::ZERO..Duration::MAX, Outage::Unavailable);
    let main = main.build().serve().await?;
    let prepaid = provider("key-2").credit(50).build().serve().await?;
    let spare = provider("key-3").build().serve().await?;

    let client = Client::builder()
        .route(Route::new(main.url())?.name("main").api_key("key-1"))
        .route(Route::new(prepaid.url())?.name("prepaid").api_key("key-2"))
        .route(Route::new(spare.url())?.name("spare").api_key("key-3").model("small"))
        .on_event(|event| {
            if let Event::RouteBenched { route, cause } = event {
                println!("{} is benched: {cause}", route.0);
            }
        })
        .build()?;

    let chat = Chat::new(client)?;
    let request = ChatRequest::new("large").user("Hello");
    let answers = try_join_all((0..200).map(|_| chat.complete(&request))).await?;

    let mut served = BTreeMap::new();
    for answer in answers {
        let route = answer.receipt.route.ok_or("the answer names no route")?;
        *served.entry((route.0, answer.model)).or_insert(0) += 1;
    }
    for ((route, model), count) in served {
        println!("{route} served {count} with the {model} model");
    }
    Ok(())
}
