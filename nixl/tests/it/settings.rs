//! Settings from the environment, from files and from the program.

use std::{env, fs};

use nixl::{Agent, ErrorKind, Transport, Wait};
use support::{Env, PATIENCE, TempDir, on_loopback};

use crate::rig::*;

/// Runs `body` with these lines in a `ucx.conf`.
fn with_file(lines: &str, env: Env, body: fn()) {
    let folder = TempDir::new();
    fs::write(folder.path().join("ucx.conf"), lines).unwrap();
    let folder = [("UCX_CONFIG_DIR", folder.path().to_str().unwrap())];
    on_loopback(&[&folder, env].concat(), body);
}

/// The error has the kind and the words that `EXPECTED` lists.
fn is_refused() {
    let error = format!("{:?}", Agent::builder("refused").build().unwrap_err());
    for words in env::var("EXPECTED").unwrap().split('|') {
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn settings_that_serve_nobody_are_refused_by_name() {
    for (name, value, expected) in [
        ("UCX_NET_DEVICES", "mlx5_9:1", "Unsupported|no transport"),
        ("UCX_TLS", "rc,sm,self", "Unsupported|no transport"),
        ("UCX_TLS", "", "Unsupported|no transport"),
        ("UCX_PROTO_ENABLE", "No", "Unsupported|PROTO_ENABLE=y"),
        ("UCX_PROTOS", "^put*", "Unsupported|leaves out put/"),
        ("UCX_TCP_MAX_IOV", "many", "InvalidInput|Invalid value"),
        ("UCX_ALLOC_PRIO", "huge", "Unsupported|ALLOC_PRIO must"),
        ("NIXL_CONFIG_FILE", "/nonexistent", "InvalidInput"),
        ("NIXL_TELEMETRY_ENABLE", "perhaps", "InvalidInput"),
        ("NIXL_PLUGIN_DIR", "/nonexistent", "NotFound"),
    ] {
        let expected = format!("{name}={value}|{expected}");
        on_loopback(&[(name, value), ("EXPECTED", &expected)], is_refused);
    }
    let expected = [(
        "EXPECTED",
        "Unsupported|UCX_TCP_PUT_ENABLE=0 from a ucx.conf",
    )];
    with_file("UCX_TLS=tcp\nUCX_TCP_PUT_ENABLE=0", &expected, is_refused);
}

#[test]
fn a_file_of_nixls_that_it_cannot_read_is_named() {
    let home = TempDir::new();
    fs::write(home.path().join(".nixl.cfg"), "not = = TOML").unwrap();
    let home = ("HOME", home.path().to_str().unwrap());
    on_loopback(&[home, ("EXPECTED", "InvalidInput|.nixl.cfg")], is_refused);
}

#[test]
fn a_value_that_nixl_would_drop_is_refused() {
    on_loopback(&[], || {
        for name in ["MAX_RMA_RAILS", "TCP_MAX_IOV"] {
            let error = builder("agent", TCP).set(name, "many").build().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
            assert!(error.to_string().contains(name), "{error}");
        }
    });
}

#[test]
fn a_size_with_which_ucx_corrupts_is_refused_under_a_name_or_a_pattern() {
    on_loopback(&[], || {
        for name in ["MM_SEG_SIZE", "MM_*_SIZE"] {
            let error = builder("agent", "all")
                .set(name, "66k")
                .build()
                .unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
            assert!(error.to_string().contains("MM_SEG_SIZE must"), "{error}");
        }
    });
}

#[test]
fn peers_hear_of_a_files_segment() {
    with_file("UCX_TCP_RX_SEG_SIZE=256K", &[], || {
        let filed = builder("filed", TCP).build().unwrap();
        for (size, outcome) in [("262144", None), ("64k", Some(ErrorKind::Mismatch))] {
            let other = builder("other", TCP).set("TCP_RX_SEG_SIZE", size);
            let other = other.build().unwrap();
            let connect = other.connect(&filed.metadata().unwrap()).timeout(PATIENCE);
            assert_eq!(connect.wait().err().map(|error| error.kind()), outcome);
        }
    });
}

#[test]
fn nixls_thresholds_outrank_a_files() {
    with_file("UCX_RNDV_THRESH=8000\nUCX_ZCOPY_THRESH=inf", &[], || {
        let (_owner, client) = pair(TCP, 1);
        let config = &client.agent.backends()[0].parameters()["engine_config"];
        assert!(config.contains("ZCOPY_THRES?=auto"), "{config}");
    });
}

#[test]
fn a_default_in_another_spelling_is_the_default() {
    let env = [
        ("UCX_PROTO_ENABLE", "YES"),
        ("UCX_MM_ERROR_HANDLING", "0"),
        ("UCX_BCOPY_THRESH", "Auto"),
        ("UCX_PROTOS", "all"),
    ];
    on_loopback(&env, || {
        let (_owner, client) = pair("^all", 1);
        assert_eq!(client.remote.transport(), Transport::Cma);
    });
}
