//! The adaptive layers against simulated providers, which tell them nothing but what is on the wire.

mod headers;
mod nginx;
mod noise;
mod random;
mod refusals;
mod sweep;
mod tokens;
mod trial;
