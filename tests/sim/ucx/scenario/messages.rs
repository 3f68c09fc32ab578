//! Active and tagged messages, and the check that none is lost, doubled, reordered or damaged.

use super::buffers::{Checked, pattern};
use super::jobs::Role;
use super::world::{World, one_of};
use crate::{Endpoint, Error, ErrorKind, Failure, Message, Tagged};

/// A channel's number is the id or tag of its messages.
pub const CHANNELS: [Channel; 4] = [
    Channel::new(false, true),
    Channel::new(false, false),
    Channel::new(true, true),
    Channel::new(true, false),
];
const LONGEST: usize = 4000;

#[derive(Clone, Copy)]
pub struct Channel {
    is_tagged: bool,
    /// A process has one receive on it at a time, so their order is that of the messages.
    is_ordered: bool,
}

/// A message. Its first eight bytes are its number.
pub struct Sent {
    pub link: usize,
    channel: usize,
    len: usize,
    /// Its send has had a deadline or was cancelled, and so may never have left.
    pub may_be_withdrawn: bool,
    is_received: bool,
}

impl Channel {
    const fn new(is_tagged: bool, is_ordered: bool) -> Self {
        Self {
            is_tagged,
            is_ordered,
        }
    }
}

impl Sent {
    pub fn is_due(&self) -> bool {
        !self.is_received && !self.may_be_withdrawn
    }
}

pub fn any_channel() -> usize {
    fastrand::usize(..CHANNELS.len())
}

fn contents(number: usize, len: usize) -> Vec<u8> {
    let mut bytes = pattern(number as u64, len);
    bytes[..8].copy_from_slice(&(number as u64).to_le_bytes());
    bytes
}

/// The header of an active message.
fn header(number: usize) -> Vec<u8> {
    pattern(!(number as u64), number % 3 * 20)
}

impl World {
    pub fn send(&mut self, process: usize) {
        if let Some((link, endpoint)) = self.any_link(process) {
            self.send_on(link, &endpoint, any_channel());
        }
    }

    /// Sends so fast that most of the messages travel in batches.
    pub fn send_burst(&mut self, process: usize) {
        let Some((link, endpoint)) = self.any_link(process) else {
            return;
        };
        let longest = one_of([8, 40, 255]);
        for _ in 0..fastrand::usize(6..=one_of([8, 12, 40])) {
            let len = fastrand::usize(8..=longest);
            match sim::one_in(16) {
                true => self.send_on(link, &endpoint, any_channel()),
                false => self.send_from(link, &endpoint, any_channel(), len, vec![0; len]),
            }
        }
    }

    pub fn send_on(&mut self, link: usize, endpoint: &Endpoint, channel: usize) {
        let process = self.links[link].process;
        let fitting = (LONGEST / self.shape.block_bytes).min(4);
        let count = (fitting > 0 && fastrand::bool()).then(|| fastrand::usize(1..=fitting));
        match count.and_then(|count| self.processes[process].pool.lease(count)) {
            Some(lease) => self.send_from(link, endpoint, channel, lease.len(), lease),
            None => {
                let len = fastrand::usize(8..=one_of([24, 300, LONGEST]));
                self.send_from(link, endpoint, channel, len, vec![0; len])
            }
        }
    }

    fn send_from<B: Checked>(&mut self, link: usize, to: &Endpoint, channel: usize, len: usize, mut buffer: B) {
        let number = self.messages.len();
        let (process, blocks) = (self.links[link].process, buffer.blocks());
        sim::trace!("message {number} has {len} bytes, for channel {channel} of link {link}");
        buffer.set(&contents(number, len));
        self.messages.push(Sent {
            link,
            channel,
            len,
            may_be_withdrawn: false,
            is_received: false,
        });
        let send = match CHANNELS[channel].is_tagged {
            false => to.send_with_header(channel as u16, &header(number), buffer),
            true if sim::one_in(8) => to.tag_send_sync(channel as u64, buffer),
            true => to.tag_send(channel as u64, buffer),
        };
        let label = ("a send", Role::Send(number));
        let job = self.start(process, label, send, move |world, result| match result {
            Ok(buffer) => {
                assert!(buffer.returned() == contents(number, len), "a send changed its buffer");
                world.messages[number].may_be_withdrawn = false;
            }
            Err(failure) => world.recover(process, failure, |_| ()),
        });
        job.blocks = blocks;
    }

    pub fn receive(&mut self, process: usize) {
        self.receive_on(process, any_channel());
    }

    pub fn receive_on(&mut self, process: usize, channel: usize) {
        let jobs = self.processes[process].jobs.iter();
        let waiting = jobs.filter(|it| it.role == Role::Receive(channel)).count();
        if waiting >= if CHANNELS[channel].is_ordered { 1 } else { 3 } {
            return;
        }
        let from = self.any_link(process).filter(|_| sim::one_in(4));
        let from = from.map(|(_, endpoint)| endpoint);
        let blocks = LONGEST.div_ceil(self.shape.block_bytes);
        match fastrand::u8(..3) {
            0 if blocks <= 8 => {
                if let Some(lease) = self.processes[process].pool.lease(blocks) {
                    self.receive_into(process, channel, from, lease)
                }
            }
            // A tagged message that does not fit is dropped, and an active one stays.
            1 if !CHANNELS[channel].is_tagged && sim::one_in(4) => {
                self.receive_into(process, channel, from, vec![0; 100])
            }
            1 => self.receive_into(process, channel, from, vec![0; LONGEST]),
            _ => self.receive_whole(process, channel, from, |_| ()),
        }
    }

    /// The checks on receives show that it takes no message, and changes no order.
    pub fn peek(&mut self, process: usize) {
        let channel = any_channel();
        let peek = match self.any_link(process).filter(|_| sim::one_in(4)) {
            Some((_, endpoint)) => endpoint.peek(channel as u16),
            None => self.processes[process].worker().peek(channel as u16),
        };
        let label = ("a peek", Role::Receive(channel));
        self.start(process, label, peek, |world, result| match result {
            Ok(_) => sim::count("peek succeeded"),
            Err(error) => world.failed(&error),
        });
    }

    /// Receives all that comes on a channel from now on.
    pub fn keep_receiving(&mut self, process: usize, channel: usize) {
        self.receive_whole(process, channel, None, move |world| {
            if world.processes[process].is_up() {
                world.keep_receiving(process, channel);
            }
        });
    }

    fn receive_whole(
        &mut self,
        process: usize,
        channel: usize,
        from: Option<Endpoint>,
        then: impl FnOnce(&mut World) + 'static,
    ) {
        let (worker, label) = (
            self.processes[process].worker(),
            ("a receive", Role::Receive(channel)),
        );
        if CHANNELS[channel].is_tagged {
            let receive = match from {
                Some(endpoint) => endpoint.tag_receive_vec(channel as u64),
                None => worker.tag_receive_vec(channel as u64),
            };
            self.start(process, label, receive, move |world, result| {
                world.take_tagged(process, channel, result);
                then(world);
            });
            return;
        }
        let receive = match from {
            Some(endpoint) => endpoint.receive(channel as u16),
            None => worker.receive(channel as u16),
        };
        self.start(process, label, receive, move |world, result: Result<Message, Error>| {
            match result {
                Ok(message) => world.take(process, channel, message.header(), message.data()),
                Err(error) => world.failed(&error),
            }
            then(world);
        });
    }

    fn receive_into<B: Checked>(
        &mut self,
        process: usize,
        channel: usize,
        from: Option<Endpoint>,
        buffer: B,
    ) {
        let (worker, label) = (
            self.processes[process].worker(),
            ("a receive into a buffer", Role::Receive(channel)),
        );
        if CHANNELS[channel].is_tagged {
            let receive = match from {
                Some(endpoint) => endpoint.tag_receive(channel as u64, buffer),
                None => worker.tag_receive(channel as u64, buffer),
            };
            self.start(process, label, receive, move |world, result| {
                world.take_tagged(process, channel, result)
            });
            return;
        }
        let receive = match from {
            Some(endpoint) => endpoint.receive_into(channel as u16, buffer),
            None => worker.receive_into(channel as u16, buffer),
        };
        self.start(process, label, receive, move |world, result| match result {
            Ok(message) => {
                let data = &message.buffer().returned()[..message.len()];
                world.take(process, channel, message.header(), data);
            }
            Err(failure) => world.recover(process, failure, |_| ()),
        });
    }

    fn take_tagged<B: Checked>(
        &mut self,
        process: usize,
        channel: usize,
        result: Result<Tagged<B>, Failure<B>>,
    ) {
        match result {
            Ok(message) => {
                assert_eq!(message.tag(), channel as u64, "a message has another tag");
                let data = &message.buffer().returned()[..message.len()];
                self.take(process, channel, &[], data);
            }
            Err(failure) => {
                assert!(failure.kind() != ErrorKind::OutOfRange, "a message has grown");
                self.recover(process, failure, |_| ())
            }
        }
    }

    fn take(&mut self, process: usize, channel: usize, head: &[u8], data: &[u8]) {
        let number = data.first_chunk().map(|it| u64::from_le_bytes(*it) as usize);
        let number = number.filter(|&number| number < self.messages.len());
        let number = number.expect("a message has come that nobody sent");
        sim::trace!("  it is message {number}");
        let (sent, Channel { is_tagged, is_ordered }) = (&self.messages[number], CHANNELS[channel]);
        let is_whole = data == contents(number, sent.len) && (is_tagged || head == header(number));
        assert!(is_whole, "message {number} is damaged");
        let is_addressee = (self.links[sent.link].peer, sent.channel) == (process, channel);
        assert!(is_addressee, "message {number} has come to the wrong place");
        assert!(!sent.is_received, "message {number} has come twice");
        let others = self.messages.iter().enumerate();
        for (other, it) in others.filter(|(_, it)| (it.link, it.channel) == (sent.link, channel)) {
            let is_gap = other < number && it.is_due();
            assert!(!(is_ordered && is_gap), "message {number} has come without {other}");
            let is_late = other > number && it.is_received;
            assert!(!(is_ordered && is_late), "message {number} has come after {other}");
        }
        self.messages[number].is_received = true;
        sim::count("message received");
    }
}
