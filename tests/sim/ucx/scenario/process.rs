//! One simulated process: its worker, its handles and its tasks.

use std::net::SocketAddr;
use std::time::Duration;

use super::buffers::LocalPool;
use super::driver::Driver;
use super::jobs::Job;
use super::exports::Key;
use super::world::{World, one_of};
use crate::{Address, Context, Listener, Registration, Worker};

pub const HEARTBEAT: Duration = Duration::from_millis(20);
pub const SILENCE: Duration = Duration::from_millis(200);
pub const DRAIN: Duration = Duration::from_millis(100);

pub struct Process {
    pub id: usize,
    /// Absent once the process has begun to stop.
    pub worker: Option<Worker>,
    pub driver: Option<Driver>,
    pub address: Address,
    pub socket: SocketAddr,
    pub listener: Option<Listener>,
    pub pool: LocalPool,
    pub registration: Option<Registration>,
    pub keys: Vec<Key>,
    pub jobs: Vec<Job>,
    pub frozen_until: Duration,
    pub is_dead: bool,
}

impl Process {
    /// The most that one seed starts.
    pub const MOST: usize = 7;

    pub fn is_up(&self) -> bool {
        self.worker.is_some()
    }

    pub fn worker(&self) -> &Worker {
        self.worker.as_ref().expect("the process is up")
    }

    pub fn step_driver(&mut self) {
        if !self.driver.as_mut().is_some_and(Driver::step) {
            sim::trace!("process {}: the driver has ended", self.id);
            self.driver = None;
        }
    }
}

pub fn new_context() -> Context {
    // SAFETY: the simulated library emulates puts and gets without aborting the owner.
    unsafe { Context::builder().allow_unguarded() }.build().unwrap()
}

impl World {
    pub fn start_process(&mut self) {
        let id = self.processes.len();
        let context = self.context.clone().unwrap_or_else(new_context);
        let (busy_poll, queue) = (sim::one_in(6), one_of([1 << 10, 16 << 10, 16 << 20]));
        sim::trace!("process {id} starts, with busy_poll {busy_poll} and a queue of {queue}");
        let worker = (context.worker())
            .heartbeat(HEARTBEAT, SILENCE)
            .drain_timeout(DRAIN)
            .spin(Duration::from_micros(one_of([0, 0, 20])))
            .busy_poll(busy_poll)
            .receive_queue(queue)
            .build()
            .unwrap();
        let socket = ([127, 0, 0, 1], 1000 + id as u16).into();
        let pool = LocalPool::new(self.shape);
        self.processes.push(Process {
            id,
            driver: Some(Driver::new(id)),
            address: worker.address().unwrap(),
            socket,
            listener: Some(worker.listen(socket).unwrap()),
            registration: Some(worker.register(pool.pool()).unwrap()),
            pool,
            worker: Some(worker),
            keys: Vec::new(),
            jobs: Vec::new(),
            frozen_until: Duration::ZERO,
            is_dead: false,
        });
        self.accept(id);
    }
}
