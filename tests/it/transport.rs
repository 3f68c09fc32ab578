//! The porting guide's message transport. The hand-written one is compiled, and ours is run too.

use std::collections::HashSet;
use std::sync::mpsc::channel;

use support::{PATIENCE, pattern};
use tokio::sync::mpsc;
use ucx::{Context, ErrorKind, Wait};

const FRAME: u16 = 1;

#[rustfmt::skip]
#[allow(dead_code, unsafe_op_in_unsafe_fn, clippy::undocumented_unsafe_blocks)]
mod by_hand {
    use std::collections::HashSet;
    use std::ffi::c_void;
    use std::sync::mpsc::{Receiver, Sender};
    use std::{ptr, slice};

    use ucx::sys::*;

    use super::FRAME;

    // By hand: each thread calls `run`, and the listener's callback sends `Accept` to each in turn.
    struct Frame { peer: ucp_ep_h, header: Vec<u8>, payload: Vec<u8> }
    enum Command { Accept(ucp_conn_request_h), Send(Box<Frame>) }
    unsafe impl Send for Frame {}
    unsafe impl Send for Command {}

    unsafe extern "C" fn on_message(inbox: *mut c_void, header: *const c_void, header_len: usize,
        data: *mut c_void, len: usize, param: *const ucp_am_recv_param_t) -> ucs_status_t {
        if (*param).recv_attr & u64::from(UCP_AM_RECV_ATTR_FLAG_RNDV) != 0 { return UCS_ERR_UNSUPPORTED; }
        let copy = |at: *const c_void, len| if len == 0 { vec![] } else { slice::from_raw_parts(at.cast(), len).to_vec() };
        let frame = Frame { peer: (*param).reply_ep, header: copy(header, header_len), payload: copy(data, len) };
        let _ = (*inbox.cast::<Sender<Frame>>()).send(frame);
        UCS_OK
    }

    unsafe extern "C" fn on_sent(request: *mut c_void, _: ucs_status_t, frame: *mut c_void) {
        drop(Box::from_raw(frame.cast::<Frame>()));
        ucp_request_free(request);
    }

    unsafe extern "C" fn on_failed(failed: *mut c_void, peer: ucp_ep_h, _: ucs_status_t) {
        (*failed.cast::<Vec<ucp_ep_h>>()).push(peer);
    }

    unsafe fn run(worker: ucp_worker_h, commands: Receiver<Command>, inbox: Sender<Frame>) {
        let (mut open, failed) = (HashSet::new(), Box::into_raw(Box::<Vec<ucp_ep_h>>::default()));
        ucp_worker_set_am_recv_handler(worker, &ucp_am_handler_param_t {
            field_mask: (UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG).into(),
            id: FRAME.into(), cb: Some(on_message), arg: (&raw const inbox).cast_mut().cast(), flags: 0,
        });
        loop {
            match commands.try_recv() {
                Ok(Command::Accept(conn_request)) => {
                    let (mut peer, params) = (ptr::null_mut(), ucp_ep_params_t {
                        field_mask: (UCP_EP_PARAM_FIELD_CONN_REQUEST | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER).into(),
                        conn_request, err_mode: UCP_ERR_HANDLING_MODE_PEER,
                        err_handler: ucp_err_handler_t { cb: Some(on_failed), arg: failed.cast() }, ..Default::default()
                    });
                    if ucp_ep_create(worker, &params, &mut peer) == UCS_OK { open.insert(peer); }
                }
                Ok(Command::Send(frame)) if open.contains(&frame.peer) => {
                    let frame = Box::into_raw(frame);
                    let mut param = ucp_request_param_t {
                        op_attr_mask: UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_FLAGS,
                        flags: UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_REPLY, user_data: frame.cast(), ..Default::default()
                    };
                    param.cb.send = Some(on_sent);
                    let Frame { peer, header, payload } = &*frame;
                    let request = ucp_am_send_nbx(*peer, FRAME.into(), header.as_ptr().cast(), header.len(),
                        payload.as_ptr().cast(), payload.len(), &param);
                    if !UCS_PTR_IS_PTR(request) { drop(Box::from_raw(frame)); }
                }
                _ => {}
            }
            ucp_worker_progress(worker);
            for peer in ptr::replace(failed, vec![]) {
                open.remove(&peer);
                let force = ucp_request_param_t { op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS, flags: UCP_EP_CLOSE_FLAG_FORCE, ..Default::default() };
                let request = ucp_ep_close_nbx(peer, &force);
                if UCS_PTR_IS_PTR(request) { ucp_request_free(request); }
            }
        }
    }
}

#[rustfmt::skip]
#[forbid(unsafe_code)]
mod ours {
    use std::net::SocketAddr;

    use tokio::sync::mpsc::{self, Sender};
    use ucx::{ErrorKind, Listener, Message, Result, Worker};

    use super::FRAME;

    // ucx: the workers are of one context, and each is built with `own_thread(true)`.
    pub async fn serve(listener: Listener, workers: Vec<Worker>, inbox: Sender<Message>) -> Result<()> {
        for worker in workers.clone() {
            let inbox = inbox.clone();
            tokio::spawn(async move {
                while let Ok(room) = inbox.reserve().await {
                    match worker.receive(FRAME).await {
                        Ok(message) => room.send(message),   // any thread replies on message.sender()
                        Err(error) if error.kind() == ErrorKind::PeerLost => {}   // midway through a message
                        Err(_) => break,
                    }
                }
            });
        }
        for worker in workers.iter().cycle() {
            let accept = listener.accept().await?.on(worker).accept();
            tokio::spawn(async { Result::<_>::Ok(accept.await?.lost().await) });
        }
        Ok(())
    }

    pub type Frame = (Vec<u8>, Vec<u8>);

    pub fn dial(worker: &Worker, addr: SocketAddr, on_error: impl Fn(ucx::Error) + Send + 'static) -> Sender<Frame> {
        let (connect, (frames, mut queue)) = (worker.connect(addr), mpsc::channel::<Frame>(1024));
        let forward = async move {
            let endpoint = connect.await?;
            while let Some((header, payload)) = queue.recv().await {
                endpoint.send_with_header(FRAME, &header, payload).await?;
            }
            endpoint.close().await
        };
        tokio::spawn(async move { forward.await.map_err(on_error) });
        frames
    }
}

fn builder() -> ucx::WorkerBuilder {
    let context = Context::builder().devices([support::devices()]).build();
    let builder = context.unwrap().worker().own_thread(true);
    builder.heartbeat(PATIENCE / 8, PATIENCE)
}

const SIZES: [usize; 4] = [0, 100, 2 << 20, 70_000];

/// Queues its frames before it is connected, checks their echoes, and waits to be killed.
fn client(parent: support::Channel) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (_entered, worker) = (runtime.enter(), builder().build().unwrap());
    let addr = parent.recv_string().parse().unwrap();
    let frames = ours::dial(&worker, addr, |error| panic!("{error}"));
    for (number, len) in (0..).zip(SIZES) {
        let frame = (vec![number], pattern::bytes(number.into(), len));
        frames.try_send(frame).unwrap();
    }
    for (number, len) in (0..).zip(SIZES) {
        let echo = worker.receive(FRAME).timeout(PATIENCE).wait().unwrap();
        assert_eq!((echo.header(), echo.len()), (&[number][..], len));
        pattern::check(number.into(), echo.data());
    }
    parent.send("echoed");
    parent.recv();
}

#[test]
fn our_transport_spreads_its_peers_over_its_workers_and_outlives_them() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (_entered, builder) = (runtime.enter(), builder());
    let workers = Vec::from_iter((0..2).map(|_| builder.clone().build().unwrap()));
    let addresses = Vec::from_iter(workers.iter().map(|each| each.address().unwrap()));
    let listener = workers[0].listen(support::any_port()).unwrap();
    let (addr, (inbox, mut messages)) = (listener.local_addr(), mpsc::channel(8));
    let server = runtime.spawn(ours::serve(listener, workers.clone(), inbox));
    #[allow(clippy::mutable_key_type)]
    let mut peers = HashSet::new();
    for turn in 0..3 {
        let mut process = support::peer("client", &[], client);
        process.send(addr.to_string());
        for _ in SIZES {
            let next = tokio::time::timeout(PATIENCE, messages.recv());
            let message = runtime.block_on(next).unwrap().unwrap();
            let (peer, header) = (message.sender().unwrap(), message.header().to_vec());
            assert_eq!(peer.worker().address().unwrap(), addresses[turn % 2]);
            drop(peer.send_with_header(FRAME, &header, message.into_vec()));
            peers.insert(peer);
        }
        process.expect("echoed");
        process.kill();
    }
    assert_eq!(peers.len(), 3);

    for worker in &workers {
        worker.shutdown(PATIENCE).wait().unwrap();
    }
    let stopped = runtime.block_on(server).unwrap().unwrap_err();
    assert_eq!(stopped.kind(), ErrorKind::Closed);
    assert!(runtime.block_on(messages.recv()).is_none());
    let (report, reported) = channel();
    let on_error = move |error: ucx::Error| report.send(error.kind()).unwrap();
    let _frames = ours::dial(&builder.build().unwrap(), addr, on_error);
    assert_eq!(reported.recv_timeout(PATIENCE), Ok(ErrorKind::Refused));
}
