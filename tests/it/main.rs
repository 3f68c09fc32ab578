//! The exchange, the command and the examples, against the real libraries.

mod both;
mod command;
mod examples;
mod kv;
mod manual;
mod plain_ucx;
