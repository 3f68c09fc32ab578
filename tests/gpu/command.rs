//! `--memory cuda` and the GPU section of `doctor`, and through them the KV exchange.

use std::process::{Command, Output};
use std::{env, fs};

use serde_json::Value;
use support::{Process, TempDir, pattern};

use crate::harness::on_gpu;

/// Prebuilt tests are told where the command is.
fn xferguard(arguments: &str) -> Command {
    let path = env::var_os("XFERGUARD_COMMAND").unwrap_or(env!("CARGO_BIN_EXE_xferguard").into());
    let mut command = Command::new(path);
    command.args(arguments.split(' '));
    command
}

fn json(output: Output) -> Value {
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn a_file_arrives_whole_between_any_two_kinds_of_memory() {
    on_gpu(&[], || {
        let folder = TempDir::new();
        let (file, out) = (folder.path().join("file"), folder.path().join("out"));
        fs::write(&file, pattern::bytes(1, 3_000_001)).unwrap();
        for (engine, from, to, path) in [
            ("ucx", "cuda", "cuda", "direct"),
            ("ucx", "cuda", "host", "direct"),
            ("ucx", "host", "cuda", "direct"),
            ("nixl", "cuda", "cuda", "native"),
            ("nixl", "cuda", "host", "served"),
            ("nixl", "host", "cuda", "served"),
        ] {
            let mut serve = xferguard(&format!(
                "serve --engine {engine} --memory {from} --listen 127.0.0.1:0 --file"
            ));
            serve.arg(&file);
            let mut server = Process::spawn("serve", serve);
            let line = server.wait_for_line("listening on ");
            let address = line.rsplit(' ').next().unwrap();
            let mut pull = xferguard(&format!(
                "pull {address} --engine {engine} --memory {to} --json --out"
            ));
            let report = json(pull.arg(&out).output().unwrap());
            assert_eq!(report["path"], path, "{engine} from {from} to {to}");
            assert!(fs::read(&out).unwrap() == fs::read(&file).unwrap());
            fs::remove_file(&out).unwrap();
            server.signal(libc::SIGTERM);
            server.join();
        }
    });
}

#[test]
fn doctor_lists_the_gpus() {
    on_gpu(&[], || {
        let gpu = &json(xferguard("doctor --json").output().unwrap())["gpu"];
        let name = memory::cuda::devices().unwrap()[0].name().to_owned();
        assert!(gpu["available"] == true && gpu["devices"][0].as_str().unwrap().contains(&name));
    });
}

#[test]
fn with_no_gpu_doctor_says_why_and_asking_for_one_fails_in_one_line() {
    let run = |arguments| {
        xferguard(arguments)
            .env("CUDA_VISIBLE_DEVICES", "")
            .output()
            .unwrap()
    };
    let gpu = &json(run("doctor --json"))["gpu"];
    assert_eq!(gpu["available"], false);
    for arguments in [
        "serve --engine ucx --listen 127.0.0.1:0 --memory cuda",
        "pull 127.0.0.1:0 --engine nixl --memory cuda",
    ] {
        let output = run(arguments);
        let expected = format!("xferguard: {}\n", gpu["reason"].as_str().unwrap());
        assert_eq!(
            (output.status.code(), output.stderr),
            (Some(1), expected.into_bytes())
        );
    }
}
