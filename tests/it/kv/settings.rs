//! The settings and the user that an exchange starts with.

use std::os::unix::fs::PermissionsExt;
use std::{env, fs};

use support::TempDir;
use xferguard::ErrorKind;

use super::*;

/// Call this while the process has one thread.
fn unset_devices() {
    // SAFETY: it has no other.
    unsafe { env::remove_var("UCX_NET_DEVICES") };
}

fn offering(parent: Channel) {
    run(async {
        let exchange = producer(&parent).await;
        let offer = exchange.offer("r", filled(&exchange, &[0], 1));
        offer.await.unwrap();
        parent.recv();
    });
}

fn pull_from(child: &support::Peer) {
    run(async {
        let exchange = build(builder("consumer")).await;
        let peer = exchange.connect(child.recv_string()).await.unwrap();
        let blocks = exchange.pull([&peer], "r", lease(&exchange, &[0])).await;
        pattern::check(1, &blocks.unwrap().to_vec());
    });
}

#[test]
fn neither_a_server_nor_a_client_starts_with_settings_that_serve_nobody() {
    fn body() {
        let setting = env::var("SETTING").unwrap();
        let (name, value) = setting.split_once('=').unwrap();
        unset_devices();
        // SAFETY: the process has one thread.
        unsafe { env::set_var(name, value) };
        run(async {
            let pool = Pool::exposed(shape().layout(BLOCKS)).unwrap();
            for side in [
                builder("server").listen(support::any_port()),
                builder("client"),
            ] {
                let error = side.build(engine(), &pool).await.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
                assert!(error.to_string().contains(&setting), "{error}");
            }
        });
    }
    for (engine, setting) in [
        ("ucx", "UCX_NET_DEVICES=mlx5_9:1"),
        ("ucx", "UCX_TLS=rc,sm,self"),
        ("nixl", "UCX_NET_DEVICES=mlx5_9:1"),
        ("nixl", "UCX_TLS=rc,sm,self"),
        ("nixl", "UCX_PROTO_ENABLE=n"),
    ] {
        support::in_network_namespace(&[("ENGINE", engine), ("SETTING", setting)], body);
    }
}

#[test]
fn devices_in_a_file_are_the_users_choice_too() {
    let folder = TempDir::new();
    fs::write(folder.path().join("ucx.conf"), "UCX_NET_DEVICES=eth9").unwrap();
    let folder = ("UCX_CONFIG_DIR", folder.path().to_str().unwrap());
    for engine_name in ["ucx", "nixl"] {
        support::in_network_namespace(&[("ENGINE", engine_name), folder], || {
            unset_devices();
            let pool = Pool::exposed(shape().layout(BLOCKS)).unwrap();
            let error = run(builder("client").build(engine(), &pool)).unwrap_err();
            let words = "UCX_NET_DEVICES=eth9 from a ucx.conf";
            assert!(error.to_string().contains(words), "{error}");
        });
    }
}

/// Becomes an ordinary user with no settings, unless that one could not read the libraries.
fn as_ordinary_user() -> bool {
    let libraries = support::native("nixl");
    unset_devices();
    if env::var_os("HOME").is_some_and(|home| home == "none") {
        // SAFETY: the process has one thread.
        unsafe { env::remove_var("HOME") };
    }
    if !support::leave_root() {
        return false;
    }
    // SAFETY: the call takes no pointer. A program that was started as this user has the flag.
    unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 1) };
    libraries.exists()
}

#[test]
fn an_ordinary_user_needs_no_home() {
    fn body() {
        let child = support::peer("producer", &[], |parent| {
            if as_ordinary_user() {
                offering(parent);
            }
        });
        match as_ordinary_user() {
            true => pull_from(&child),
            false => support::skip("another user cannot read the checkout"),
        }
    }
    let locked = TempDir::new();
    let allow = |mode| fs::set_permissions(locked.path(), PermissionsExt::from_mode(mode)).unwrap();
    allow(0o000);
    for engine in ["ucx", "nixl"] {
        for home in [locked.path().to_str().unwrap(), "none"] {
            support::on_loopback(&[("ENGINE", engine), ("HOME", home)], body);
        }
    }
    allow(0o700);
}
