//! A process at the other end of one connection, which sends and receives as it is told.

use std::net::SocketAddr;
use std::thread;

use support::{Channel, Env, PATIENCE, Peer, pattern};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use ucx::*;

use crate::common::*;

pub struct Partner {
    pub process: Peer,
    pub endpoint: Endpoint,
}

impl Partner {
    pub fn start(worker: &Worker, link: Link, env: Env) -> Self {
        println!("case {link:?}");
        let process = support::peer("partner", env, obey);
        let endpoint = match link {
            Link::Socket => {
                let listener = worker.listen(any_port()).unwrap();
                process.send(listener.local_addr().to_string());
                let incoming = listener.accept().timeout(PATIENCE).wait().unwrap();
                incoming.accept().wait().unwrap()
            }
            Link::Address => {
                process.send(worker.address().unwrap().to_bytes());
                let address = Address::from_bytes(&process.recv()).unwrap();
                worker.connect_to(&address).wait().unwrap()
            }
        };
        process.expect("connected");
        Self { process, endpoint }
    }

    /// Gives an order, whose data is the pattern of `seed`, and returns the answer. `seed` is also
    /// the tag.
    pub fn ask(&self, verb: &str, seed: u64, len: usize) -> Vec<u8> {
        self.process.send(format!("{verb} {seed} {len}"));
        self.process.recv()
    }

    pub fn finish(mut self) {
        self.ask("exit", 0, 0);
        self.process.join();
    }
}

fn obey(parent: Channel) {
    let (worker, contact) = (worker(), parent.recv());
    let endpoint = match Address::from_bytes(&contact) {
        Ok(address) => {
            let endpoint = worker.connect_to(&address).wait().unwrap();
            parent.send(worker.address().unwrap().to_bytes());
            endpoint
        }
        Err(_) => {
            let socket: SocketAddr = String::from_utf8(contact).unwrap().parse().unwrap();
            worker.connect(socket).wait().unwrap()
        }
    };
    parent.send("connected");
    let mut stream = endpoint.stream().ok();
    loop {
        let order = String::from_utf8(parent.recv_timeout(PATIENCE * 3).unwrap()).unwrap();
        let words: Vec<_> = order.split(' ').collect();
        let (seed, len) = (words[1].parse().unwrap(), words[2].parse().unwrap());
        let (data, mut answer) = (pattern::bytes(seed, len), Vec::new());
        match words[0] {
            "send" => drop(endpoint.tag_send(seed, data)),
            "receive" => answer = endpoint.tag_receive_vec(seed).wait().unwrap().into_buffer(),
            "write" => stream.as_mut().unwrap().write_all(&data).wait().unwrap(),
            "read" => {
                answer = data;
                answer.fill(0);
                stream
                    .as_mut()
                    .unwrap()
                    .read_exact(&mut answer)
                    .wait()
                    .unwrap();
            }
            "echo" => {
                let (mut reader, mut writer) = tokio::io::split(stream.take().unwrap());
                thread::spawn(move || tokio::io::copy(&mut reader, &mut writer).wait());
            }
            "drop" => stream = None,
            "close" => endpoint.close().wait().unwrap(),
            _ => return parent.send([]),
        }
        parent.send(answer);
    }
}
