//! A `tracing` subscriber is user code, and a log is text.

use std::io;
use std::sync::OnceLock;

use nixl::{Agent, Metadata, Wait};
use support::eventually;

use crate::rig::*;

#[test]
fn a_subscriber_may_use_the_agent_and_a_peers_name_stays_text() {
    static AGENT: OnceLock<Agent> = OnceLock::new();
    let mut process = support::peer("subscriber", &[("NIXL_LOG_LEVEL", "INFO")], |parent| {
        let writer = || {
            AGENT.get().map(|agent| agent.plugins().unwrap());
            io::stderr()
        };
        let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
        subscriber.with_ansi(false).with_writer(writer).init();
        let agent = AGENT.get_or_init(|| builder("watched", transport()).build().unwrap());
        let metadata = Metadata::from_bytes(&parent.recv()).unwrap();
        let peer = agent.connect(&metadata).wait().unwrap();
        assert!(!peer.as_raw().to_bytes().iter().any(u8::is_ascii_control));
        parent.send("connected");
        eprintln!("{}", peer.lost().wait());
        agent.plugins().unwrap();
        parent.recv();
    });
    let forger = builder("a\nFORGED\x1b[2J", transport()).build().unwrap();
    process.send(forger.metadata().unwrap().to_bytes());
    process.expect("connected");
    drop(forger);
    eventually("it has logged", || {
        process.output().contains("a connection has ended")
    });
    process.send("exit");
    process.join();
    let output = process.output();
    assert!(output.contains("FORGED"), "{output}");
    assert!(
        !output.contains("\nFORGED") && !output.contains('\x1b'),
        "{output}"
    );
}
