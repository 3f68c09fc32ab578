use std::fs;
use std::io::Read;
use std::os::fd::FromRawFd;
use std::process::{Command, Output};
use std::sync::LazyLock;
use std::time::Duration;

use serde_json::Value;
use support::{Env, Process, TempDir, eventually, pattern, provokes_row};

pub const ENGINES: [&str; 2] = ["ucx", "nixl"];
/// The network alone, with no shared memory.
pub static NETWORK: LazyLock<[(&str, &str); 1]> =
    LazyLock::new(|| [("UCX_TLS", support::transport())]);

pub struct Server {
    pub process: Process,
    pub addr: String,
    engine: &'static str,
    env: Env<'static>,
}

pub fn xferguard(env: Env, args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_xferguard"));
    command
        .envs(env.iter().copied())
        .args(args.split_whitespace());
    command
}

pub fn json(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

#[track_caller]
fn assert_fails(mut command: Command, cause: &str) {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(1) && text.lines().count() == 1 && text.contains(cause),
        "{output:?}"
    );
}

impl Server {
    pub fn start(engine: &'static str, env: Env<'static>, args: &str) -> Self {
        let mut process = Process::spawn(
            "serve",
            xferguard(
                env,
                &format!(
                    "serve --engine {engine} --listen {} {args}",
                    support::any_port()
                ),
            ),
        );
        let addr = process
            .wait_for_line("listening on ")
            .rsplit(' ')
            .next()
            .unwrap()
            .into();
        Self {
            process,
            addr,
            engine,
            env,
        }
    }

    fn pull(&self, args: &str) -> Command {
        xferguard(
            self.env,
            &format!("pull {} --engine {} {args}", self.addr, self.engine),
        )
    }

    pub fn report(&self, args: &str) -> Value {
        let output = self.pull(&format!("--json {args}")).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        json(&output)
    }

    /// A client that has finished one transfer and has no end of others to go.
    fn busy_client(&self, args: &str) -> Process {
        let mut command = self.pull(&format!("--repeat 1000000 {args}"));
        command.env("RUST_LOG", "xferguard::kv=debug");
        // As it loads, UCX otherwise spins for 50 ms on each of the eight functions that it patches.
        command.env("UCX_MEM_BISTRO_GRACE_DURATION", "1ms");
        let mut client = Process::spawn("pull", command);
        client.wait_for_line("transferred");
        client
    }
}

#[test]
fn files_of_any_length_arrive_byte_for_byte() {
    let folder = TempDir::new();
    let [source, copy] = ["source", "copy"].map(|name| folder.path().join(name));
    for (engine, env) in ENGINES
        .into_iter()
        .flat_map(|engine| [(engine, &[][..]), (engine, &NETWORK[..])])
    {
        for len in [0, 3 * 32768 * 11 + 7] {
            fs::write(&source, pattern::bytes(1, len)).unwrap();
            let mut server = Server::start(engine, env, &format!("--file {}", source.display()));
            assert_eq!(
                server.report(&format!("--out {}", copy.display()))["bytes"],
                len
            );
            assert!(fs::read(&copy).unwrap() == pattern::bytes(1, len));
            server.process.signal(if len == 0 {
                libc::SIGINT
            } else {
                libc::SIGTERM
            });
            server.process.join();
        }
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
}

#[test]
fn a_pull_takes_and_reports_the_path_that_was_asked_for_or_is_safe() {
    let over_network = if support::on_verbs() {
        "native"
    } else {
        "served"
    };
    for (engine, env, paths) in [
        (
            "ucx",
            &[][..],
            &[
                ("auto", "direct"),
                ("direct", "direct"),
                ("native", "native"),
                ("served", "served"),
            ][..],
        ),
        (
            "ucx",
            &NETWORK[..],
            &[("auto", over_network), ("native", "native")],
        ),
        ("nixl", &[], &[("auto", "native"), ("served", "served")]),
        (
            "nixl",
            &NETWORK[..],
            &[("auto", over_network), ("native", "native")],
        ),
    ] {
        let server = Server::start(engine, env, "--blocks 100 --block-size 2000");
        let small = server.report("--blocks 1");
        let is_inline = small["transport"].as_str().unwrap().contains("control");
        assert!(
            support::on_verbs() || (is_inline && small["path"] == "served"),
            "{small}"
        );
        for (asked, taken) in paths {
            let report = server.report(&format!("--blocks 30 --repeat 3 --path {asked}"));
            assert_eq!(
                (&report["engine"], &report["path"]),
                (&engine.into(), &(*taken).into())
            );
            assert_eq!(
                (&report["bytes"], &report["verified"]),
                (&60_000.into(), &true.into())
            );
            assert!(report["median_ms"].as_f64().unwrap() > 0.0);
            assert!(
                env.is_empty()
                    || ["rdma", support::transport()]
                        .iter()
                        .any(|name| report["transport"].as_str().unwrap().contains(name)),
                "{report}"
            );
        }
    }
}

#[test]
fn serve_gives_its_metrics_to_a_scraper_or_says_why_it_cannot() {
    use std::io::Write;

    // Nothing else has this port there.
    const ADDR: &str = "127.0.0.1:9100";
    fn scrape() -> String {
        let mut socket = std::net::TcpStream::connect(ADDR).unwrap();
        socket.set_read_timeout(Some(support::PATIENCE)).unwrap();
        socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        std::io::read_to_string(socket).unwrap()
    }
    support::in_network_namespace(&[], || {
        let args = format!("--blocks 100 --block-size 1000 --metrics {ADDR}");
        let server = Server::start("ucx", &[], &args);
        server.report("");
        // The one block of checksums is a small pull.
        for series in [
            r#"xferguard_transfer_bytes_total{operation="offer",path="served",transport="control"} 1000"#,
            r#"xferguard_transfer_bytes_total{operation="offer",path="direct",transport="mapped"} 100000"#,
            r#"xferguard_blocks_offered{exchange="serve",group="0"} 101"#,
        ] {
            eventually(series, || scrape().contains(series));
        }
        let serve = "serve --engine ucx --listen 127.0.0.1:0 --blocks 1 --metrics";
        let taken = xferguard(&[], &format!("{serve} {ADDR}"));
        assert_fails(taken, "cannot serve metrics on 127.0.0.1:9100");
        let unknown = xferguard(&[], &format!("{serve} 127.0.0.1:0")).output();
        assert_eq!(unknown.unwrap().status.code(), Some(2));
    });
}

#[test]
fn a_progress_bar_is_drawn_on_a_terminal_and_nowhere_else() {
    let server = Server::start("ucx", &[], "--blocks 64");
    assert_eq!(server.pull("").output().unwrap().stderr, b"");

    let (mut screen, mut terminal) = (0, 0);
    // SAFETY: the optional arguments are null, and the two descriptors are new.
    let (mut screen, terminal) = unsafe {
        use std::ptr::{null, null_mut};
        assert_eq!(
            libc::openpty(&mut screen, &mut terminal, null_mut(), null(), null()),
            0
        );
        (
            fs::File::from_raw_fd(screen),
            fs::File::from_raw_fd(terminal),
        )
    };
    let mut pull = server.pull("--json");
    let output = pull
        .env("TERM", "xterm")
        .stderr(terminal.try_clone().unwrap())
        .output()
        .unwrap();
    assert_eq!(json(&output)["verified"], true);
    // Other tests' children may have inherited the terminal, so its closing cannot mark the end.
    std::io::Write::write_all(&mut &terminal, b"\0").unwrap();
    let drawn = std::io::BufReader::new(&mut screen)
        .bytes()
        .map(Result::unwrap);
    let drawn = String::from_utf8(drawn.take_while(|&byte| byte != 0).collect()).unwrap();
    assert!(drawn.contains("/2.00 MiB"), "{drawn:?}");
}

#[test]
fn serving_beyond_loopback_needs_a_token_or_to_allow_anyone() {
    const NONE: Env = &[("XFERGUARD_TOKEN", "")];
    const TOKEN: Env = &[("XFERGUARD_TOKEN", "secret\n"), ("RUST_LOG", "trace")];
    support::in_network_namespace(&[], || {
        for engine in ENGINES {
            let serve = format!("serve --engine {engine} --listen 0.0.0.0:7000 --blocks 1");
            let pull = |env| xferguard(env, &format!("pull 127.0.0.1:7000 --engine {engine}"));
            let mut unset = xferguard(&[], &serve);
            unset.env_remove("XFERGUARD_TOKEN");
            assert_fails(unset, "XFERGUARD_TOKEN is not set");
            assert_fails(xferguard(NONE, &serve), "XFERGUARD_TOKEN is empty");

            let mut server = Process::spawn("serve", xferguard(TOKEN, &serve));
            server.wait_for_line("listening on ");
            assert_fails(pull(NONE), "needs a token");
            server.wait_for_line("a client could not connect");
            Process::spawn("pull", pull(&[("XFERGUARD_TOKEN", "secret")])).join();
            assert!(!server.output().contains("secret"));
            drop(server);

            let open = xferguard(NONE, &format!("{serve} --allow-anyone"));
            let mut server = Process::spawn("serve", open);
            server.wait_for_line("listening on ");
            Process::spawn("pull", pull(NONE)).join();
        }
    });
}

#[test]
fn a_failure_is_one_line_and_exit_1_and_bad_usage_is_exit_2() {
    let server = Server::start("ucx", &[], "--blocks 4 --block-size 1");
    assert_fails(server.pull("--blocks 5"), "the server has 4");
    assert_fails(server.pull("--out /dev/null"), "not a regular file");
    assert_fails(server.pull("--out /no/such/folder/file"), "cannot write");
    assert_fails(
        xferguard(&[], &format!("pull {} --engine nixl", server.addr)),
        "engine differs",
    );
    assert_fails(
        xferguard(
            &[],
            &format!("pull {} --engine nixl --path direct", server.addr),
        ),
        "direct",
    );
    assert_fails(
        xferguard(
            &[],
            &format!("serve --engine ucx --blocks 1 --listen {}", server.addr),
        ),
        "cannot listen",
    );
    assert_fails(
        xferguard(
            &[],
            "serve --engine ucx --listen 127.0.0.1:0 --file /no/such/file",
        ),
        "cannot read",
    );
    assert_fails(
        xferguard(
            &[],
            "serve --engine ucx --listen 127.0.0.1:0 --blocks 9999999 --block-size 999999999",
        ),
        "cannot allocate",
    );
    assert_fails(
        xferguard(&[], "pull 127.0.0.1:0 --engine ucx"),
        "cannot connect",
    );
    for usage in [
        "pull http://127.0.0.1:1 --engine ucx",
        "",
        "doctor --peer nowhere",
        "doctor --engine ucx",
        "pull 127.0.0.1:0",
        "pull nowhere --engine ucx",
        "pull 127.0.0.1:0 --engine ucx --blocks 0",
        "pull 127.0.0.1:0 --engine ucx --timeout nan",
        "pull 127.0.0.1:0 --engine ucx --blocks 1 --out file",
        "serve --engine ucx --listen 127.0.0.1:0 --file file --blocks 1",
    ] {
        assert_eq!(
            xferguard(&[], usage).output().unwrap().status.code(),
            Some(2),
            "{usage}"
        );
    }
}

#[test]
fn a_pull_from_a_killed_or_frozen_server_exits_1_and_leaves_no_file() {
    let folder = TempDir::new();
    for (engine, env) in ENGINES
        .into_iter()
        .flat_map(|engine| [(engine, &[][..]), (engine, &NETWORK[..])])
    {
        for freeze in [false, true] {
            let mut server = Server::start(engine, env, "--blocks 256");
            let mut client = server.busy_client(&format!(
                "--timeout 4 --out {}/copy",
                folder.path().display()
            ));
            if freeze {
                server.process.freeze()
            } else {
                _ = server.process.kill()
            }
            assert_eq!(client.wait().code(), Some(1));
            assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
            if freeze {
                client.wait_for_line("within 4s");
                assert_fails(server.pull("--timeout 0.2"), "the server is frozen");
            }
        }
    }
}

fn outlives_killed_clients(engine: &'static str) {
    let mut server = Server::start(engine, &NETWORK[..], "--blocks 512");
    let (probe, mut random) = (server.process.probe(), fastrand::Rng::with_seed(1));
    let mut kill = |clients| {
        for _ in 0..clients {
            let mut client = server.busy_client("");
            std::thread::sleep(Duration::from_micros(random.u64(..15_000)));
            client.kill();
        }
        assert_eq!(server.report("")["verified"], true);
    };
    kill(20);
    let (descriptors, resident) = (probe.at_rest().descriptors(), probe.resident_bytes());
    kill(180);
    eventually("descriptors to be flat", || {
        probe.descriptors() <= descriptors
    });
    eventually("memory to be flat", || {
        probe.resident_bytes() < resident + (16 << 20)
    });
    println!(
        "{engine}: {descriptors} to {} descriptors, {resident} to {} bytes",
        probe.descriptors(),
        probe.resident_bytes()
    );
    server.process.signal(libc::SIGTERM);
    server.process.join();
}

#[test]
fn a_ucx_server_outlives_200_clients_killed_mid_pull_over_tcp() {
    outlives_killed_clients("ucx");
}

#[test]
fn a_nixl_server_outlives_200_clients_killed_mid_pull_over_tcp() {
    outlives_killed_clients("nixl");
}

#[test]
fn an_idle_server_sleeps() {
    for engine in ENGINES {
        let server = Server::start(engine, &[], "--blocks 4");
        server.report("");
        // On a host with RDMA, a NIXL agent polls every 4 ms.
        let polls = engine == "nixl" && fs::exists("/dev/infiniband").unwrap();
        (server.process.probe()).assert_idle(if polls { 800 } else { 100 });
    }
}

#[test]
fn ucx_neither_warns_of_the_prefix_nor_logs_into_the_json() {
    let prefix = support::native("ucx");
    let prefixed = [
        ("UCX_PREFIX", prefix.to_str().unwrap()),
        ("RUST_LOG", "warn"),
    ];
    for engine in ENGINES {
        let server = Server::start(engine, &[], "--blocks 4");
        for (env, warns) in [
            (&prefixed[..], false),
            (&[("UCX_MISSPELT", "y"), prefixed[1]], true),
        ] {
            let mut pull = server.pull("--json");
            let output = pull
                .env_remove("UCX_PREFIX")
                .envs(env.iter().copied())
                .output()
                .unwrap();
            assert_eq!(json(&output)["verified"], true);
            let log = String::from_utf8_lossy(&output.stderr);
            assert_eq!(log.contains("unused env"), warns, "{engine}: {log}");
        }
    }
}

#[test]
fn a_transport_that_this_host_lacks_keeps_a_server_from_starting() {
    let [ucx, nixl] = ENGINES.map(|engine| {
        let serve = format!("serve --engine {engine} --listen 127.0.0.1:0 --blocks 1");
        let mut server = Process::spawn("serve", xferguard(&[("UCX_TLS", "pigeon")], &serve));
        assert_eq!(server.wait().code(), Some(1));
        server.output()
    });
    provokes_row("cannot start UCX", ucx);
    provokes_row("could not create the", nixl);
}

#[test]
fn a_pull_on_one_host_says_that_it_is_not_direct() {
    support::on_loopback(&[], || {
        let server = Server::start("ucx", &NETWORK[..], "--blocks 1");
        let output = server.pull("").output().unwrap().stdout;
        provokes_row("path served", String::from_utf8(output).unwrap());
    });
}

#[test]
fn nixl_logs_the_death_of_a_peer() {
    support::on_loopback(&[("NIXL_LOG_LEVEL", "WARN")], || {
        let mut logs = String::new();
        // NIXL says nothing if the exchange has let go of the peer first.
        for _ in 0..20 {
            let server = Server::start("nixl", &NETWORK[..], "--blocks 256");
            let mut client = server.busy_client("");
            client.kill();
            server.report("");
            logs += &server.process.output();
            if logs.contains("disconnected") {
                break;
            }
        }
        provokes_row("was disconnected after transfer request creation", logs);
    });
}

#[test]
fn nixl_is_refused_in_a_program_that_links_another_ucx() {
    for library in ["libucp.so.0", "libucs.so.0"] {
        let library = support::native("ucx/libucx/lib").join(library);
        let linked = [("LD_PRELOAD", library.to_str().unwrap())];
        let serve = "serve --engine nixl --listen 127.0.0.1:0 --blocks 1";
        let mut server = Process::spawn("serve", xferguard(&linked, serve));
        assert_eq!(server.wait().code(), Some(1), "{}", server.output());
        provokes_row("in place of its own UCX", server.output());
    }
}

#[test]
fn a_server_logs_only_so_many_failed_handshakes() {
    use std::io::Write;

    const STRANGERS: usize = 100;
    let server = Server::start("ucx", &[("RUST_LOG", "xferguard::kv=debug")], "--blocks 1");
    for _ in 0..STRANGERS {
        let mut socket = std::net::TcpStream::connect(&server.addr).unwrap();
        socket.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
        _ = socket.read_to_end(&mut Vec::new());
    }
    let count = |level| {
        let is_meant = |it: &&str| it.contains(level) && it.contains("a client could not connect");
        server.process.output().lines().filter(is_meant).count()
    };
    eventually("each has a line", || count("") == STRANGERS);
    // The test may span two minutes.
    assert!((16..=32).contains(&count("INFO")), "{}", count("INFO"));
}
