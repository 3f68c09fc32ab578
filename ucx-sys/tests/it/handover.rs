//! The sockets that a program hands to UCX.

use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;

#[test]
fn an_offered_socket_does_not_block() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let socket = TcpStream::connect(address).unwrap();
    let fd = socket.as_raw_fd();
    let _offer = ucx_sys::handover::offer(address, socket, [address; 2], "lo").unwrap();
    // SAFETY: the offer keeps the descriptor open.
    let flags = unsafe { libc::fcntl(fd, libc::F_GETFL) };
    assert_eq!(flags & libc::O_NONBLOCK, libc::O_NONBLOCK);
}
