//! Questions to storage backends. NIXL blocks for the answers, so each batch gets a thread.

use std::collections::{BTreeMap, VecDeque};
use std::{thread, vec};

use memory::{Error, ErrorKind, Result};

use super::Engine;
use super::connection::earlier;
use crate::completions::{Ticket, Value};
use crate::connection_info::shut_down;
use crate::info::MemoryKind;
use crate::native::Answer;
use crate::queues::Command;

/// The names in one native call, which nothing can stop.
const BATCH: usize = 64;
const MAX_THREADS: usize = 8;
const MAX_WAITING: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Queries {
    /// They take turns, a batch at a time.
    waiting: VecDeque<Query>,
    /// One for each thread. It is `None` once the caller has had an error.
    running: BTreeMap<u64, Option<Query>>,
}

struct Query {
    ticket: Ticket,
    kind: MemoryKind,
    names: vec::IntoIter<Vec<u8>>,
    answers: Vec<Answer>,
}

impl Queries {
    pub(super) fn are_running(&self) -> bool {
        !self.running.is_empty()
    }
}

impl Engine {
    pub(super) fn start_query(&mut self, ticket: Ticket, kind: MemoryKind, names: Vec<Vec<u8>>) {
        if self.queries.waiting.len() >= MAX_WAITING {
            let text = format!("{MAX_WAITING} queries are waiting for storage: await some first");
            let error = Error::new(ErrorKind::LimitReached, text);
            return self.cx.complete(ticket, Err(error), Value::None);
        }
        self.queries.waiting.push_back(Query {
            ticket,
            kind,
            answers: Vec::with_capacity(names.len()),
            names: names.into_iter(),
        });
        self.run_queries();
    }

    pub(super) fn on_answers(&mut self, batch: u64, answers: Result<Vec<Answer>>) {
        if let Some(Some(mut query)) = self.queries.running.remove(&batch) {
            match answers.map(|answers| query.answers.extend(answers)) {
                Ok(()) if query.names.len() > 0 => self.queries.waiting.push_back(query),
                result => self.finish_query(query, result),
            }
        }
        self.run_queries();
    }

    pub(super) fn tick_queries(&mut self) {
        let (cx, due) = (&mut self.cx, &mut self.due);
        let mut has_ended = |query: &Query, is_closed: bool| {
            *due = earlier(*due, cx.expire(query.ticket, None, "query"));
            let has_ended = is_closed || cx.calls.is_given_up(query.ticket);
            if has_ended {
                let error = cx.calls.error(query.ticket).cloned();
                let error = error.unwrap_or_else(shut_down);
                cx.complete(query.ticket, Err(error), Value::None);
            }
            has_ended
        };
        let is_closed = self.stopping.is_some();
        (self.queries.waiting).retain(|query| !has_ended(query, is_closed));
        for query in self.queries.running.values_mut() {
            query.take_if(|query| has_ended(query, false));
        }
    }

    fn run_queries(&mut self) {
        while self.queries.running.len() < MAX_THREADS
            && let Some(mut query) = self.queries.waiting.pop_front()
        {
            match self.start_batch(&mut query) {
                Ok(Some(batch)) => _ = self.queries.running.insert(batch, Some(query)),
                result => self.finish_query(query, result.map(drop)),
            }
        }
    }

    /// Returns the batch's number, unless there is nothing to ask.
    fn start_batch(&mut self, query: &mut Query) -> Result<Option<u64>> {
        let (native, kind) = (self.query(query.kind)?, query.kind);
        if query.names.len() == 0 {
            return Ok(None);
        }
        let names = Vec::from_iter(query.names.by_ref().take(BATCH));
        let (batch, queues) = (self.cx.next_id(), self.cx.queues.clone());
        let ask = move || drop(queues.push(Command::Answers(batch, native.run(kind, &names))));
        let spawned = thread::Builder::new().name("nixl-query".into()).spawn(ask);
        spawned.map_err(|error| Error::io("could not start a thread for the query", error))?;
        Ok(Some(batch))
    }

    fn finish_query(&mut self, query: Query, result: Result<()>) {
        let answers = Value::Handle(Box::new(query.answers));
        self.cx.complete(query.ticket, result, answers);
    }
}
