//! Sends and takes the messages with which workers manage their connections and keys.

use memory::Result;

use super::operations::Scope;
use super::records::Phase;
use super::slab::Id;
use super::state::{Claim, Operation, State, Step};
use crate::native::Local;
use crate::wire::{CONTROL_ID, Control, Hello, SegmentList};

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
        if connection.plain || connection.phase >= Phase::Ended {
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
                    false => self.schedule(operation),
                }
            }
            // The peer would wait for the message for ever.
            Err(error) => drop(self.fail_connection(id, error)),
        }
    }

    /// An error ends the connection.
    pub fn take_control(
        &mut self,
        source: Option<Id>,
        identity: Option<usize>,
        header: &[u8],
        data: &[u8],
    ) -> Result<()> {
        let control = Control::parse(header)?;
        let Some(id) = source else {
            return match (control, identity) {
                (Control::Hello, Some(identity)) => {
                    self.take_unpaired_hello(identity, Hello::from_bytes(data)?)
                }
                (Control::Goodbye { .. }, Some(identity)) => {
                    self.take_unpaired_goodbye(identity);
                    Ok(())
                }
                _ => Ok(()),
            };
        };
        if self.connections[id].plain {
            return Ok(());
        }
        match control {
            Control::Hello => self.take_hello(id, &Hello::from_bytes(data)?)?,
            Control::Goodbye { drained } => self.take_goodbye(id, drained),
            Control::Ping => self.send_control(id, Control::Pong, &[]),
            // Answering it would never end.
            Control::Pong => self.connections[id].receiving = false,
            Control::Optional(_) => {}
            Control::Service(service) => self.take_service(id, service, data)?,
            Control::Credit { bytes } => self.take_credit(id, bytes),
            Control::Import { key, export } => self.take_import(id, key, export),
            Control::Grant { key, holder } => self.take_grant(id, Id(key), holder, data)?,
            Control::Deny { key, refusal } => self.withdraw_key(id, Id(key), refusal),
            Control::Revoke { key } => self.take_revocation(id, Id(key)),
            Control::Waive { holder } => self.take_waiver(id, Id(holder), false),
            Control::Release { holder } => self.take_waiver(id, Id(holder), true),
            Control::Read {
                ticket,
                holder,
                offset,
            } => self.serve_read(id, ticket, Id(holder), offset, SegmentList::parse(data)?),
            Control::Write {
                ticket,
                holder,
                total,
                last,
                segments,
            } => self.serve_write(id, (ticket, total, last), Id(holder), segments, data),
            Control::Data {
                ticket,
                offset,
                whole,
            } => self.take_data(id, Id(ticket), offset, whole, data)?,
            Control::Done {
                ticket,
                bytes,
                refusal,
            } => self.take_done(id, Id(ticket), bytes, refusal),
        }
        Ok(())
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
        state.end_soon(me);
    }
}
