//! What the command and the two libraries do on a host that has RDMA devices.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;
use support::Process;

const XFERGUARD: &str = env!("CARGO_BIN_EXE_xferguard");

fn serve(engine: &str, blocks: usize) -> Command {
    let mut command = Command::new(XFERGUARD);
    let listen = support::any_port();
    command.args(format!("serve --engine {engine} --listen {listen} --blocks {blocks}").split(' '));
    command
}

fn doctor(env: support::Env) -> (Output, Value) {
    let mut command = Command::new(XFERGUARD);
    let output = command.args(["doctor", "--json"]).envs(env.iter().copied());
    let output = output.output().unwrap();
    let report = serde_json::from_slice(&output.stdout).unwrap();
    (output, report)
}

#[test]
fn serve_refuses_to_start_with_too_little_locked_memory() {
    fn refuses(blocks: usize) {
        for engine in ["ucx", "nixl"] {
            let mut server = Process::spawn("serve", serve(engine, blocks));
            assert_eq!(server.wait().code(), Some(1));
            let text = server.output();
            assert_eq!(text.lines().count(), 1);
            assert!(text.contains("RLIMIT_MEMLOCK") && text.contains("ulimit -l unlimited"));
            support::provokes_row("RDMA needs", text);
        }
    }
    if !support::needs_verbs() {
        return;
    }
    support::isolated(&[], || {
        // The pool fits, and would leave UCX too little.
        support::limit_locked_memory(140 << 20);
        refuses(1024);
        support::limit_locked_memory(64 << 10);
        refuses(1);
        let (output, report) = doctor(&[]);
        assert_eq!(output.status.code(), Some(1));
        for library in ["ucx", "nixl"] {
            assert!(
                report[library]["error"]
                    .to_string()
                    .contains("RLIMIT_MEMLOCK"),
                "{report}"
            );
        }
    });
    support::isolated(&[("UCX_TLS", "^ib"), ("UCX_NET_DEVICES", "lo")], || {
        support::limit_locked_memory(64 << 10);
        for engine in ["ucx", "nixl"] {
            Process::spawn("serve", serve(engine, 1)).wait_for_line("listening on ");
        }
    });
}

#[test]
fn doctor_and_the_log_say_why_a_library_has_no_rdma() {
    if !support::needs_verbs() {
        return;
    }
    let (_, report) = doctor(&[]);
    for library in ["ucx", "nixl"] {
        let device = report[library]["rdma"][0].as_str().unwrap();
        assert!(Path::new("/sys/class/infiniband").join(device).exists());
    }

    let wheel = support::native("ucx");
    for (engine, setting, remedy) in [
        (
            "ucx",
            ("UCX_PREFIX", wheel.to_str().unwrap()),
            "point UCX_PREFIX at",
        ),
        ("nixl", ("UCX_MODULES", "^ib"), "leave UCX_MODULES unset"),
    ] {
        let env = [setting, ("UCX_NET_DEVICES", "lo")];
        let (_, report) = doctor(&env);
        let mut command = serve(engine, 1);
        command.envs(env);
        let mut server = Process::spawn("serve", command);
        server.wait_for_line("listening on ");
        for text in [report[engine]["rdma"].to_string(), server.output()] {
            assert!(
                text.contains("has no verbs module") && text.contains(remedy),
                "{text}"
            );
            support::provokes_row("this host has RDMA devices", text);
        }
    }
}

#[test]
fn the_modules_of_ucx_bind_to_their_own_copy_when_nixl_came_first() {
    if !support::needs_verbs() {
        return;
    }
    support::isolated(&[], || {
        let agent = nixl::Agent::builder("first").build().unwrap();
        let context = ucx::Context::new().unwrap();
        assert_eq!(
            context.rdma_devices().unwrap(),
            agent.rdma_devices().unwrap()
        );
        let modules = ucx::library().unwrap().path().with_file_name("ucx");
        for name in ["libuct_ib_mlx5.so.0", "libuct_rdmacm.so.0"] {
            let module = CString::new(modules.join(name).as_os_str().as_bytes()).unwrap();
            // SAFETY: this loads nothing, and `dladdr` leaves the name of a loaded file.
            let definer = unsafe {
                let handle = libc::dlopen(module.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
                assert!(!handle.is_null(), "UCX has not loaded {name}");
                let symbol = libc::dlsym(handle, c"uct_ib_component".as_ptr());
                let mut info = std::mem::zeroed();
                assert_ne!(libc::dladdr(symbol, &mut info), 0);
                CStr::from_ptr(info.dli_fname).to_str().unwrap()
            };
            assert!(!definer.contains("nixl"), "{name} is bound to {definer}");
        }
    });
}
