//! Sends the messages with which workers manage their connections and keys.

use memory::Result;

use super::slab::Id;
use super::state::{Operation, State, Step};
use super::table::{Claim, Scope};
use crate::native::Local;
use crate::wire::{CONTROL_ID, Control};

#[derive(Default)]
struct Outgoing {
    connection: Id,
    header: Vec<u8>,
    data: Vec<u8>,
    unsent: bool,
}

impl State {
    /// Sends a control message in order with the others, unless the connection has ended.
    pub fn send_control(&mut self, id: Id, control: Control<'_>, data: &[u8]) {
        let Some(connection) = self.connections.get_mut(id) else {
            return;
        };
        if connection.plain || connection.life.has_ended() {
            return;
        }
        let first = connection.unsent == 0 && self.native.is_some();
        let prepare = |outgoing: &mut Outgoing| {
            outgoing.connection = id;
            outgoing.unsent = true;
            control.write(&mut outgoing.header);
            outgoing.data.clear();
            outgoing.data.extend_from_slice(data);
        };
        match self.insert(Scope::work(id), Claim::Internal, &mut None, prepare) {
            Ok(operation) => {
                self.connections[id].unsent += 1;
                match first {
                    true => self.step(operation),
                    false => self.operations.schedule(operation),
                }
            }
            // The peer would wait for the message for ever.
            Err(error) => drop(self.fail_connection(id, error)),
        }
    }
}

impl Operation for Outgoing {
    fn advance(&mut self, state: &mut State, me: Id) -> Result<Step> {
        self.unsent = false;
        state.connections[self.connection].unsent -= 1;
        state.post(me, |post| {
            let (id, data) = ((CONTROL_ID, true), Local::bytes(&self.data));
            // SAFETY: both vectors stay as they are until the operation has settled.
            let posted = unsafe {
                post.worker
                    .send(post.endpoint, post.token, id, &self.header, data)
            };
            post.track(posted)
        })?;
        Ok(Step::Done)
    }

    fn abort(&mut self, state: &mut State, me: Id) {
        state.connections[self.connection].unsent -= usize::from(self.unsent);
        state.fail_its_connection(me);
    }
}
