//! In place of the engine's `beacon` module.

use std::io;
use std::os::fd::RawFd;

use nixl_sys::system;

pub(crate) struct Beacon(usize);

#[derive(Debug)]
pub(crate) struct BeaconView(usize);

impl Beacon {
    pub(crate) fn new(_incarnation: u64) -> io::Result<Self> {
        system::set_beacon(system::newest(), true);
        Ok(Self(system::newest()))
    }

    pub(crate) fn fd(&self) -> RawFd {
        0
    }
}

impl Drop for Beacon {
    fn drop(&mut self) {
        system::set_beacon(self.0, false);
    }
}

impl BeaconView {
    pub(crate) fn open(pid: u32, _fd: RawFd, _incarnation: u64) -> io::Result<Self> {
        let view = Self(pid as usize);
        match view.is_lit() && !system::has_exited(view.0) {
            true => Ok(view),
            false => Err(io::ErrorKind::NotFound.into()),
        }
    }

    pub(crate) fn is_lit(&self) -> bool {
        system::has_beacon(self.0)
    }
}
