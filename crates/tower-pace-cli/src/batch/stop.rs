//! The reasons for which a run ends early.

use std::{fmt, io};

use crate::{Exit, terminal::harmless};

pub(super) enum Stop {
    Interrupted,
    KeyRefused(String),
    CreditSpent(String),
    Unreachable(String),
    BadInput(anyhow::Error),
    CannotSave(anyhow::Error),
}

impl Stop {
    pub(super) fn exit(&self) -> Exit {
        match self {
            Self::Interrupted => Exit::Interrupted,
            Self::KeyRefused(_) | Self::CreditSpent(_) => Exit::KeyOrCredit,
            Self::Unreachable(_) | Self::BadInput(_) => Exit::BadUsage,
            Self::CannotSave(_) => Exit::SomeFailed,
        }
    }

    /// A stable name for scripts.
    pub(super) fn code(&self) -> &'static str {
        match self {
            Self::Interrupted => "interrupted",
            Self::KeyRefused(_) => "key_refused",
            Self::CreditSpent(_) => "credit_spent",
            Self::Unreachable(_) => "unreachable",
            Self::BadInput(_) => "bad_input",
            Self::CannotSave(_) => "cannot_save",
        }
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Interrupted => f.write_str("interrupted"),
            Self::KeyRefused(said) => write!(f, "check the API key: {}", harmless(said)),
            Self::CreditSpent(said) => {
                write!(f, "the credit or quota is spent: {}", harmless(said))
            }
            Self::Unreachable(cause) => write!(f, "check the base URL: {}", harmless(cause)),
            Self::BadInput(error) | Self::CannotSave(error) => write!(f, "{error:#}"),
        }
    }
}

/// Ctrl-C and, where there is one, SIGTERM.
pub(super) struct Interrupts {
    #[cfg(unix)]
    signals: [tokio::signal::unix::Signal; 2],
    #[cfg(windows)]
    ctrl_c: tokio::signal::windows::CtrlC,
}

#[cfg(unix)]
impl Interrupts {
    pub(super) fn listen() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self { signals: [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?] })
    }

    pub(super) async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.signals;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}

#[cfg(windows)]
impl Interrupts {
    pub(super) fn listen() -> io::Result<Self> {
        Ok(Self { ctrl_c: tokio::signal::windows::ctrl_c()? })
    }

    pub(super) async fn next(&mut self) {
        self.ctrl_c.recv().await;
    }
}
