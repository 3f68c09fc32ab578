//! As much of S3 as NIXL's OBJ backend uses, on loopback, with the faults of a real store.

use std::collections::{HashMap, VecDeque};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use crate::wait::PATIENCE;

const BUCKET: &str = "test";

/// How an [`ObjectStore`] mishandles one request.
#[derive(Clone, Debug)]
pub enum StoreFault {
    /// It answers as if the object had only this many bytes.
    Short(usize),
    /// It waits this long in the middle of the answer.
    Slow(Duration),
    /// It says nothing until [`ObjectStore::resume`].
    Silent,
    /// It answers with this HTTP status, and S3's XML for an error.
    Status(u16),
    /// It closes the connection in the middle of the answer.
    Cut,
    /// It answers, and then holds these bytes under the key.
    Replaced(Vec<u8>),
}

/// A server of PUT, HEAD, and GET of a range. It runs until the process ends.
#[derive(Clone, Debug)]
pub struct ObjectStore {
    address: SocketAddr,
    shared: Arc<(Mutex<State>, Condvar)>,
}

#[derive(Debug, Default)]
struct State {
    objects: HashMap<String, Vec<u8>>,
    faults: HashMap<String, VecDeque<StoreFault>>,
    requests: usize,
    /// The requests that `Silent` holds, and how many times they have been let go.
    held: usize,
    resumptions: usize,
}

struct Request {
    method: String,
    key: String,
    range: Option<(usize, usize)>,
    body: Vec<u8>,
}

impl ObjectStore {
    /// Starts an empty store.
    pub fn start() -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let store = Self {
            address: listener.local_addr().unwrap(),
            shared: Arc::default(),
        };
        let server = store.clone();
        thread::spawn(move || {
            for stream in listener.incoming().map_while(Result::ok) {
                let server = server.clone();
                // The client may hang up at any time.
                thread::spawn(move || server.serve(&stream).ok());
            }
        });
        store
    }

    /// The parameters that point the OBJ backend at it.
    pub fn parameters(&self) -> impl Iterator<Item = (&'static str, String)> + use<> {
        let fixed = [
            ("scheme", "http"),
            ("region", "us-east-1"),
            ("bucket", BUCKET),
            ("access_key", "test"),
            ("secret_key", "test"),
            ("req_checksum", "required"),
        ];
        let endpoint = ("endpoint_override", format!("http://{}", self.address));
        let fixed = fixed.map(|(key, value)| (key, value.to_owned()));
        fixed.into_iter().chain([endpoint])
    }

    /// Stores an object.
    pub fn put(&self, key: &str, bytes: Vec<u8>) {
        self.state().objects.insert(key.to_owned(), bytes);
    }

    /// The object under `key`.
    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        self.state().objects.get(key).cloned()
    }

    /// Queues a fault. Each request for `key` takes the next one.
    pub fn inject(&self, key: &str, fault: StoreFault) {
        let mut state = self.state();
        let faults = state.faults.entry(key.to_owned()).or_default();
        faults.push_back(fault);
    }

    /// How many of the faults for `key` no request has met yet.
    pub fn faults_left(&self, key: &str) -> usize {
        self.state().faults.get(key).map_or(0, VecDeque::len)
    }

    /// How many requests have arrived.
    pub fn requests(&self) -> usize {
        self.state().requests
    }

    /// How many requests it is silent on.
    pub fn held(&self) -> usize {
        self.state().held
    }

    /// Answers the requests that it was silent on, and drops the faults that are still queued.
    pub fn resume(&self) {
        let mut state = self.state();
        state.faults.clear();
        state.held = 0;
        state.resumptions += 1;
        self.shared.1.notify_all();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.shared.0.lock().unwrap()
    }

    fn serve(&self, mut stream: &TcpStream) -> io::Result<()> {
        let request = Request::read(stream)?;
        let mut state = self.state();
        state.requests += 1;
        let faults = state.faults.get_mut(&request.key);
        let fault = faults.and_then(VecDeque::pop_front);
        if let Some(StoreFault::Silent) = fault {
            state.held += 1;
            let seen = state.resumptions;
            let silent = |state: &mut State| state.resumptions == seen;
            let waited = self.shared.1.wait_timeout_while(state, PATIENCE, silent);
            state = waited.unwrap().0;
        }
        let answer = state.answer(request, fault.as_ref());
        drop(state);
        let (first, second) = answer.split_at(answer.len() / 2);
        stream.write_all(first)?;
        match fault {
            Some(StoreFault::Cut) => return Ok(()),
            Some(StoreFault::Slow(pause)) => thread::sleep(pause),
            _ => {}
        }
        stream.write_all(second)
    }
}

impl State {
    fn answer(&mut self, request: Request, fault: Option<&StoreFault>) -> Vec<u8> {
        let error = |status, code| {
            let body = format!("<Error><Code>{code}</Code><Message>{code}</Message></Error>");
            let is_head = request.method == "HEAD";
            response(status, if is_head { "" } else { &body }.as_bytes())
        };
        match fault {
            Some(StoreFault::Status(503)) => return error(503, "SlowDown"),
            Some(StoreFault::Status(403)) => return error(403, "AccessDenied"),
            Some(&StoreFault::Status(status)) => return error(status, "InternalError"),
            _ => {}
        }
        if request.method == "PUT" {
            self.objects.insert(request.key.clone(), request.body);
        }
        let Some(object) = self.objects.get(&request.key) else {
            return error(404, "NoSuchKey");
        };
        let len = match fault {
            Some(&StoreFault::Short(len)) => len.min(object.len()),
            _ => object.len(),
        };
        let answer = match request.range {
            None => response(200, &[]),
            Some((first, _)) if first >= len => error(416, "InvalidRange"),
            // RFC 9110 has a range that overruns the object clipped.
            Some((first, last)) => response(206, &object[first..len.min(last + 1)]),
        };
        if let Some(StoreFault::Replaced(bytes)) = fault {
            self.objects.insert(request.key, bytes.clone());
        }
        answer
    }
}

impl Request {
    fn read(mut stream: &TcpStream) -> io::Result<Self> {
        let mut reader = BufReader::new(stream);
        let mut lines = reader.by_ref().lines();
        let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
        let headers: Vec<_> = lines
            .map_while(|line| Some(line.ok().filter(|line| !line.is_empty())?.to_lowercase()))
            .collect();
        let header = |name| headers.iter().find_map(|line| line.strip_prefix(name));
        let [method, path, _] = first.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{first:?} is no HTTP request")
        };
        if header("expect: ").is_some() {
            stream.write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
        }
        let mut body = vec![0; header("content-length: ").map_or(0, |len| len.parse().unwrap())];
        reader.read_exact(&mut body)?;
        let range = header("range: bytes=").and_then(|range| range.split_once('-'));
        Ok(Self {
            method: method.to_owned(),
            key: path.replacen(&format!("/{BUCKET}/"), "", 1),
            range: range.map(|(first, last)| (first.parse().unwrap(), last.parse().unwrap())),
            body,
        })
    }
}

fn response(status: u16, body: &[u8]) -> Vec<u8> {
    let len = body.len();
    let head = format!("HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {len}\r\n\r\n");
    [head.as_bytes(), body].concat()
}
