//! A context that the program made with its own calls.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use support::{PATIENCE, eventually, pattern};
use ucx::sys::*;
use ucx::*;

use crate::common::*;

/// Ends its context when it is dropped.
struct Theirs(ucp_context_h, Arc<AtomicBool>);

// SAFETY: the handle is used by one thread at a time, or is one that UCX locks.
unsafe impl Send for Theirs {}
// SAFETY: as above.
unsafe impl Sync for Theirs {}

impl Theirs {
    fn new(params: &ucp_params_t) -> Arc<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointers are valid, and the configuration may be null.
        assert_eq!(unsafe { ucp_init(params, ptr::null(), &mut raw) }, UCS_OK);
        Arc::new(Self(raw, Arc::default()))
    }

    fn adopt(self: &Arc<Self>, params: &ucp_params_t) -> Result<Context> {
        // SAFETY: the context was made from these parameters and the environment, and this ends it.
        unsafe { Context::builder().adopt(self.0, params, self.clone()) }
    }

    fn check_usable(&self) {
        let mut worker = ptr::null_mut();
        // SAFETY: the context is live, and no other worker is being made.
        unsafe {
            let status = ucp_worker_create(self.0, &Default::default(), &mut worker);
            assert_eq!(status, UCS_OK);
            ucp_worker_destroy(worker);
        }
    }
}

impl Drop for Theirs {
    fn drop(&mut self) {
        // SAFETY: nothing uses the context any more.
        unsafe { ucp_cleanup(self.0) };
        self.1.store(true, SeqCst);
    }
}

fn params() -> ucp_params_t {
    let features = UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_TAG | UCP_FEATURE_STREAM;
    let fields =
        UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
    ucp_params_t {
        field_mask: fields.into(),
        features: (features | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 | UCP_FEATURE_WAKEUP).into(),
        request_size: 8,
        mt_workers_shared: 1,
        ..Default::default()
    }
}

#[test]
fn an_adopted_context_works_on_every_path_and_its_owner_goes_last() {
    let owner = Owner::start(&[]);
    for unwanted in [0, UCP_FEATURE_WAKEUP] {
        let mut params = params();
        params.features &= !u64::from(unwanted);
        let theirs = Theirs::new(&params);
        let (context, ended) = (theirs.adopt(&params).unwrap(), theirs.1.clone());
        assert_eq!(context.as_raw(), theirs.0);
        let server = Server::new(context.worker().build().unwrap(), Layout::paged(64, BLOCK));
        theirs.check_usable();
        drop((context, theirs));
        let (client, len) = (worker(), 64 * BLOCK);
        // Their TCP sends smaller segments than ours, so each is tried as the owner.
        let ends = [(&server.contact, &client), (&owner.contact, &server.worker)];
        for ((contact, worker), path) in ends.into_iter().flat_map(|end| PATHS.map(|it| (end, it)))
        {
            if path == Path::Native && !std::ptr::eq(worker, &client) && !support::on_verbs() {
                continue;
            }
            let (endpoint, remote) = contact.open(worker, Link::Socket, path);
            let range = remote.slice(0..len).unwrap();
            let bytes = endpoint.get(vec![0; len], range.clone()).wait().unwrap();
            pattern::check(SEED, &endpoint.put(bytes, range).wait().unwrap());
            drop(endpoint.send(ECHO, pattern::bytes(SEED, len)));
            let echo = endpoint.receive(ECHO).timeout(PATIENCE).wait().unwrap();
            pattern::check(SEED, echo.data());
        }
        pattern::check(SEED, &server.bytes());
        assert!(!ended.load(SeqCst));
        drop(server);
        eventually("the owner has been dropped", || ended.load(SeqCst));
    }
    pattern::check(SEED, &owner.ask("bytes"));
    owner.finish();
}

#[test]
fn the_owner_of_an_adopted_context_may_use_its_last_worker() {
    struct Curious(
        Arc<std::sync::OnceLock<Worker>>,
        #[allow(dead_code)] Arc<Theirs>,
    );

    impl Drop for Curious {
        fn drop(&mut self) {
            // This takes the worker's lock.
            self.0.get().unwrap().max_header();
        }
    }

    let (theirs, slot) = (Theirs::new(&params()), Arc::default());
    let (raw, ended) = (theirs.0, theirs.1.clone());
    let owner = Curious(Arc::clone(&slot), theirs);
    // SAFETY: as in `Theirs::adopt`.
    let context = unsafe { Context::builder().adopt(raw, &params(), owner) }.unwrap();
    let worker = slot.get_or_init(|| context.worker().build().unwrap());
    drop(context);
    std::thread::spawn({
        let worker = worker.clone();
        move || worker.shutdown(PATIENCE).wait()
    });
    eventually("the owner has been dropped", || ended.load(SeqCst));
}

#[test]
fn a_context_that_the_crate_cannot_use_is_refused_and_left_alone() {
    extern "C" fn cleanup(_: *mut std::ffi::c_void) {}
    type Change = fn(&mut ucp_params_t);
    let cases: [(Change, &str); 5] = [
        (
            |it| it.features = (UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_AMO32).into(),
            "UCP_FEATURE_TAG | UCP_FEATURE_STREAM | UCP_FEATURE_AMO64",
        ),
        (|it| it.request_size = 4, "request_size"),
        (
            |it| it.field_mask ^= u64::from(UCP_PARAM_FIELD_REQUEST_SIZE),
            "request_size",
        ),
        (|it| it.mt_workers_shared = 0, "mt_workers_shared"),
        (
            |it| {
                it.field_mask |= u64::from(UCP_PARAM_FIELD_REQUEST_CLEANUP);
                it.request_cleanup = Some(cleanup);
            },
            "request_cleanup",
        ),
    ];
    for (change, cause) in cases {
        let mut params = params();
        change(&mut params);
        let theirs = Theirs::new(&params);
        let error = theirs.adopt(&params).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains(cause), "{error}");
        theirs.check_usable();
    }
    // SAFETY: a null handle is refused.
    let null = unsafe { Context::builder().adopt(ptr::null_mut(), &params(), ()) };
    assert_eq!(kind(null), ErrorKind::InvalidInput);
}
