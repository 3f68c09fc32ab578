//! One of a measurement's two processes: its arguments, and its link to the other.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use crate::Result;

pub struct Side {
    pub work: String,
    options: HashMap<String, String>,
    link: UnixStream,
}

impl Side {
    pub fn new() -> Result<Self> {
        let mut arguments = std::env::args().skip(1);
        let work = arguments.next().ok_or("scripts/bench runs this program")?;
        let options = arguments.map(|argument| {
            let (name, value) = argument.split_once('=').unwrap_or((&argument, "y"));
            (name.to_owned(), value.to_owned())
        });
        Ok(Self {
            work,
            options: options.collect(),
            link: io::stdin().as_fd().try_clone_to_owned()?.into(),
        })
    }

    pub fn option(&self, name: &str) -> Option<&str> {
        self.options.get(name).map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.options.contains_key(name)
    }

    pub fn number(&self, name: &str) -> Result<usize> {
        let value = self.option(name).ok_or(format!("{name}=N is missing"))?;
        Ok(value.parse()?)
    }

    pub fn is_owner(&self) -> bool {
        self.option("role") == Some("owner")
    }

    pub fn role(&self) -> &str {
        self.option("role").unwrap_or_default()
    }

    pub fn send(&self, bytes: &[u8]) -> Result {
        let frame = [&u32::try_from(bytes.len())?.to_ne_bytes(), bytes].concat();
        Ok((&self.link).write_all(&frame)?)
    }

    /// Blocks the thread.
    pub fn receive(&self) -> Result<Vec<u8>> {
        Ok(read_frame(&self.link)?)
    }

    /// Leaves the runtime free to drive a worker.
    pub fn received(&self) -> impl Future<Output = Result<Vec<u8>>> + use<> {
        let link = self.link.try_clone();
        async { Ok(tokio::task::spawn_blocking(|| read_frame(&link?)).await??) }
    }

    /// Waits for the other process to get this far.
    pub async fn meet(&self) -> Result {
        self.send(&[])?;
        self.received().await.map(drop)
    }
}

fn read_frame(mut link: &UnixStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    link.read_exact(&mut length)?;
    let mut bytes = vec![0; u32::from_ne_bytes(length) as usize];
    link.read_exact(&mut bytes)?;
    Ok(bytes)
}
