//! Sends messages to a peer, as NIXL's notifications.

use super::RemoteAgent;
use crate::engine::context::Context;
use crate::format::control::{End, Frame, Message};

impl RemoteAgent {
    pub(in crate::engine) fn send(&mut self, cx: &mut Context, message: Message<'_>) {
        self.send_for(cx, (self.connection.id, self.session), message);
    }

    /// Sends a message of the connection with these sessions, ours and the peer's.
    pub(in crate::engine) fn send_for(
        &mut self,
        cx: &mut Context,
        sessions: (u64, Option<u64>),
        message: Message<'_>,
    ) {
        let (Some(network), Some(incarnation)) = (&cx.network, self.connection.incarnation) else {
            return;
        };
        // What a failed endpoint of the pool had sent could land after a `Done` or a goodbye.
        if self.is_severed() || self.exited || self.blind || self.pooled.has_failed() {
            return;
        }
        let end = |incarnation, session| End {
            incarnation,
            session,
        };
        let from = end(network.metadata.incarnation(), sessions.0);
        let to = end(incarnation, sessions.1.unwrap_or_default());
        Frame { from, to, message }.write(&mut cx.frame);
        let sent = cx.native.notify(&self.connection.alias, &cx.frame);
        self.record_send(cx, sent.is_ok());
    }

    /// Sends a user's bytes as they are, to a plain NIXL agent.
    pub(in crate::engine) fn send_plain(&mut self, cx: &mut Context, bytes: &[u8]) {
        let sent = cx.native.notify(&self.connection.alias, bytes);
        self.record_send(cx, sent.is_ok());
    }

    fn record_send(&mut self, cx: &mut Context, sent: bool) {
        if !sent {
            self.faulty = true;
            cx.dirty = true;
        }
    }
}
