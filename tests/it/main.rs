//! The exchange, the command and the examples, against the real libraries.

mod api;
mod both;
mod command;
mod conventions;
mod doctor;
mod examples;
mod kv;
mod manual;
mod plain_ucx;
mod routes;
#[cfg(feature = "serde")]
mod serde;
mod snippets;
mod stored;
mod transport;
mod troubleshooting;
mod verbs;
