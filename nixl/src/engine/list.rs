//! The runs of a range list, as one transfer.
//!
//! They share a ticket, and with it a deadline, a first error, a notification and an outcome.

use memory::Result;

use super::Engine;
use crate::completions::Ticket;
use crate::queues::ListRun;

impl Engine {
    /// Starts every run, or none.
    pub(super) fn start_list(&mut self, ticket: Ticket, runs: Vec<ListRun>) {
        if let Err(error) = self.admit_list(&runs) {
            return self.cx.refuse(ticket, error, ListRun::bundle(runs));
        }
        let cx = &mut self.cx;
        let bytes = runs.iter().map(|run| run.order.remote.len());
        (cx.calls).open_list(ticket, runs.len(), bytes.fold(0, usize::saturating_add));
        for ListRun { order, .. } in runs {
            let conn = self.connections.get_mut(&order.key.connection.id);
            match cx.calls.error(ticket).cloned() {
                Some(error) => cx.refuse(ticket, error, order.buffer),
                None => conn.expect("it was admitted").start(cx, ticket, order),
            }
        }
    }

    fn admit_list(&mut self, runs: &[ListRun]) -> Result<()> {
        runs.iter().try_for_each(|ListRun { index, order }| {
            let admitted = match self.connections.get(&order.key.connection.id) {
                Some(conn) => conn.admit_run(&mut self.cx, order, runs.len()),
                None => Err(order.ended()),
            };
            admitted.map_err(ListRun::blame(*index))
        })
    }
}
