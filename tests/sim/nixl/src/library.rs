//! The function table, and what `nixl_sys` shows of the UCX behind NIXL.

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::os::fd::RawFd;
use std::path::Path;
use std::sync::LazyLock;

use real::{Functions, LoadError, RdmaUnusable, Version};

use crate::channel::{EndId, State};
use crate::network::with;

/// Defines C functions that return a status, and an `install` that puts them in the table.
macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {
        pub(crate) fn install(table: &mut real::Functions) {
            $(
                unsafe extern "C" fn $name($($argument: $type),*) -> real::nixl_capi_status_t {
                    // SAFETY: the caller keeps to NIXL's header, so its pointers and handles are valid.
                    #[allow(unused_unsafe)]
                    unsafe { $body }
                }
                table.$name = ($name as unsafe extern "C" fn($($type),*) -> _).into();
            )*
        }
    };
}

pub(crate) use functions;

thread_local!(pub(crate) static CREATED: RefCell<Created> = RefCell::default());

/// The fake's functions.
pub struct Library(Functions);

/// What was made during a call.
#[derive(Debug, Default)]
pub struct Created {
    /// The endpoint.
    pub endpoint: Option<Endpoint>,
    /// The fake has no thread pool.
    pub pooled: Vec<real::PoolEndpoint>,
    /// The sets of sockets.
    pub socket_sets: Vec<RawFd>,
}

/// One end of a channel.
#[derive(Debug)]
pub struct Endpoint(pub(crate) EndId);

/// Waits for the queue pairs of the endpoints that had failed when it began.
#[derive(Debug)]
pub struct WorkerFlush {
    discarding: Vec<EndId>,
    succeeds: bool,
}

/// The fake takes no signals.
#[derive(Debug, Default)]
pub struct SignalGuard;

/// The fake. No real library is loaded.
pub fn load() -> Result<&'static Library, LoadError> {
    extern "C" fn missing() {
        panic!("the engine has called a function that the fake NIXL lacks");
    }
    static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
        let mut table = MaybeUninit::<Functions>::uninit();
        // SAFETY: the table holds nothing but function pointers. `missing` reads no argument, and
        // does not return.
        let mut table = unsafe {
            for index in 0..size_of::<Functions>() / size_of::<extern "C" fn()>() {
                (table.as_mut_ptr().cast::<extern "C" fn()>().add(index)).write(missing);
            }
            table.assume_init()
        };
        crate::agent::install(&mut table);
        crate::lists::install(&mut table);
        crate::request::install(&mut table);
        Library(table)
    });
    Ok(&LIBRARY)
}

impl Library {
    /// There is no file.
    pub fn path(&self) -> &Path {
        Path::new("")
    }

    /// There is no version.
    pub fn version(&self) -> Option<Version> {
        None
    }

    /// There are no files.
    pub fn ucx_variable(&self, _name: &str) -> Option<String> {
        None
    }

    /// Nothing is logged.
    pub fn ucx_complaints<T>(&self, call: impl FnOnce() -> T) -> (T, Vec<String>) {
        (call(), Vec::new())
    }

    /// It names no devices.
    pub fn rdma_devices(&self) -> Result<Vec<String>, RdmaUnusable> {
        Ok(Vec::new())
    }
}

impl Deref for Library {
    type Target = Functions;

    fn deref(&self) -> &Functions {
        &self.0
    }
}

impl std::fmt::Display for Library {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad("the fake NIXL")
    }
}

impl std::fmt::Debug for Library {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad("Library")
    }
}

impl Created {
    /// Runs `call`, and notes what is made.
    pub fn by<T>(call: impl FnOnce() -> T) -> (T, Self) {
        CREATED.take();
        (call(), CREATED.take())
    }
}

impl Endpoint {
    /// A line for each lane, as UCX writes it.
    ///
    /// # Safety
    ///
    /// As for the real one, or the seed fails.
    pub unsafe fn describe(&self) -> Option<String> {
        with(|network| {
            let channel = &network.channels[self.0.channel];
            let end = &channel.ends[self.0.side];
            assert!(
                end.is_loaded && end.state == State::Sound,
                "an endpoint was described after it had failed or been closed"
            );
            let wire = if channel.is_rdma { "rc_verbs" } else { "tcp" };
            let cma = channel.has_cma.then_some("cma");
            let names = cma.into_iter().chain(channel.lanes.iter().map(|_| wire));
            let line = |(n, name)| format!("# lane[{n}]: 0:{name}/a md[0] -> md[0]/a rma_bw#{n}\n");
            Some(names.enumerate().map(line).collect())
        })
    }

    /// Starts a flush of the endpoint's worker.
    ///
    /// # Safety
    ///
    /// As for the real one.
    pub unsafe fn flush_worker(&self) -> WorkerFlush {
        with(|network| {
            let agent = network.channels[self.0.channel].ends[self.0.side].agent;
            let mut discarding = network.agents[agent].ends.clone();
            discarding.retain(|&end| network.end(end).is_discarding());
            WorkerFlush {
                discarding,
                succeeds: !sim::one_in(8),
            }
        })
    }
}

impl WorkerFlush {
    /// Whether it has succeeded, or `None` until it has ended.
    ///
    /// # Safety
    ///
    /// As for the real one.
    pub unsafe fn outcome(&self) -> Option<bool> {
        let is_discarding = |&end| with(|network| network.end(end).is_discarding());
        // Another endpoint's error ends it early.
        (!self.succeeds || !self.discarding.iter().any(is_discarding)).then_some(self.succeeds)
    }

    /// Forgets it.
    ///
    /// # Safety
    ///
    /// As for the real one.
    pub unsafe fn release(self) {}
}

impl SignalGuard {
    /// Does nothing.
    pub fn new() -> Self {
        Self
    }
}
