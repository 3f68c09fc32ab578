//! The end of a connection is never charged to the next one between the same workers.

use support::PATIENCE;
use ucx::*;

use crate::common::*;

#[test]
fn quick_reconnects_all_work() {
    let rounds = if support::on_verbs() { 12 } else { 150 };
    let (server, client) = (Server::new(worker(), Layout::paged(4, BLOCK)), worker());
    for link in LINKS {
        for round in 0..rounds {
            println!("{link:?}, round {round}");
            let (endpoint, remote) = server.contact.open(&client, link, Path::Served);
            endpoint.send(ECHO, vec![round]).wait().unwrap();
            let reply = endpoint.receive(ECHO).timeout(PATIENCE).wait().unwrap();
            assert_eq!(reply.data(), [round]);
            match round % 3 {
                0 => endpoint.close().wait().unwrap(),
                1 => drop(endpoint.get(vec![0; BLOCK], remote.blocks(&[1]).unwrap())),
                _ => {}
            }
        }
    }
}

#[test]
fn workers_that_reconnect_to_each_other_by_address_meet_on_the_new_connection() {
    let rounds = if support::on_verbs() { 12 } else { 150 };
    let workers = [worker(), worker()];
    let [first, second] = workers.each_ref().map(|each| each.address().unwrap());
    for round in 0..rounds {
        println!("round {round}");
        let there = workers[0].connect_to(&second);
        // In every third round the other side never asks for its end.
        if round % 3 == 0 {
            there.wait().unwrap();
            continue;
        }
        let there = there.wait().unwrap();
        let back = workers[1].connect_to(&first).wait().unwrap();
        there.send(7, vec![round]).wait().unwrap();
        assert_eq!(
            back.receive(7).timeout(PATIENCE).wait().unwrap().data(),
            [round]
        );
    }
}
