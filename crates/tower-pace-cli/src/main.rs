//! The `pace` command.

fn main() {}
