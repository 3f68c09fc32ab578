//! Making and closing connections, and the check that none ends without a reason.

use fake_ucx::control::client_worker;
use sim::clock::now;

use super::jobs::{Role, describe};
use super::world::{World, pick};
use crate::{Connect, Endpoint, Error};

/// One side of a connection.
pub struct Link {
    pub process: usize,
    pub peer: usize,
    /// Absent once its process has dropped it.
    pub endpoint: Option<Endpoint>,
    /// Its process has been told that it has ended.
    pub is_lost: bool,
}

impl Link {
    pub fn is_open(&self) -> bool {
        (self.endpoint.as_ref()).is_some_and(|endpoint| endpoint.error().is_none())
    }
}

impl World {
    /// A link of the process, which now and then is one that has ended.
    pub fn any_link(&self, process: usize) -> Option<(usize, Endpoint)> {
        let may_be_lost = sim::one_in(16);
        let link = pick(&self.links, |it| {
            it.process == process && it.endpoint.is_some() && (may_be_lost || !it.is_lost)
        })?;
        Some((link, self.links[link].endpoint.clone()?))
    }

    pub fn connect(&mut self, process: usize) {
        let is_usable = |it: &&Link| it.process == process && it.endpoint.is_some() && !it.is_lost;
        let has_enough = self.links.iter().filter(is_usable).count() >= 3;
        let Some(peer) = self.any_peer(process).filter(|_| !has_enough) else {
            return;
        };
        let (worker, remote) = (self.processes[process].worker(), &self.processes[peer]);
        sim::trace!("process {process}: wants process {peer}");
        match fastrand::bool() {
            true => self.open(process, peer, "a connect", worker.connect(remote.socket)),
            false => {
                let connect = worker.connect_to(&remote.address);
                self.open(process, peer, "a connect by address", connect)
            }
        }
    }

    /// Waits for the listener's next request.
    pub fn accept(&mut self, process: usize) {
        let Some(listener) = &self.processes[process].listener else {
            return;
        };
        let (label, accept) = (("listening", Role::Accept), listener.accept());
        self.spawn(process, label, accept, move |world, incoming| {
            let Ok(incoming) = incoming else { return };
            let peer = client_worker(incoming.peer_addr());
            if world.is_troubled(process, peer) && sim::one_in(8) {
                sim::fault("rejected connection");
                incoming.reject();
            } else {
                world.open(process, peer, "an accept", incoming.accept());
            }
            world.accept(process);
        });
    }

    fn open(&mut self, process: usize, peer: usize, name: &'static str, connect: Connect) {
        let label = (name, Role::Connect(peer));
        self.start(process, label, connect, move |world, endpoint| {
            let endpoint = match endpoint {
                Ok(endpoint) => endpoint,
                Err(error) => return world.excuse(process, peer, &error),
            };
            sim::count("connection opened");
            let (link, lost) = (world.links.len(), endpoint.lost());
            sim::trace!("  link {link} is from process {process} to {peer}");
            world.links.push(Link {
                process,
                peer,
                endpoint: Some(endpoint),
                is_lost: false,
            });
            let label = ("watching a connection", Role::Watch);
            world.spawn(process, label, lost, move |world, error| {
                sim::trace!("  link {link} has ended");
                world.links[link].is_lost = true;
                world.excuse(process, peer, &error);
            });
        });
    }

    /// Fails the seed unless a connection between these two had a reason to end.
    fn excuse(&mut self, process: usize, peer: usize, error: &Error) {
        assert!(
            self.is_troubled(process, peer),
            "process {process} has lost process {peer}, which was never silent for long: {}",
            describe(error)
        );
        self.failed(error);
    }

    pub fn close(&mut self, process: usize) {
        let Some((link, endpoint)) = self.any_link(process) else {
            return;
        };
        sim::trace!("process {process}: closes link {link}");
        self.trouble(process, self.links[link].peer);
        let label = ("a close", Role::Other);
        self.start(process, label, endpoint.close(), |world, result| match result {
            Ok(()) => sim::count("close succeeded"),
            Err(error) => world.failed(&error),
        });
    }

    pub fn flush(&mut self, process: usize) {
        let Some((link, endpoint)) = self.any_link(process) else {
            return;
        };
        let (label, began) = (("a flush", Role::Other), now());
        self.start(process, label, endpoint.flush(), move |world, result| {
            if result.is_ok() {
                world.check_flushed(link, began);
            }
            world.flushed(result);
        });
    }

    pub fn flush_worker(&mut self, process: usize) {
        let flush = self.processes[process].worker().flush();
        self.spawn(process, ("a flush of all", Role::Other), flush, Self::flushed);
    }

    fn flushed(&mut self, result: crate::Result<()>) {
        match result {
            Ok(()) => sim::count("flush succeeded"),
            Err(error) => self.failed(&error),
        }
    }
}
