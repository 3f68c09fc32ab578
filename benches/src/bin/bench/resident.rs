//! A contender that stays alive for its whole group, and is stopped between its turns.
//!
//! A virtual machine's speed can drift by a quarter from one second to the next, and UCX takes half
//! a second to start. Only turns much shorter than that show every contender the same machine.

use std::io::{self, ErrorKind::WouldBlock, PipeReader, Read};
use std::os::fd::AsRawFd;
use std::thread;
use std::time::{Duration, Instant};

use xferguard_benches::Result;

use crate::run::{LIMIT, Process, median_of};

/// The shortest turn. This process sleeps through it, so that it takes no core from the contender.
const TURN: Duration = Duration::from_millis(20);

pub struct Resident {
    processes: [Process; 2],
    output: PipeReader,
}

impl Resident {
    /// Takes two processes that print to `output`, and lets them warm up.
    pub fn new(processes: [Process; 2], output: PipeReader) -> Result<Self> {
        // SAFETY: the descriptor is open.
        if unsafe { libc::fcntl(output.as_raw_fd(), libc::F_SETFL, libc::O_NONBLOCK) } != 0 {
            return Err(io::Error::last_os_error().into());
        }
        let mut resident = Self { processes, output };
        resident.turn()?;
        Ok(resident)
    }

    /// The median of the samples that begin and end within one turn.
    pub fn turn(&mut self) -> Result<f64> {
        let mut text = Vec::new();
        self.read(&mut text)?;
        text.clear();
        self.signal(libc::SIGCONT);
        let deadline = Instant::now() + LIMIT;
        let samples = loop {
            thread::sleep(TURN);
            self.read(&mut text)?;
            // The first sample was under way when the last turn ended.
            let is_end = |&byte: &u8| byte == b'\n';
            if let (Some(first), Some(last)) =
                (text.iter().position(is_end), text.iter().rposition(is_end))
                && first < last
            {
                break &text[first + 1..last];
            }
            if Instant::now() > deadline {
                return Err(format!("it printed no sample in {LIMIT:?}").into());
            }
        };
        self.signal(libc::SIGSTOP);
        median_of(str::from_utf8(samples)?)
    }

    /// Fails if either process has ended, as one does that finds a wrong byte.
    fn read(&mut self, text: &mut Vec<u8>) -> Result {
        for process in &mut self.processes {
            if let Some(status) = process.status()? {
                return Err(format!("a process ended early, with {status}").into());
            }
        }
        match self.output.read_to_end(text) {
            Err(error) if error.kind() != WouldBlock => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn signal(&self, signal: libc::c_int) {
        self.processes.iter().for_each(|each| each.signal(signal));
    }
}
