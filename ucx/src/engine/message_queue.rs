//! The queues in which active messages and their receivers meet.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use memory::{Error, ErrorKind, Result};

use super::slab::{Id, Map};
use crate::native::{Rendezvous, TagInfo, TagMessage};
use crate::wire::header_tag;

/// An active message's id, or [`TAGGED`].
pub(crate) type Channel = u32;
/// What stands for the id of a tagged message, whose header holds the tag.
pub(crate) const TAGGED: Channel = 1 << 16;

/// What a queued message costs beyond its bytes.
const OVERHEAD: usize = 128;
/// UCX does not say whether it holds a plain peer's tagged data. By default it holds no more.
const LARGEST_EAGER: usize = 256 << 10;
/// Any more, and moving a message would take a call to `memcpy`.
pub(crate) const INLINE: usize = 30;
const SPARES: usize = 64;
const SPARE_BYTES: usize = 256 << 10;

const BLANK: QueuedMessage = QueuedMessage {
    message: Received {
        id: 0,
        charged: false,
        number: 0,
        source: None,
        header: Payload::Inline(0, [0; INLINE]),
        data: Payload::Inline(0, [0; INLINE]),
        len: 0,
    },
    remote: None,
};

/// Received bytes. A few need no allocation.
pub(crate) enum Payload {
    Inline(u8, [u8; INLINE]),
    Heap(Vec<u8>),
}

/// A message that has arrived, though a rendezvous' data has not.
pub(crate) struct QueuedMessage {
    pub message: Received,
    pub remote: Option<Remote>,
}

/// Data that must be fetched or declined before the worker goes.
pub(crate) enum Remote {
    Rendezvous(Rendezvous),
    /// That of a plain peer's tagged message.
    Tagged(TagMessage),
}

/// A message that a failed receive will give back once its data has come.
pub(crate) struct Return {
    pub receiver: Id,
    pub source: Option<Id>,
    pub id: Channel,
    pub tag: Option<u64>,
    pub number: u64,
}

#[derive(Default)]
pub(crate) struct Received {
    pub id: Channel,
    /// It counts against its sender's share of the queue.
    pub charged: bool,
    /// Its place in the order of arrival.
    pub number: u64,
    pub source: Option<Id>,
    pub header: Payload,
    /// Empty if the data went into the receiver's buffer.
    pub data: Payload,
    pub len: usize,
}

/// The receive that waits outside the table: see `fast_receive`.
pub(crate) struct FastReceive {
    /// The id that it has if it is promoted.
    pub operation: Id,
    pub wanted: Option<Id>,
    pub id: Channel,
    pub message: Option<Received>,
}

#[derive(Default)]
pub(crate) struct MessageQueue {
    messages: Queues,
    /// For each id, the senders that may have messages, in the order that they are served.
    senders: Map<Channel, VecDeque<Option<Id>>>,
    /// By the sender wanted, or `None` for any, and message id.
    receivers: Map<Key, VecDeque<Id>>,
    /// How many receivers there are.
    waiting: usize,
    pub fast_receive: Option<FastReceive>,
    spare: Vec<Vec<u8>>,
    /// The cost of the messages that belong to no connection.
    pub stray: usize,
    /// Such a message was dropped, and no receiver has been told.
    pub overflowed: bool,
    /// Data to decline once progress has returned.
    pub unwanted: Vec<Remote>,
    arrivals: u64,
    pub returns: Vec<Return>,
    /// The receives whose data is slow to come or has no connection, and when each began.
    pub fetches: Vec<(Id, Instant)>,
}

/// A sender and a message id.
type Key = (Option<Id>, Channel);

/// A map that finds the queue last used without hashing.
#[derive(Default)]
struct Queues {
    places: Map<Key, usize>,
    queues: Vec<Queue>,
    unused: Vec<usize>,
    last: Option<(Key, usize)>,
}

#[derive(Default)]
struct Queue {
    messages: VecDeque<QueuedMessage>,
    listed: bool,
}

impl Default for Payload {
    #[inline]
    fn default() -> Self {
        Self::Inline(0, [0; INLINE])
    }
}

impl Payload {
    #[inline]
    pub fn as_slice(&self) -> &[u8] {
        match self {
            Self::Inline(len, bytes) => &bytes[..usize::from(*len)],
            Self::Heap(bytes) => bytes,
        }
    }

    /// Fills a new payload with at most `INLINE` bytes.
    #[inline(always)]
    fn fill(&mut self, bytes: &[u8]) {
        if let (Self::Inline(len, inline), false) = (self, bytes.is_empty()) {
            inline[..bytes.len()].copy_from_slice(bytes);
            *len = bytes.len() as u8;
        }
    }

    pub fn into_vec(self) -> Vec<u8> {
        match self {
            Self::Heap(bytes) => bytes,
            inline => inline.as_slice().to_vec(),
        }
    }
}

impl Received {
    /// Makes a blank message the next of the `arrivals`. That is done in its place, since moving
    /// what has just been written in small pieces stalls the processor.
    #[inline(always)]
    fn fill(&mut self, arrivals: &mut u64, from: Id, id: Channel, header: &[u8], data: &[u8]) {
        *arrivals += 1;
        (self.id, self.number, self.source, self.len) = (id, *arrivals, Some(from), data.len());
        self.header.fill(header);
        self.data.fill(data);
    }

    pub fn without_data(&self) -> Self {
        Self {
            header: Payload::Heap(self.header.as_slice().to_vec()),
            data: Payload::default(),
            ..*self
        }
    }

    #[inline]
    pub fn tag(&self) -> u64 {
        header_tag(self.header.as_slice()).expect("it is tagged")
    }

    #[inline]
    pub fn label(&self) -> TagInfo {
        let (tag, len) = (self.tag(), self.len);
        TagInfo { tag, len }
    }
}

impl QueuedMessage {
    /// What it takes of the queue.
    #[inline]
    pub fn cost(&self) -> usize {
        let len = self.message.len;
        let held = match self.remote {
            None => len,
            Some(Remote::Tagged(_)) if len <= LARGEST_EAGER => len,
            Some(_) => 0,
        };
        cost(self.message.header.as_slice().len(), held)
    }
}

impl From<Received> for QueuedMessage {
    fn from(message: Received) -> Self {
        let remote = None;
        Self { message, remote }
    }
}

/// What a message takes of its sender's credit.
#[inline]
pub(crate) fn cost(header: usize, data: usize) -> usize {
    data.saturating_add(header + OVERHEAD)
}

/// Makes room for a message whose size the peer chose.
pub(crate) fn reserve(bytes: &mut Vec<u8>, len: usize) -> Result<()> {
    bytes.try_reserve_exact(len).map_err(|_| {
        let text = format!("cannot allocate {len} bytes for a message");
        Error::new(ErrorKind::OutOfMemory, text)
    })
}

/// Whether an earlier message is yet to be given back to a queue.
#[inline(always)]
fn awaits(returns: &[Return], key: Key) -> bool {
    returns.iter().any(|each| (each.source, each.id) == key)
}

impl Queues {
    #[inline(always)]
    fn place(&mut self, key: Key) -> Option<usize> {
        match self.last {
            Some((last, place)) if last == key => Some(place),
            _ => self.look_up(key),
        }
    }

    fn look_up(&mut self, key: Key) -> Option<usize> {
        let place = *self.places.get(&key)?;
        self.last = Some((key, place));
        Some(place)
    }

    #[inline(always)]
    fn get(&mut self, key: Key) -> Option<&mut Queue> {
        self.place(key).map(|place| &mut self.queues[place])
    }

    #[inline(always)]
    fn get_or_add(&mut self, key: Key) -> &mut Queue {
        let place = self.place(key).unwrap_or_else(|| self.add(key));
        &mut self.queues[place]
    }

    #[cold]
    fn add(&mut self, key: Key) -> usize {
        let place = self.unused.pop().unwrap_or_else(|| {
            self.queues.push(Queue::default());
            self.queues.len() - 1
        });
        self.places.insert(key, place);
        place
    }

    /// Removes a sender's queues, and returns their messages.
    fn remove(&mut self, source: Option<Id>) -> Vec<QueuedMessage> {
        self.last = None;
        let places = self.places.extract_if(|key, _| key.0 == source);
        let messages = places.flat_map(|(_, place)| {
            self.unused.push(place);
            std::mem::take(&mut self.queues[place]).messages
        });
        messages.collect()
    }
}

impl MessageQueue {
    /// The next message to arrive, with no header or data yet.
    #[inline(always)]
    pub fn announce(&mut self, id: Channel, source: Option<Id>, len: usize) -> Received {
        self.arrivals += 1;
        Received {
            id,
            number: self.arrivals,
            source,
            len,
            ..Received::default()
        }
    }

    /// The number that the next message to arrive will have.
    #[inline]
    pub fn next_number(&self) -> u64 {
        self.arrivals + 1
    }

    /// Fills an empty payload.
    #[inline]
    pub fn store(&mut self, bytes: &[u8], payload: &mut Payload) -> Result<()> {
        match bytes.len() {
            ..=INLINE => payload.fill(bytes),
            _ => *payload = self.store_on_heap(bytes)?,
        }
        Ok(())
    }

    fn store_on_heap(&mut self, bytes: &[u8]) -> Result<Payload> {
        // A small message must not pin a large allocation, which the queue would not count.
        let fitting = |spare: &Vec<u8>| spare.capacity() <= bytes.len() * 2;
        let mut heap = self.spare.pop().filter(fitting).unwrap_or_default();
        reserve(&mut heap, bytes.len())?;
        heap.extend_from_slice(bytes);
        Ok(Payload::Heap(heap))
    }

    pub fn recycle(&mut self, payload: Payload) {
        if let Payload::Heap(mut bytes) = payload
            && self.spare.len() < SPARES
            && bytes.capacity() <= SPARE_BYTES
        {
            bytes.clear();
            self.spare.push(bytes);
        }
    }

    /// Queues a message, before all that came later if it has been `returned`.
    #[inline(always)]
    pub fn push(&mut self, queued: QueuedMessage, returned: bool) {
        let Received { id, source, .. } = queued.message;
        let queue = self.messages.get_or_add((source, id));
        let is_later = |other: &QueuedMessage| other.message.number > queued.message.number;
        match returned.then(|| queue.messages.iter().position(is_later)) {
            Some(Some(place)) => queue.messages.insert(place, queued),
            _ => queue.messages.push_back(queued),
        }
        if !std::mem::replace(&mut queue.listed, true) {
            self.senders.entry(id).or_default().push_back(source);
        }
    }

    /// Queues a message whose parts have at most `INLINE` bytes, and which has been charged.
    #[inline(always)]
    pub fn push_short(&mut self, from: Id, id: Channel, header: &[u8], data: &[u8]) {
        let queue = self.messages.get_or_add((Some(from), id));
        queue.messages.push_back(BLANK);
        if let Some(QueuedMessage { message, .. }) = queue.messages.back_mut() {
            message.fill(&mut self.arrivals, from, id, header, data);
            message.charged = true;
        }
        if !queue.listed {
            self.list(Some(from), id);
        }
    }

    /// Gives such a message to the fast receive, which waits for it.
    #[inline(always)]
    pub fn complete_fast_receive(&mut self, from: Id, id: Channel, header: &[u8], data: &[u8]) {
        let fast_receive = self.fast_receive.as_mut().expect("it waits");
        let message = fast_receive.message.insert(BLANK.message);
        message.fill(&mut self.arrivals, from, id, header, data);
    }

    /// Gives a sender whose messages were held back its turn again.
    pub fn list(&mut self, source: Option<Id>, id: Channel) {
        if let Some(queue) = self.messages.get((source, id))
            && !std::mem::replace(&mut queue.listed, true)
        {
            self.senders.entry(id).or_default().push_back(source);
        }
    }

    /// The next message from `wanted`, or from each sender in turn.
    #[inline]
    pub fn pop(&mut self, wanted: Option<Id>, id: Channel) -> Option<QueuedMessage> {
        let (place, _) = self.next(wanted, id, false)?;
        Some(self.take(place))
    }

    /// The first message of the queue at `place`.
    #[inline(always)]
    pub fn take(&mut self, place: usize) -> QueuedMessage {
        let messages = &mut self.messages.queues[place].messages;
        messages.pop_front().expect("it has been found")
    }

    /// That message and its queue's place, from which the caller must take it. With `is_whole`
    /// there is none if its data is still with its sender.
    #[inline(always)]
    pub fn next(
        &mut self,
        wanted: Option<Id>,
        id: Channel,
        is_whole: bool,
    ) -> Option<(usize, &mut QueuedMessage)> {
        let place = match wanted {
            Some(_) if awaits(&self.returns, (wanted, id)) => return None,
            Some(_) => self.messages.place((wanted, id))?,
            None => self.next_of_any(id, is_whole)?,
        };
        let first = self.messages.queues[place].messages.front_mut()?;
        (first.remote.is_none() || !is_whole).then_some((place, first))
    }

    fn next_of_any(&mut self, id: Channel, is_whole: bool) -> Option<usize> {
        let senders = self.senders.get_mut(&id)?;
        loop {
            let key = (*senders.front()?, id);
            let Some(place) = self.messages.place(key) else {
                senders.pop_front();
                continue;
            };
            let Queue { messages, listed } = &mut self.messages.queues[place];
            let first = messages.front().filter(|_| !awaits(&self.returns, key));
            if is_whole && first.is_some_and(|it| it.remote.is_some()) {
                return None;
            }
            *listed = first.is_some() && messages.len() > 1;
            if !*listed {
                senders.pop_front();
            } else if senders.len() > 1 {
                senders.rotate_left(1);
            }
            if first.is_some() {
                return Some(place);
            }
        }
    }

    /// Whether a message of no connection can be taken.
    pub fn has_unnamed(&mut self, id: Channel) -> bool {
        let queue = self.messages.get((None, id));
        queue.is_some_and(|it| !it.messages.is_empty()) && !awaits(&self.returns, (None, id))
    }

    /// The next message of no connection, if it has one of these numbers.
    pub fn pop_unnamed(&mut self, id: Channel, numbers: &Range<u64>) -> Option<QueuedMessage> {
        let messages = &mut self.messages.get((None, id))?.messages;
        let is_in_range = numbers.contains(&messages.front()?.message.number);
        is_in_range.then(|| messages.pop_front())?
    }

    /// Undoes the latest [`pop`](Self::pop), so that the message's sender keeps its turn.
    pub fn unpop(&mut self, wanted: Option<Id>, queued: QueuedMessage) {
        let id = queued.message.id;
        self.push(queued, true);
        if let (None, Some(senders)) = (wanted, self.senders.get_mut(&id)) {
            senders.rotate_right(1);
        }
    }

    /// Whether [`pop`](Self::pop) may find a message.
    #[inline]
    pub fn has_messages(&mut self, wanted: Option<Id>, id: Channel) -> bool {
        match wanted {
            Some(_) => {
                (self.messages.get((wanted, id))).is_some_and(|each| !each.messages.is_empty())
            }
            None => self.senders.get(&id).is_some_and(|list| !list.is_empty()),
        }
    }

    #[inline]
    pub fn wait(&mut self, wanted: Option<Id>, id: Channel, receiver: Id) {
        self.waiting += 1;
        self.receivers
            .entry((wanted, id))
            .or_default()
            .push_back(receiver);
    }

    #[inline]
    pub fn stop_waiting(&mut self, wanted: Option<Id>, id: Channel, receiver: Id) {
        if let Some(receivers) = self.receivers.get_mut(&(wanted, id))
            && let Some(position) = receivers.iter().position(|&other| other == receiver)
        {
            receivers.remove(position);
            self.waiting -= 1;
        }
    }

    /// The receiver that is next for such a message. One that names the sender comes first.
    #[inline]
    pub fn receiver(&self, source: Option<Id>, id: Channel) -> Option<Id> {
        self.first(source, id).or_else(|| self.first(None, id))
    }

    /// Whether a receiver in the table waits for just this.
    #[inline]
    pub fn is_awaited(&self, wanted: Option<Id>, id: Channel) -> bool {
        self.first(wanted, id).is_some()
    }

    /// Whether a receiver has ever waited for `id` from any sender.
    pub fn was_awaited_by_worker(&self, id: Channel) -> bool {
        self.receivers.contains_key(&(None, id))
    }

    /// The senders from which a receiver waits for `id`.
    pub fn awaited_senders(&self, id: Channel) -> impl Iterator<Item = Id> {
        let queues = self.receivers.iter().take_while(|_| self.waiting > 0);
        queues.filter_map(move |(key, queue)| key.0.filter(|_| key.1 == id && !queue.is_empty()))
    }

    #[inline]
    fn first(&self, wanted: Option<Id>, id: Channel) -> Option<Id> {
        if self.waiting == 0 {
            return None;
        }
        self.receivers.get(&(wanted, id))?.front().copied()
    }

    /// Takes out the messages from `source` whose data is still with it.
    pub fn remove_rendezvous(&mut self, source: Option<Id>) -> Vec<QueuedMessage> {
        let (Queues { places, queues, .. }, mut removed) = (&mut self.messages, Vec::new());
        for (_, &place) in places.iter().filter(|(key, _)| key.0 == source) {
            for queued in std::mem::take(&mut queues[place].messages) {
                match queued.remote {
                    Some(_) => removed.push(queued),
                    None => queues[place].messages.push_back(queued),
                }
            }
        }
        removed
    }

    /// Takes out the messages from `source` with this id that came after message `number`.
    pub fn remove_after(&mut self, source: Id, id: Channel, number: u64) -> Vec<QueuedMessage> {
        let Some(Queue { messages, .. }) = self.messages.get((Some(source), id)) else {
            return Vec::new();
        };
        let earlier = messages.partition_point(|each| each.message.number <= number);
        messages.split_off(earlier).into()
    }

    /// Whether a message from `source` waits whose data is still with it.
    pub fn has_rendezvous(&self, source: Id) -> bool {
        let Queues { places, queues, .. } = &self.messages;
        let theirs = places.iter().filter(|(key, _)| key.0 == Some(source));
        let mut messages = theirs.flat_map(|(_, &place)| &queues[place].messages);
        messages.any(|each| each.remote.is_some())
    }

    /// Forgets a connection, and returns its messages.
    pub fn remove(&mut self, source: Id) -> Vec<QueuedMessage> {
        let source = Some(source);
        let receivers = self.receivers.extract_if(|key, _| key.0 == source);
        self.waiting -= receivers.map(|(_, queue)| queue.len()).sum::<usize>();
        for senders in self.senders.values_mut() {
            senders.retain(|&sender| sender != source);
        }
        self.messages.remove(source)
    }
}
