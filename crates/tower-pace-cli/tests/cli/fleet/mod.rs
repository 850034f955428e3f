//! Limits that are shared through a real `redis-server`, which each test starts on loopback.

mod connecting;
mod layers;
mod processes;
mod redis;
