//! Where UCX's callbacks leave their news.
//!
//! Callbacks fire inside almost any native call, while the engine's state is borrowed, so they only
//! record. The exception is a message that arrives during progress: it goes straight to a handler,
//! because its bytes are valid only until the callback returns.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::slice;

use ucx_sys::*;

use super::status::Status;

/// An active message.
pub(crate) struct Arrival<'a> {
    pub id: u16,
    /// The identity of the endpoint that it came on, if the sender asked for replies.
    pub source: Option<usize>,
    pub header: &'a [u8],
    pub body: Body<'a>,
}

pub(crate) enum Body<'a> {
    Eager(&'a [u8]),
    Rendezvous(Rendezvous),
}

/// Data that is still with its sender. It must be received or released before the worker goes.
pub(crate) struct Rendezvous {
    pub(super) descriptor: *mut c_void,
    pub len: usize,
}

// SAFETY: the descriptor is tied to its worker, not to a thread.
unsafe impl Send for Rendezvous {}

/// A message that a loopback endpoint delivered inside the call that sent it.
pub(crate) struct DeferredMessage {
    id: u16,
    source: Option<usize>,
    header: Vec<u8>,
    body: Result<Vec<u8>, Rendezvous>,
}

pub(super) enum Note {
    Completed {
        request: *mut c_void,
        status: Status,
        length: usize,
    },
    Requested {
        listener: u64,
        request: ucp_conn_request_h,
    },
    Arrived(Box<DeferredMessage>),
    Panicked,
}

pub(super) type Handler<'a> = dyn FnMut(Arrival<'_>) + 'a;

pub(super) const FIRST: u8 = 1;
/// There may be notes or failures.
const MORE: u8 = 2;

#[derive(Default)]
pub(super) struct Inbox {
    /// Which of the next three hold something: [`FIRST`] and [`MORE`].
    pub news: Cell<u8>,
    /// A send, get, put or flush that has succeeded before any other news, as most do.
    pub first: Cell<*mut c_void>,
    notes: RefCell<VecDeque<Note>>,
    pub failures: RefCell<Vec<(usize, Status)>>,
    pub handler: Cell<Option<NonNull<Handler<'static>>>>,
}

/// The argument of a callback that needs more than the inbox.
pub(super) struct CallbackArg {
    pub inbox: *const Inbox,
    pub token: u64,
}

/// Leads the message callback to its inbox. UCX does not tell the callback a message's id, so its
/// argument is the address of this plus the id.
#[repr(C, align(65536))]
pub(super) struct Route(pub *const Inbox);

impl DeferredMessage {
    pub fn deliver(self, handler: impl FnOnce(Arrival<'_>)) {
        let eager;
        handler(Arrival {
            id: self.id,
            source: self.source,
            header: &self.header,
            body: match self.body {
                Ok(bytes) => {
                    eager = bytes;
                    Body::Eager(&eager)
                }
                Err(rendezvous) => Body::Rendezvous(rendezvous),
            },
        });
    }
}

impl Inbox {
    #[inline(always)]
    fn note(&self, note: Note) {
        self.news.set(self.news.get() | MORE);
        self.notes.borrow_mut().push_back(note);
    }

    #[inline(always)]
    pub fn take_first(&self) -> Option<Note> {
        let news = self.news.replace(self.news.get() & !FIRST);
        (news & FIRST != 0).then(|| Note::Completed {
            request: self.first.get(),
            status: Status::OK,
            length: 0,
        })
    }

    /// The oldest note. There is no failure left.
    #[inline]
    pub fn take_note(&self) -> Option<Note> {
        let mut notes = self.notes.borrow_mut();
        let note = self.take_first().or_else(|| notes.pop_front());
        self.news.set(if notes.is_empty() { 0 } else { MORE });
        note
    }

    #[inline(always)]
    pub fn may_have_failures(&self) -> bool {
        self.news.get() & MORE != 0
    }

    #[cold]
    pub fn failure(&self, endpoint: usize) -> Option<Status> {
        let failures = self.failures.borrow();
        failures
            .iter()
            .find_map(|&(id, status)| (id == endpoint).then_some(status))
    }

    fn arrive(&self, arrival: Arrival<'_>) {
        let Some(mut handler) = self.handler.take() else {
            let deferred = Box::new(DeferredMessage {
                id: arrival.id,
                source: arrival.source,
                header: arrival.header.to_vec(),
                body: match arrival.body {
                    Body::Eager(bytes) => Ok(bytes.to_vec()),
                    Body::Rendezvous(rendezvous) => Err(rendezvous),
                },
            });
            return self.note(Note::Arrived(deferred));
        };
        // SAFETY: `Worker::progress` lends the handler for the call that this one is inside, and
        // taking it out of the cell keeps the borrow unique.
        let call = AssertUnwindSafe(|| unsafe { handler.as_mut()(arrival) });
        if catch_unwind(call).is_err() {
            self.note(Note::Panicked);
        }
        self.handler.set(Some(handler));
    }
}

pub(super) unsafe extern "C" fn on_sent(
    request: *mut c_void,
    status: ucs_status_t,
    inbox: *mut c_void,
) {
    // SAFETY: every request's user data is its worker's inbox, which outlives the worker.
    let Inbox { news, first, .. } = unsafe { &*inbox.cast::<Inbox>() };
    if status == UCS_OK && news.get() == 0 {
        news.set(FIRST);
        return first.set(request);
    }
    // SAFETY: the same arguments, with nothing received.
    unsafe { on_received(request, status, 0, inbox) }
}

#[inline(never)]
pub(super) unsafe extern "C" fn on_received(
    request: *mut c_void,
    status: ucs_status_t,
    length: usize,
    inbox: *mut c_void,
) {
    // SAFETY: every request's user data is its worker's inbox, which outlives the worker.
    let inbox = unsafe { &*inbox.cast::<Inbox>() };
    inbox.note(Note::Completed {
        request,
        status: Status(status),
        length,
    });
}

pub(super) unsafe extern "C" fn on_failed(inbox: *mut c_void, ep: ucp_ep_h, status: ucs_status_t) {
    // SAFETY: every endpoint's handler argument is its worker's inbox.
    let inbox = unsafe { &*inbox.cast::<Inbox>() };
    inbox.news.set(inbox.news.get() | MORE);
    inbox
        .failures
        .borrow_mut()
        .push((ep.addr(), Status(status)));
}

pub(super) unsafe extern "C" fn on_requested(request: ucp_conn_request_h, argument: *mut c_void) {
    // SAFETY: a listener owns its argument, whose inbox outlives the worker.
    let (inbox, listener) = unsafe {
        let argument = &*argument.cast::<CallbackArg>();
        (&*argument.inbox, argument.token)
    };
    let note = Note::Requested { listener, request };
    inbox.note(note);
}

pub(super) unsafe extern "C" fn on_message(
    argument: *mut c_void,
    header: *const c_void,
    header_len: usize,
    data: *mut c_void,
    len: usize,
    param: *const ucp_am_recv_param_t,
) -> ucs_status_t {
    let id = argument.addr() as u16;
    let route = argument.wrapping_byte_sub(id.into()).cast::<Route>();
    // SAFETY: the worker owns its route and inbox, and UCX's arguments are valid for this call.
    let (inbox, header, param) = unsafe { (&*(*route).0, bytes(header, header_len), &*param) };
    let has = |flag: u32| param.recv_attr & u64::from(flag) != 0;
    let (body, status) = if has(UCP_AM_RECV_ATTR_FLAG_RNDV) {
        let descriptor = data;
        (
            Body::Rendezvous(Rendezvous { descriptor, len }),
            UCS_INPROGRESS,
        )
    } else {
        // SAFETY: an eager message's data is `len` bytes for the length of this call.
        (Body::Eager(unsafe { bytes(data, len) }), UCS_OK)
    };
    inbox.arrive(Arrival {
        id,
        source: has(UCP_AM_RECV_ATTR_FIELD_REPLY_EP).then(|| param.reply_ep.addr()),
        header,
        body,
    });
    status
}

unsafe fn bytes<'a>(start: *const c_void, len: usize) -> &'a [u8] {
    if len == 0 {
        return &[];
    }
    // SAFETY: the caller passes `len` readable bytes.
    unsafe { slice::from_raw_parts(start.cast(), len) }
}
