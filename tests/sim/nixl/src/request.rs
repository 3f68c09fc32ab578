//! Transfer requests: a put or a get for each descriptor, and then a flush of the endpoint.

use std::ffi::{CStr, c_char};
use std::time::Duration;

use real::{NIXL_CAPI_ERROR_BACKEND as FAILED, NIXL_CAPI_SUCCESS as OK, *};
use sim::clock::now;
use sim::ledger::Access;

use crate::agent::on;
use crate::channel::{Body, EndId, Piece, Run, State};
use crate::library::functions;
use crate::lists::{List, destroy, give, handle};
use crate::network::Network;
use crate::{reserved, up_to};

/// A request's descriptors travel in at most this many packets.
const RUNS: usize = 4;
const LATE: Duration = Duration::from_millis(40);

struct Request {
    /// `None` if it is to its own agent.
    end: Option<EndId>,
    writes: bool,
    pieces: Vec<Piece>,
    /// The registrations that it points to on each side.
    local: Vec<usize>,
    remote: Vec<usize>,
    status: nixl_capi_status_t,
    /// The flush waits for the operations up to this one.
    last: u64,
    /// Its end does not show before this time.
    late: Duration,
    is_released: bool,
}

impl Network {
    fn request(
        &mut self,
        id: usize,
        writes: bool,
        sides: [&List; 2],
        name: &CStr,
    ) -> Option<Request> {
        let agent = &self.agents[id];
        let peer = agent.peers.get(name);
        let mut request = Request {
            end: peer.map(|peer| peer.end),
            writes,
            pieces: Vec::new(),
            local: Vec::new(),
            remote: Vec::new(),
            status: OK,
            last: 0,
            late: Duration::ZERO,
            is_released: false,
        };
        assert_eq!(sides[0].len(), sides[1].len());
        for (near, far) in sides[0]
            .iter()
            .zip(sides[1])
            .filter(|_| *name != *agent.name)
        {
            assert_eq!(near.len, far.len);
            let mut keys = peer?.keys.iter();
            let key = keys.rfind(|key| key.desc.covers(far));
            request
                .remote
                .push(key.expect("the remote range is loaded").registration);
            let found = agent
                .registrations
                .iter()
                .find(|(_, desc)| desc.covers(near));
            request
                .local
                .push(*found.expect("the local range is registered").0);
            request.pieces.extend((near.len > 0).then_some(Piece {
                local: near.address,
                remote: far.address,
                len: near.len,
            }));
        }
        request.local.dedup();
        request.remote.dedup();
        self.agents[id].requests += 1;
        request.end.inspect(|&end| self.end(end).requests += 1);
        Some(request)
    }

    /// Posts or polls, unless the peer is forgotten.
    fn run(
        &mut self,
        id: usize,
        request: &mut Request,
        call: fn(&mut Self, usize, &mut Request) -> nixl_capi_status_t,
    ) -> nixl_capi_status_t {
        let end = request.end.expect("the request is to a peer");
        if self.setup.forgets && !self.end(end).is_loaded {
            return FAILED;
        }
        let status = call(self, id, request);
        let has_failed = self.end(end).state != State::Sound || self.end(end).is_broken;
        if self.setup.forgets && status == FAILED && has_failed {
            sim::fault("failed peer forgotten");
            self.agents[id].peers.retain(|_, peer| peer.end != end);
            self.end(end).is_loaded = false;
        }
        status
    }

    fn post(&mut self, id: usize, request: &mut Request) -> nixl_capi_status_t {
        assert!(
            request.status != NIXL_CAPI_IN_PROG,
            "a request in flight was posted again"
        );
        let is_registered = |each| self.agents[id].registrations.contains_key(each);
        assert!(
            request.local.iter().all(is_registered),
            "a request has outlived its memory"
        );
        let end = request.end.expect("the request is to a peer");
        if self.end(end).state != State::Sound {
            return FAILED;
        }
        let runs = Vec::from_iter(
            request
                .pieces
                .chunks(request.pieces.len().div_ceil(RUNS).max(1)),
        );
        let is_refused = !runs.is_empty() && fastrand::u32(..1000) < self.setup.refused;
        let accepted = if is_refused {
            runs.len() - 1
        } else {
            runs.len()
        };
        for pieces in &runs[..accepted] {
            if !self.start(end, request, pieces) {
                return FAILED;
            }
        }
        if is_refused {
            sim::fault(match accepted {
                0 => "request refused",
                _ => "request refused after some descriptors",
            });
            self.refusals.push([id, self.far_agent(end)]);
            return FAILED;
        }
        request.last = self.end(end).posted;
        if !runs.is_empty() && fastrand::u32(..1000) < self.setup.late {
            sim::fault("late completion");
            request.late = now() + up_to(LATE);
        }
        self.status(id, request)
    }

    /// False if it has failed at once.
    fn start(&mut self, end: EndId, request: &Request, pieces: &[Piece]) -> bool {
        let owner = &self.agents[self.far_agent(end)];
        let channel = &mut self.channels[end.channel];
        let lane = fastrand::usize(..channel.lanes.len());
        let (near, far) = match request.writes {
            true => ("a write's read of its source", "a peer's write"),
            false => ("a read", "a peer's read"),
        };
        let is_reachable = match channel.has_cma {
            true => !owner.is_killed,
            false => channel.lanes[lane][1 - end.side].is_accepting(),
        };
        let can_leave = channel.has_cma || channel.lanes[lane][end.side].is_accepting();
        let mut run = Run {
            pieces: pieces.to_vec(),
            bytes: Vec::new(),
            remote: Vec::new(),
        };
        let local = accesses(pieces, |piece| piece.local, near);
        if is_reachable && can_leave {
            let is_registered = |each| owner.registrations.contains_key(each);
            assert!(
                request.remote.iter().all(is_registered),
                "{far} has begun after the deregistration"
            );
            run.remote = accesses(pieces, |piece| piece.remote, far);
        }
        if !channel.has_cma {
            assert!(
                request.writes || channel.is_rdma,
                "an emulated READ can abort its owner"
            );
            let body = if request.writes {
                Body::Put(run)
            } else {
                Body::Get(run)
            };
            let operation = channel.post(end.side, lane, body);
            channel.ends[end.side].outstanding.insert(operation, local);
        } else if owner.is_killed {
            channel.ends[end.side].is_broken = true;
            return false;
        } else if request.writes {
            run.read_source();
            run.write_target();
        } else if owner.is_destroyed {
            sim::fault("cma read of an ended agent gives zeros");
            run.get_zeros();
        } else {
            run.get();
        }
        true
    }

    fn status(&mut self, id: usize, request: &Request) -> nixl_capi_status_t {
        let end_id = request.end.expect("the request is to a peer");
        let is_pending = |network: &mut Self| {
            let first = network.end(end_id).outstanding.keys().next();
            first.is_some_and(|&first| first <= request.last)
        };
        if is_pending(self) {
            self.progress(id);
        }
        if now() < request.late {
            return NIXL_CAPI_IN_PROG;
        }
        let has_puts = request.writes && !request.pieces.is_empty();
        let may_lie = has_puts && !self.channels[end_id.channel].has_cma;
        let first_lost = self.end(end_id).first_lost;
        match first_lost {
            Some(first) if request.last < first => OK,
            Some(_) if may_lie && fastrand::bool() => {
                sim::fault("flush succeeds on a failed endpoint");
                OK
            }
            Some(_) => FAILED,
            None if is_pending(self) => NIXL_CAPI_IN_PROG,
            None => OK,
        }
    }
}

/// The first and the last piece stand for them all, which keeps the ledger short.
pub(crate) fn accesses(
    pieces: &[Piece],
    address: fn(&Piece) -> usize,
    what: &'static str,
) -> Vec<Access> {
    let access = |piece: &Piece| {
        reserved::check(address(piece), piece.len, what);
        Access::new(address(piece), piece.len, what)
    };
    (pieces.iter().step_by((pieces.len() - 1).max(1)).map(access)).collect()
}

functions! {
    fn nixl_capi_create_xfer_req(
        agent: nixl_capi_agent_t, operation: nixl_capi_xfer_op_t, local: nixl_capi_xfer_dlist_t,
        remote: nixl_capi_xfer_dlist_t, name: *const c_char, result: *mut nixl_capi_xfer_req_t,
        _options: nixl_capi_opt_args_t,
    ) {
        let sides = [local, remote].map(|list| &*list.cast::<List>());
        let writes = operation == NIXL_CAPI_XFER_OP_WRITE;
        match on(agent, |network, id| network.request(id, writes, sides, CStr::from_ptr(name))) {
            Some(request) => give(result, handle(request)),
            None => NIXL_CAPI_ERROR_NOT_FOUND,
        }
    }
    fn nixl_capi_post_xfer_req(
        agent: nixl_capi_agent_t, request: nixl_capi_xfer_req_t, _options: nixl_capi_opt_args_t,
    ) {
        let request = &mut *request.cast::<Request>();
        request.status = on(agent, |network, id| network.run(id, request, Network::post));
        request.status
    }
    fn nixl_capi_get_xfer_status(agent: nixl_capi_agent_t, request: nixl_capi_xfer_req_t) {
        let request = &mut *request.cast::<Request>();
        if request.status == NIXL_CAPI_IN_PROG {
            request.status = on(agent, |network, id| network.run(id, request, |it, id, request| it.status(id, request)));
        }
        request.status
    }
    // It stops nothing.
    fn nixl_capi_release_xfer_req(agent: nixl_capi_agent_t, request: nixl_capi_xfer_req_t) {
        let request = &mut *request.cast::<Request>();
        request.is_released = true;
        on(agent, |network, id| {
            network.agents[id].requests -= 1;
            request.end.inspect(|&end| network.end(end).requests -= 1);
        });
        OK
    }
    fn nixl_capi_destroy_xfer_req(request: nixl_capi_xfer_req_t) {
        assert!((*request.cast::<Request>()).is_released, "a request was destroyed unreleased");
        destroy::<Request>(request)
    }
}
