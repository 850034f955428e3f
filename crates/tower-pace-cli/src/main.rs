//! `pace`: runs batches of LLM requests as fast as the quota allows, and loses none.

mod batch;
mod demo;
mod terminal;
mod waiting;

use std::process::ExitCode;

use clap::Parser;

/// Runs batches of LLM requests as fast as the quota allows, and loses none.
#[derive(Parser)]
#[command(name = "pace", version)]
enum Command {
    /// Sends a file of requests and saves the answers. Run it again to resume.
    Batch(Box<batch::Args>),
    /// Races plain retry against tower-pace on a simulated provider. Needs no key or network.
    Demo(demo::Args),
}

/// The exit statuses, which scripts rely on.
#[derive(Clone, Copy, Debug)]
enum Exit {
    Done = 0,
    SomeFailed = 1,
    /// clap exits with the same.
    BadUsage = 2,
    KeyOrCredit = 3,
    Interrupted = 130,
}

// A batch relies on there being one thread, to save an answer before the next request leaves.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Batch(args) => batch::run(&args).await,
        Command::Demo(args) => demo::run(&args).await,
    };
    let exit = outcome.unwrap_or_else(|error| {
        terminal::say(format_args!("error: {error:#}"));
        Exit::BadUsage
    });
    // Returning would wait for the runtime's blocking tasks, such as a stuck DNS lookup.
    std::process::exit(exit as i32)
}
