//! Runs a test on the GPU, or where there is none, on the simulated driver.

use std::env;
use std::ffi::{CStr, c_void};
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, LazyLock, Mutex};

use memory::cuda::cudarc::driver::{CudaContext, CudaStream, sys};
use memory::cuda::{self, Event, Gpu};
use memory::{Buffer, Device, Lease, Visibility, Wait};
use support::{Env, TempDir, pattern};

/// Set by `scripts/test-gpu`: a missing GPU is a failure.
const REQUIRED: &str = "XFERGUARD_REQUIRE_GPU";
/// Set by `scripts/test-gpu`: the file whose lines go into its report.
pub const REPORT: &str = "XFERGUARD_GPU_REPORT";

/// Runs `body` in a process of its own. Tests take turns, as some measure free device memory.
pub fn on_gpu(env: Env, body: fn()) {
    static TURN: Mutex<()> = Mutex::new(());
    if has_gpu("it runs on the simulated driver instead") {
        let _turn = memory::engine::lock(&TURN);
        support::isolated(env, body);
    } else {
        on_simulator(env, body);
    }
}

/// Runs `body` in a process whose CUDA driver, and its children's, is the simulated one.
pub fn on_simulator(env: Env, body: fn()) {
    let inherited = env::var_os("LD_LIBRARY_PATH");
    let inherited = inherited.iter().flat_map(env::split_paths);
    let path = env::join_paths([simulator_folder().into()].into_iter().chain(inherited)).unwrap();
    let memory = TempDir::new();
    let own = [
        ("LD_LIBRARY_PATH", path.to_str().unwrap()),
        ("SIMULATOR_FOLDER", memory.path().to_str().unwrap()),
    ];
    support::isolated(&[&own, env].concat(), body);
}

/// Whether there is a real GPU. If not, this says so with `instead`, or fails if one is required.
pub fn has_gpu(instead: &str) -> bool {
    let Err(why) = cuda::devices() else {
        return true;
    };
    assert!(env::var_os(REQUIRED).is_none(), "no GPU: {why}");
    support::skip(&format!("no GPU; {instead}"));
    false
}

/// Adds to the report, if there is one.
pub fn report(text: &str) {
    if let Some(path) = env::var_os(REPORT) {
        let file = File::options().append(true).create(true).open(path);
        writeln!(file.unwrap(), "{text}").unwrap();
    }
}

/// Reports a figure of this process's engine and path, and fails unless its target is `met`.
pub fn judge(target: &str, figure: &str, met: bool) {
    let path = ["ENGINE", "WANTED"]
        .map(|name| env::var(name).unwrap_or_default())
        .join(" ");
    let line = format!("{path:<12}{target:<54}{figure:>9}  {}", verdict(met));
    report(&line);
    assert!(met, "{line}");
}

pub fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "MISSED" }
}

pub fn is_simulated() -> bool {
    env::var_os("SIMULATOR_FOLDER").is_some()
}

/// Calls one of the simulated driver's own functions.
pub fn simulator(function: &CStr) -> u64 {
    // SAFETY: the simulator's functions of this kind take nothing and return a `uint64_t`.
    unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
        let function = libc::dlsym(library, function.as_ptr());
        assert!(!function.is_null());
        std::mem::transmute::<*mut c_void, extern "C" fn() -> u64>(function)()
    }
}

pub fn gpu() -> Gpu {
    Gpu::new(0).unwrap()
}

/// Fills a lease with the pattern of `seed`.
pub fn filled<V: Visibility>(lease: Lease<V, Device>, seed: u64) -> Lease<V, Device> {
    let bytes = pattern::bytes(seed, lease.len());
    gpu().copy(bytes, lease).wait().unwrap().1
}

/// The first `len` bytes of a device buffer that has that many.
pub fn download(buffer: impl Buffer, len: usize) -> Vec<u8> {
    gpu().copy(buffer, vec![0; len]).wait().unwrap().1
}

/// `count` different ids below `blocks`, in random order.
pub fn scattered(random: &mut fastrand::Rng, blocks: usize, count: usize) -> Vec<u32> {
    let mut ids: Vec<_> = (0..blocks as u32).collect();
    random.shuffle(&mut ids);
    ids.truncate(count);
    ids
}

/// A stream of the application's that is busy until [`finish`](Self::finish).
pub struct BusyStream {
    pub stream: Arc<CudaStream>,
    finish: Sender<()>,
}

impl BusyStream {
    pub fn new() -> Self {
        unsafe extern "C" fn block(finished: *mut c_void) {
            // SAFETY: the box below, passed once.
            let _ = unsafe { Box::from_raw(finished.cast::<Receiver<()>>()) }.recv();
        }
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let (finish, finished) = channel();
        let finished = Box::into_raw(Box::new(finished)).cast();
        // SAFETY: the stream is live, and the function makes no CUDA call.
        let status = unsafe { sys::cuLaunchHostFunc(stream.cu_stream(), Some(block), finished) };
        status.result().unwrap();
        Self { stream, finish }
    }

    /// Queues setting the first `len` bytes at `address`, and returns the event after that.
    pub fn fill(&self, address: *mut u8, len: usize, byte: u8) -> Event {
        // SAFETY: the tests pass device memory that they keep until the event.
        let status =
            unsafe { sys::cuMemsetD8Async(address as u64, byte, len, self.stream.cu_stream()) };
        status.result().unwrap();
        Event::record(&self.stream).unwrap()
    }

    pub fn finish(&self) {
        self.finish.send(()).unwrap();
    }
}

/// The folder of the simulated driver. Prebuilt tests are told where it is.
pub fn simulator_folder() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        env::var_os("XFERGUARD_SIMULATOR").map_or_else(build_simulator, PathBuf::from)
    });
    &FOLDER
}

fn build_simulator() -> PathBuf {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/gpu/simulator/build");
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("simulator");
    let status = Command::new(script).arg(&folder).status();
    assert!(status.unwrap().success(), "the simulator did not compile");
    folder
}
