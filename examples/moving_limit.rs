//! Follows a limit that moves, with and without quota headers, in paused time.
//!
//! `cargo run --example moving_limit -- docs/pacing.svg` also draws the plot in docs/pacing.md.

use std::{fmt::Write, time::Duration};

use futures_util::{StreamExt, stream};
use tower_pace::{BoxError, Client};
use tower_pace_sim::{Arrival, Chat, Dialect, Limit, Provider};

/// From each second on, the requests that the provider allows in a second.
const LIMITS: [(u64, u64); 4] = [(0, 50), (20, 20), (40, 90), (60, 35)];
const SECONDS: u64 = 80;

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() -> Result<(), BoxError> {
    let mut svg = String::from(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 420" font-family="sans-serif" font-size="12">
<rect width="760" height="420" fill="#fff"/>
<text x="470" y="22" fill="#888">- - limit</text><text x="535" y="22" fill="#1f6feb">— sent per second</text><text x="665" y="22" fill="#d1242f">▮ refused</text>
"##,
    );
    let cases = [("With quota headers", Dialect::OpenAi), ("Bare 429s only", Dialect::None)];
    for (row, (title, dialect)) in cases.into_iter().enumerate() {
        let arrivals = run(dialect).await?;
        let refused = arrivals.iter().filter(|arrival| is_refused(arrival)).count();
        let title = format!("{title}: {} admitted, {refused} refused", arrivals.len() - refused);
        println!("{title}");
        draw(&mut svg, 185.0 + 205.0 * row as f64, &title, &arrivals)?;
    }
    if let Some(path) = std::env::args_os().nth(1) {
        std::fs::write(path, svg + "</svg>\n")?;
    }
    Ok(())
}

async fn run(dialect: Dialect) -> Result<Vec<Arrival>, BoxError> {
    let second = Duration::from_secs(1);
    let limit = LIMITS.into_iter().fold(Limit::requests(50, second), |limit, (at, size)| {
        limit.changing_at(Duration::from_secs(at), size)
    });
    let provider = Provider::builder().limit(limit).dialect(dialect).log_arrivals();
    let provider =
        provider.latency(second).latency_spread(0.4).refusal_latency(second / 50).build();
    let client = Client::builder().build_over(provider.clone())?;

    let answers = stream::iter(0..100_000).map(|id| client.send(Chat::new(id).request()));
    let end = tokio::time::sleep(Duration::from_secs(SECONDS));
    answers.buffer_unordered(256).take_until(end).count().await;
    Ok(provider.arrivals())
}

fn is_refused(arrival: &Arrival) -> bool {
    arrival.status.is_some_and(|status| !status.is_success())
}

/// Draws one panel, whose time axis lies at the height `axis`.
fn draw(svg: &mut String, axis: f64, title: &str, arrivals: &[Arrival]) -> std::fmt::Result {
    let x = |second: f64| 45.0 + second * 690.0 / SECONDS as f64;
    let y = |rate: usize| axis - rate as f64;
    writeln!(svg, r#"<text x="45" y="{}" font-weight="bold">{title}</text>"#, axis - 163.0)?;
    for rate in [0, 50, 100, 150] {
        let y = y(rate);
        writeln!(
            svg,
            r##"<path d="M45 {y}H735" stroke="#e5e5e5"/><text x="38" y="{y}" dy="4" text-anchor="end">{rate}</text>"##
        )?;
    }
    for second in (0..=SECONDS).step_by(10) {
        let (x, y) = (x(second as f64), axis + 16.0);
        writeln!(svg, r#"<text x="{x}" y="{y}" text-anchor="middle">{second} s</text>"#)?;
    }

    let mut limit = format!("M45 {}", y(LIMITS[0].1 as usize));
    for (at, size) in LIMITS {
        write!(limit, "H{}V{}", x(at as f64), y(size as usize))?;
    }
    let mut sent = String::new();
    for second in 0..SECONDS {
        let within = || arrivals.iter().filter(|arrival| arrival.time.as_secs() == second);
        let (x, refused) = (x(second as f64 + 0.5), within().filter(|a| is_refused(a)).count());
        write!(sent, "{x:.1},{} ", y(within().count()))?;
        if refused > 0 {
            writeln!(
                svg,
                r##"<path d="M{x:.1} {axis}V{}" stroke="#d1242f" stroke-width="5"/>"##,
                y(refused)
            )?;
        }
    }
    writeln!(
        svg,
        r##"<path d="{limit}H735" fill="none" stroke="#888" stroke-width="2" stroke-dasharray="5 4"/>"##
    )?;
    writeln!(svg, r##"<polyline points="{sent}" fill="none" stroke="#1f6feb" stroke-width="2"/>"##)
}
