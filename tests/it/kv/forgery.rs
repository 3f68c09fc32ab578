//! A peer's text stays text.

use std::sync::Mutex;

use super::*;

const ODD: &str = "odd\nFORGED \x1b[2J\u{9b}\u{2028}\u{202e}";

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Log;

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_peers_name_and_keys_forge_no_line_in_a_log_or_an_error() {
    on_the_network(|| {
        tracing_subscriber::fmt()
            .with_max_level(tracing::Level::TRACE)
            .with_writer(|| Log)
            .init();
        run(async {
            let child = support::peer("odd", &[], |parent| {
                run(async {
                    let exchange = listen(builder(ODD), &parent).await;
                    exchange.abort(ODD).unwrap();
                    parent.recv();
                })
            });
            let exchange = build(builder("consumer")).await;
            let _dialled = exchange.connect(child.recv_string()).await.unwrap();
            let (peer, mut texts) = (exchange.peer(ODD), Vec::new());
            for key in [ODD, "never"] {
                let pull = exchange.pull([&peer], key, lease(&exchange, &[0]));
                texts.push(pull.timeout(BRIEF).await.unwrap_err().to_string());
            }
            let lost = peer.lost();
            drop(child);
            texts.push(format!("{:?} {peer:?}", lost.await));
            assert!(
                texts.iter().all(|text| text.contains(r"odd\nFORGED")),
                "{texts:?}"
            );
            let log = || String::from_utf8(LOG.lock().unwrap().clone()).unwrap();
            support::eventually_async("the loss is logged", || log().contains("lost a peer")).await;
            texts.extend(log().lines().map(String::from));
            for text in texts {
                let raw = text.contains(['\n', '\x1b', '\u{9b}', '\u{2028}', '\u{202e}']);
                assert!(!raw && !text.starts_with("FORGED"), "{text:?}");
            }
        })
    });
}
