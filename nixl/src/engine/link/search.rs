//! Finds a connection's operation by its ticket.

use super::Link;
use crate::completions::Ticket;
use crate::engine::call::Call;

impl Link {
    /// Callers adjust an operation just after starting it, or many in a row as they drop a
    /// collection. Looking in those places first keeps both linear.
    pub(super) fn find(&mut self, ticket: Ticket) -> Option<&mut Call> {
        let lens = [
            self.jobs.len(),
            self.pulls.len(),
            self.stage.reads.len(),
            self.notifs.len(),
            self.waits.len(),
        ];
        let place = places(lens, self.last_found).find(|&place| {
            self.call_at(place)
                .is_some_and(|call| call.ticket == ticket)
        })?;
        self.last_found = place;
        self.call_at(place)
    }

    fn call_at(&mut self, (queue, index): Place) -> Option<&mut Call> {
        match queue {
            0 => self.jobs[index].call(),
            1 => Some(&mut self.pulls[index].call),
            2 => Some(&mut self.stage.reads[index].call),
            3 => Some(&mut self.notifs[index].call),
            _ => Some(&mut self.waits[index].0),
        }
    }
}

/// A queue, and an index into it.
pub(super) type Place = (usize, usize);

/// Every place in queues of these lengths: the newest of each, and then outwards from `near`.
fn places(lens: [usize; 5], near: Place) -> impl Iterator<Item = Place> {
    let storage_queues = (0..lens.len()).map(move |step| (near.0 + step) % lens.len());
    let newest = storage_queues
        .clone()
        .filter_map(move |queue| Some((queue, lens[queue].checked_sub(1)?)));
    newest.chain(storage_queues.flat_map(move |queue| {
        let (len, start) = (lens[queue], near.1.min(lens[queue]));
        (0..len)
            .flat_map(move |step| [Some(start + step), start.checked_sub(step + 1)])
            .flatten()
            .filter(move |&index| index < len)
            .map(move |index| (queue, index))
    }))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::places;

    #[test]
    fn every_place_is_visited_from_any_start() {
        let lens = [3, 0, 1, 7, 2];
        let all: BTreeSet<_> = (0..5)
            .flat_map(|queue| (0..lens[queue]).map(move |index| (queue, index)))
            .collect();
        for near in (0..5).flat_map(|queue| (0..9).map(move |index| (queue, index))) {
            assert_eq!(BTreeSet::from_iter(places(lens, near)), all);
        }
    }

    #[test]
    fn the_newest_and_the_neighbours_of_the_last_come_first() {
        let first: Vec<_> = places([60_000, 60_000, 0, 0, 0], (1, 500))
            .take(5)
            .collect();
        assert_eq!(
            first,
            [(1, 59_999), (0, 59_999), (1, 500), (1, 499), (1, 501)]
        );
    }
}
