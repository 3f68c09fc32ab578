use std::process::Command;

use support::{PATIENCE, Process};

/// `cargo test` builds the examples, unless it is told to build only tests.
fn example(name: &str, args: &[&str]) -> Process {
    let path = std::env::current_exe()
        .unwrap()
        .ancestors()
        .nth(2)
        .unwrap()
        .join("examples")
        .join(name);
    assert!(path.exists(), "run `cargo build --examples` first");
    let mut command = Command::new(path);
    command.args(args);
    Process::spawn(name, command)
}

#[test]
fn the_minimal_pair_moves_a_request() {
    let mut prefill = example("prefill", &[&support::any_port().to_string()]);
    let addr = prefill.wait_for_line("listening on ");
    let mut decode = example("decode", &[addr.rsplit(' ').next().unwrap()]);
    decode.wait_for_line("pulled 20971520 bytes");
    prefill.wait_for_line("64 blocks are free");
    decode.join();
    prefill.join();
}

#[test]
fn each_crates_client_reads_from_its_server() {
    for engine in ["ucx", "nixl"] {
        let mut server = example(
            &format!("{engine}_server"),
            &[&support::any_port().to_string()],
        );
        let addr = server.wait_for_line("listening on ");
        let addr = addr.rsplit(' ').next().unwrap();
        let mut client = example(&format!("{engine}_client"), &[addr]);
        client.wait_for_line(" bytes ");
        client.join();
    }
}

#[test]
fn replicas_load_named_tensors_from_a_safetensors_map() {
    let header = r#"{"a":{"dtype":"U8","shape":[3],"data_offsets":[0,3]},"b":{"dtype":"U8","shape":[900000],"data_offsets":[3,900003]}}"#;
    let folder = support::TempDir::new();
    let file = folder.path().join("model.safetensors");
    let parts = [
        &header.len().to_le_bytes(),
        header.as_bytes(),
        &[1, 2, 3],
        &vec![2; 900_000],
    ];
    std::fs::write(&file, parts.concat()).unwrap();
    let addr = support::any_port().to_string();
    let mut server = example("weights", &["serve", &addr, file.to_str().unwrap()]);
    let addr = server.wait_for_line("listening on ");
    let addr = addr.rsplit(' ').next().unwrap();
    for mut replica in [(); 3].map(|()| example("weights", &["load", addr, "b", "a"])) {
        replica.wait_for_line("b: 900000 bytes that add up to 1800000");
        replica.wait_for_line("a: 3 bytes that add up to 6");
        replica.join();
    }
}

/// In a network of its own, where nothing can take a restarted process's port.
fn cluster(mode: &str) {
    for engine in ["ucx", "nixl"] {
        let args = format!("--kills 4 --engine {engine} {mode}");
        support::in_network_namespace(&[("ARGS", &args)], || {
            let args = std::env::var("ARGS").unwrap();
            let mut cluster = example("cluster", &Vec::from_iter(args.split_whitespace()));
            assert!(cluster.wait_within(3 * PATIENCE).success());
            cluster.wait_for_line("every block is free");
        });
    }
}

#[test]
fn the_cluster_survives_kills_on_one_host() {
    cluster("");
}

#[test]
fn the_cluster_survives_kills_across_network_namespaces() {
    cluster("--namespaces");
}
