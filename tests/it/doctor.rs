//! `xferguard doctor`. `kv::networks` runs it on broken networks.

use std::fs;
use std::io::Write;
use std::net::TcpListener;

use serde_json::Value;
use support::{Env, PATIENCE, TempDir, eventually, pattern, provokes_row};
use xferguard::kv::{Element, Engine, Exchange, Shape};
use xferguard::{Pool, nixl, ucx};

use crate::command::{ENGINES, NETWORK, Server, json, xferguard};

const STEPS: [&str; 7] = [
    "name",
    "control port",
    "versions and shape",
    "data connection",
    "path and transport",
    "verified transfer",
    "latency and bandwidth",
];

/// Runs `doctor --json`, and checks that its steps, status and last words agree with its report.
pub fn report(env: Env, options: &str) -> Value {
    let command = xferguard(env, &format!("doctor --json {options}")).output();
    let (output, report) = command.map(|it| (it.clone(), json(&it))).unwrap();
    let (ok, steps) = (report["ok"] == true, report["steps"].as_array().unwrap());
    assert_eq!(output.status.code(), Some(i32::from(!ok)), "{report}");
    let failed = STEPS.iter().position(|&it| report["failed_step"] == it);
    assert_eq!(steps.len(), failed.map_or(STEPS.len(), |index| index + 1));
    for (index, step) in steps.iter().enumerate() {
        assert!(step["step"] == STEPS[index] && step["ok"] == (Some(index) != failed));
    }
    assert_eq!(ok, failed.is_none());
    let text = String::from_utf8(output.stderr).unwrap();
    for key in ["peer", "failed_step", "error", "remedy"] {
        assert!(ok || text.contains(report[key].as_str().unwrap()), "{text}");
    }
    report
}

fn patient(addr: impl std::fmt::Display) -> String {
    format!("--peer {addr} --timeout {}", PATIENCE.as_secs())
}

#[track_caller]
fn assert_fails(report: Value, step: &str, remedy: &str) {
    let is_named = report["remedy"].to_string().contains(remedy);
    assert!(report["failed_step"] == step && is_named, "{report}");
}

#[test]
fn doctor_reports_the_libraries_or_how_to_get_them() {
    let output = xferguard(&[], "doctor --json").output().unwrap();
    let report = json(&output);
    assert!(output.status.success(), "{report}");
    for engine in ENGINES {
        let transfer = report[engine]["transfer"].as_str().unwrap();
        assert!(transfer.contains("bytes verified"), "{report}");
    }
    assert!(fs::exists(report["ucx"]["path"].as_str().unwrap()).unwrap());
    assert!(
        report["ucx"]["transports"]
            .to_string()
            .contains(support::transport())
    );
    assert!(
        report["nixl"]["plugins"]
            .as_array()
            .unwrap()
            .contains(&"UCX".into())
    );

    let empty = TempDir::new();
    let output = xferguard(&[("NIXL_PREFIX", empty.path().to_str().unwrap())], "doctor")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert_eq!(output.status.code(), Some(1));
    assert!(
        text.contains(empty.path().to_str().unwrap()) && text.contains("pip install"),
        "{text}"
    );
    provokes_row("cannot load", text);
}

#[test]
fn doctor_is_not_healthy_with_settings_that_can_serve_nobody() {
    support::on_loopback(&[], || {
        for (engine, name, value) in [
            ("ucx", "UCX_NET_DEVICES", "mlx5_9:1"),
            ("ucx", "UCX_TLS", "sm,self"),
            ("nixl", "UCX_PROTO_ENABLE", "n"),
        ] {
            let mut doctor = xferguard(&[(name, value)], "doctor --json");
            let output = doctor.output().unwrap();
            let facts = &json(&output)[engine];
            assert_eq!(output.status.code(), Some(1), "{facts}");
            assert_eq!(facts["ok"], false, "{facts}");
            assert!(facts.to_string().contains(name), "{facts}");
        }
    });
}

#[test]
fn the_way_to_a_server_is_measured_on_the_path_that_a_pull_takes() {
    for engine in ENGINES {
        for env in [&[][..], &NETWORK[..]] {
            let server = Server::start(engine, env, "--blocks 4");
            let found = report(env, &patient(&server.addr));
            let pulled = server.report("");
            for key in ["engine", "path", "transport", "verified"] {
                assert_eq!(found[key], pulled[key], "{found}");
            }
            for key in ["bytes", "latency_us", "bytes_per_second"] {
                assert!(found[key].as_f64().unwrap() > 0.0, "{found}");
            }
        }
    }
}

#[test]
fn a_server_keeps_nothing_of_a_diagnosis() {
    for engine in ENGINES {
        let server = Server::start(engine, &[], "--blocks 4");
        let pools = || {
            let maps = fs::read_to_string(format!("/proc/{}/maps", server.process.id()));
            maps.unwrap().matches("memfd:xferguard").count()
        };
        let before = pools();
        // More than it lends samples to at once.
        let doctor = || xferguard(&[], &format!("doctor {}", patient(&server.addr))).output();
        std::thread::scope(|scope| {
            for run in [(); 5].map(|()| scope.spawn(doctor)) {
                let output = run.join().unwrap().unwrap();
                let text = String::from_utf8_lossy(&output.stdout);
                assert!(output.status.success(), "{output:?}");
                assert!(
                    text.lines().map(|line| line[..23].trim()).eq(STEPS),
                    "{text}"
                );
            }
        });
        eventually("the samples are freed", || pools() <= before);
    }
}

#[test]
fn a_programs_exchange_is_tested_and_its_offer_left_for_its_consumer() {
    const TOKEN: (&str, &str) = ("XFERGUARD_TOKEN", "secret");

    #[tokio::main(worker_threads = 1)]
    async fn test(engine: fn() -> Engine) {
        let full = Shape::new().with_model("a\nmodel").with_layers(4);
        let full = full.with_heads(8).with_head_size(64).with_shard(1, 2);
        let state = Shape::opaque(100).with_element(Element::F32);
        let shapes = [full.with_stage(2..4), state];
        let start = async |name: &str| {
            let [pool, states] = (shapes.each_ref()).map(|it| Pool::exposed(it.layout(2)).unwrap());
            let builder = Exchange::builder(name, shapes[0].clone())
                .group(shapes[1].clone(), &states)
                .listen(support::any_port())
                .token(TOKEN.1)
                .credential("badge")
                .vet(|client| client.credential() == b"badge")
                .heartbeat(PATIENCE / 60, PATIENCE)
                .timeout(PATIENCE);
            builder.build(engine(), &pool).await.unwrap()
        };
        let producer = start("prefill").await;
        let mut blocks = producer.pool().lease(&[1]).unwrap();
        blocks.write(0, &pattern::bytes(1, blocks.len())).unwrap();
        let offer = producer.offer("", blocks.into_shared());
        let offer = tokio::spawn(offer.lease_duration(3 * PATIENCE).into_future());

        let addr = producer.local_addr().unwrap();
        let doctor = |env| report(env, &patient(addr));
        assert_fails(doctor(&[(TOKEN.0, "wrong")]), STEPS[2], TOKEN.0);
        assert_fails(doctor(&[TOKEN]), STEPS[3], "XFERGUARD_CREDENTIAL");
        let found = doctor(&[TOKEN, ("XFERGUARD_CREDENTIAL", "badge")]);
        assert_eq!(found["verified"], true, "{found}");
        let shape = found["steps"][2]["detail"].as_str().unwrap();
        for part in [
            r#""a\nmodel""#,
            "layers 2..4 of 4",
            "heads 4..8 of 8",
            "F32",
        ] {
            assert!(shape.contains(part), "{shape}");
        }

        let consumer = start("decode").await;
        let peer = consumer.connect(addr).await.unwrap();
        let pull = consumer.pull([&peer], "", consumer.pool().lease(&[0]).unwrap());
        pattern::check(1, &pull.await.unwrap().to_vec());
        offer.await.unwrap().unwrap();
    }

    support::isolated(&[], || {
        test(Engine::ucx);
        test(Engine::nixl);
    });
    support::on_loopback(&NETWORK[..], || {
        test(|| {
            ucx::Context::new()
                .unwrap()
                .worker()
                .build()
                .unwrap()
                .into()
        });
        test(|| nixl::Agent::builder("own").build().unwrap().into());
    });
}

#[test]
fn another_engine_release_or_service_and_a_frozen_server_are_named() {
    let mut server = Server::start("ucx", &[], "--blocks 1");
    let other = format!("{} --engine nixl", patient(&server.addr));
    assert_fails(report(&[], &other), STEPS[2], "the same engine");
    let missing = report(&[("UCX_PREFIX", "/nonexistent")], &patient(&server.addr));
    assert_fails(missing, STEPS[3], "on this host");
    server.process.freeze();
    // On a loaded machine, the deadline may pass at an earlier step.
    eventually("the silence is blamed", || {
        let report = report(&[], &format!("--peer {} --timeout 0.2", server.addr));
        report["failed_step"] == STEPS[2] && report["remedy"].to_string().contains("frozen")
    });

    for (greeting, remedy) in [
        (&b"XFGDKVHI\x01\0\x56\0\0\0"[..], "the same release"),
        (b"SSH-2.0-some-other-server\r\n", "another kind of server"),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let addr = listener.local_addr().unwrap();
        std::thread::spawn(move || listener.accept().unwrap().0.write_all(greeting));
        assert_fails(report(&[], &patient(addr)), STEPS[2], remedy);
    }
}
