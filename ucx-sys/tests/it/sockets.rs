//! How UCX opens its sockets.

use std::ffi::{CString, c_int};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::{mem, ptr};

type Accept = unsafe extern "C" fn(c_int, *mut libc::sockaddr, *mut u32, *mut c_int) -> i8;

#[test]
fn a_closed_sockets_number_is_used_again_at_once_only_from_1_18() {
    support::isolated(&[], || {
        let ucx = ucx_sys::load().unwrap();
        let path = CString::new(ucx.path().to_str().unwrap()).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let callers = [(); 2].map(|()| TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        // SAFETY: the library is loaded, and every release declares the function so.
        let [first, second] = callers.each_ref().map(|_| unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            let accept: Accept =
                mem::transmute(libc::dlsym(library, c"ucs_socket_accept".as_ptr()));
            let (mut peer, mut socket) = (mem::zeroed::<libc::sockaddr_storage>(), -1);
            let (mut len, peer) = (size_of_val(&peer) as u32, ptr::from_mut(&mut peer).cast());
            assert_eq!(accept(listener.as_raw_fd(), peer, &mut len, &mut socket), 0);
            libc::close(socket);
            socket
        });
        assert_eq!(first == second, ucx.version().minor >= 18);
    });
}
