//! Hands each control message to the part of the engine that it is for.

use memory::Result;

use super::paths::PeerRequest;
use super::slab::Id;
use super::state::State;
use crate::wire::{Control, Hello, Refusal, SegmentList};

impl State {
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
            Control::Revoke { key } => self.withdraw_key(id, Id(key), Refusal::Stale),
            Control::Waive { holder } => self.grants.waive(id, Id(holder), false),
            Control::Release { holder } => {
                self.grants.waive(id, Id(holder), true);
                self.keep_driving();
            }
            Control::Read {
                ticket,
                holder,
                offset,
            } => {
                let request = PeerRequest::new(id, ticket, holder);
                self.serve_read(request, offset, SegmentList::parse(data)?)
            }
            Control::Write {
                ticket,
                holder,
                total,
                last,
                segments,
            } => {
                let request = PeerRequest::new(id, ticket, holder);
                self.serve_write(request, total, last, segments, data)
            }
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
