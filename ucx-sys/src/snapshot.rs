pub const UCP_ENTITY_NAME_MAX: u32 = 32;
pub const UCP_VERSION_MAJOR_SHIFT: u32 = 24;
pub const UCP_VERSION_MINOR_SHIFT: u32 = 16;
pub const UCP_API_MAJOR: u32 = 1;
pub const UCP_API_MINOR: u32 = 22;
pub const UCS_MEMORY_TYPE_HOST: ucs_memory_type = 0;
pub const UCS_MEMORY_TYPE_CUDA: ucs_memory_type = 1;
pub const UCS_MEMORY_TYPE_CUDA_MANAGED: ucs_memory_type = 2;
pub const UCS_MEMORY_TYPE_ROCM: ucs_memory_type = 3;
pub const UCS_MEMORY_TYPE_ROCM_MANAGED: ucs_memory_type = 4;
pub const UCS_MEMORY_TYPE_RDMA: ucs_memory_type = 5;
pub const UCS_MEMORY_TYPE_ZE_HOST: ucs_memory_type = 6;
pub const UCS_MEMORY_TYPE_ZE_DEVICE: ucs_memory_type = 7;
pub const UCS_MEMORY_TYPE_ZE_MANAGED: ucs_memory_type = 8;
pub const UCS_MEMORY_TYPE_GAUDI: ucs_memory_type = 9;
pub const UCS_MEMORY_TYPE_LAST: ucs_memory_type = 10;
pub const UCS_MEMORY_TYPE_UNKNOWN: ucs_memory_type = 10;
pub type ucs_memory_type = libc::c_uint;
pub use self::ucs_memory_type as ucs_memory_type_t;
pub const UCS_OK: ucs_status_t = 0;
pub const UCS_INPROGRESS: ucs_status_t = 1;
pub const UCS_ERR_NO_MESSAGE: ucs_status_t = -1;
pub const UCS_ERR_NO_RESOURCE: ucs_status_t = -2;
pub const UCS_ERR_IO_ERROR: ucs_status_t = -3;
pub const UCS_ERR_NO_MEMORY: ucs_status_t = -4;
pub const UCS_ERR_INVALID_PARAM: ucs_status_t = -5;
pub const UCS_ERR_UNREACHABLE: ucs_status_t = -6;
pub const UCS_ERR_INVALID_ADDR: ucs_status_t = -7;
pub const UCS_ERR_NOT_IMPLEMENTED: ucs_status_t = -8;
pub const UCS_ERR_MESSAGE_TRUNCATED: ucs_status_t = -9;
pub const UCS_ERR_NO_PROGRESS: ucs_status_t = -10;
pub const UCS_ERR_BUFFER_TOO_SMALL: ucs_status_t = -11;
pub const UCS_ERR_NO_ELEM: ucs_status_t = -12;
pub const UCS_ERR_SOME_CONNECTS_FAILED: ucs_status_t = -13;
pub const UCS_ERR_NO_DEVICE: ucs_status_t = -14;
pub const UCS_ERR_BUSY: ucs_status_t = -15;
pub const UCS_ERR_CANCELED: ucs_status_t = -16;
pub const UCS_ERR_SHMEM_SEGMENT: ucs_status_t = -17;
pub const UCS_ERR_ALREADY_EXISTS: ucs_status_t = -18;
pub const UCS_ERR_OUT_OF_RANGE: ucs_status_t = -19;
pub const UCS_ERR_TIMED_OUT: ucs_status_t = -20;
pub const UCS_ERR_EXCEEDS_LIMIT: ucs_status_t = -21;
pub const UCS_ERR_UNSUPPORTED: ucs_status_t = -22;
pub const UCS_ERR_REJECTED: ucs_status_t = -23;
pub const UCS_ERR_NOT_CONNECTED: ucs_status_t = -24;
pub const UCS_ERR_CONNECTION_RESET: ucs_status_t = -25;
pub const UCS_ERR_FIRST_LINK_FAILURE: ucs_status_t = -40;
pub const UCS_ERR_LAST_LINK_FAILURE: ucs_status_t = -59;
pub const UCS_ERR_FIRST_ENDPOINT_FAILURE: ucs_status_t = -60;
pub const UCS_ERR_ENDPOINT_TIMEOUT: ucs_status_t = -80;
pub const UCS_ERR_LAST_ENDPOINT_FAILURE: ucs_status_t = -89;
pub const UCS_ERR_LAST: ucs_status_t = -100;
pub type ucs_status_t = libc::c_schar;
pub type ucs_status_ptr_t = *mut libc::c_void;
pub const UCS_LOG_LEVEL_FATAL: ucs_log_level_t = 0;
pub const UCS_LOG_LEVEL_ERROR: ucs_log_level_t = 1;
pub const UCS_LOG_LEVEL_WARN: ucs_log_level_t = 2;
pub const UCS_LOG_LEVEL_DIAG: ucs_log_level_t = 3;
pub const UCS_LOG_LEVEL_INFO: ucs_log_level_t = 4;
pub const UCS_LOG_LEVEL_DEBUG: ucs_log_level_t = 5;
pub const UCS_LOG_LEVEL_TRACE: ucs_log_level_t = 6;
pub const UCS_LOG_LEVEL_TRACE_REQ: ucs_log_level_t = 7;
pub const UCS_LOG_LEVEL_TRACE_DATA: ucs_log_level_t = 8;
pub const UCS_LOG_LEVEL_TRACE_ASYNC: ucs_log_level_t = 9;
pub const UCS_LOG_LEVEL_TRACE_FUNC: ucs_log_level_t = 10;
pub const UCS_LOG_LEVEL_TRACE_POLL: ucs_log_level_t = 11;
pub const UCS_LOG_LEVEL_LAST: ucs_log_level_t = 12;
pub const UCS_LOG_LEVEL_PRINT: ucs_log_level_t = 13;
pub type ucs_log_level_t = libc::c_uint;
pub const UCS_CONFIG_PRINT_CONFIG: ucs_config_print_flags_t = 1;
pub const UCS_CONFIG_PRINT_HEADER: ucs_config_print_flags_t = 2;
pub const UCS_CONFIG_PRINT_DOC: ucs_config_print_flags_t = 4;
pub const UCS_CONFIG_PRINT_HIDDEN: ucs_config_print_flags_t = 8;
pub const UCS_CONFIG_PRINT_COMMENT_DEFAULT: ucs_config_print_flags_t = 16;
pub type ucs_config_print_flags_t = libc::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucs_sock_addr {
    pub addr: *const sockaddr,
    pub addrlen: socklen_t,
}
impl Default for ucs_sock_addr {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type ucs_sock_addr_t = ucs_sock_addr;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucs_log_component_config {
    pub log_level: ucs_log_level_t,
    pub name: [libc::c_char; 16usize],
    pub file_filter: *const libc::c_char,
}
impl Default for ucs_log_component_config {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type ucs_log_component_config_t = ucs_log_component_config;
pub type ucp_tag_recv_info_t = ucp_tag_recv_info;
pub type ucp_am_recv_param_t = ucp_am_recv_param;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_context {
    _unused: [u8; 0],
}
pub type ucp_context_h = *mut ucp_context;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_config {
    _unused: [u8; 0],
}
pub type ucp_config_t = ucp_config;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_ep {
    _unused: [u8; 0],
}
pub type ucp_ep_h = *mut ucp_ep;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_conn_request {
    _unused: [u8; 0],
}
pub type ucp_conn_request_h = *mut ucp_conn_request;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_address {
    _unused: [u8; 0],
}
pub type ucp_address_t = ucp_address;
pub const UCP_ERR_HANDLING_MODE_NONE: ucp_err_handling_mode_t = 0;
pub const UCP_ERR_HANDLING_MODE_PEER: ucp_err_handling_mode_t = 1;
pub const UCP_ERR_HANDLING_MODE_FAILOVER: ucp_err_handling_mode_t = 2;
pub type ucp_err_handling_mode_t = libc::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_rkey {
    _unused: [u8; 0],
}
pub type ucp_rkey_h = *mut ucp_rkey;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_mem {
    _unused: [u8; 0],
}
pub type ucp_mem_h = *mut ucp_mem;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_listener {
    _unused: [u8; 0],
}
pub type ucp_listener_h = *mut ucp_listener;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_mem_attr {
    pub field_mask: u64,
    pub address: *mut libc::c_void,
    pub length: usize,
    pub mem_type: ucs_memory_type_t,
}
impl Default for ucp_mem_attr {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type ucp_mem_attr_t = ucp_mem_attr;
pub const UCP_MEM_ATTR_FIELD_ADDRESS: ucp_mem_attr_field = 1;
pub const UCP_MEM_ATTR_FIELD_LENGTH: ucp_mem_attr_field = 2;
pub const UCP_MEM_ATTR_FIELD_MEM_TYPE: ucp_mem_attr_field = 4;
pub type ucp_mem_attr_field = libc::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_worker {
    _unused: [u8; 0],
}
pub type ucp_worker_h = *mut ucp_worker;
pub type ucp_tag_t = u64;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_recv_desc {
    _unused: [u8; 0],
}
pub type ucp_tag_message_h = *mut ucp_recv_desc;
pub type ucp_datatype_t = u64;
pub type ucp_request_init_callback_t =
    ::std::option::Option<unsafe extern "C" fn(request: *mut libc::c_void)>;
pub type ucp_request_cleanup_callback_t =
    ::std::option::Option<unsafe extern "C" fn(request: *mut libc::c_void)>;
pub type ucp_send_callback_t =
    ::std::option::Option<unsafe extern "C" fn(request: *mut libc::c_void, status: ucs_status_t)>;
pub type ucp_send_nbx_callback_t = ::std::option::Option<
    unsafe extern "C" fn(
        request: *mut libc::c_void,
        status: ucs_status_t,
        user_data: *mut libc::c_void,
    ),
>;
pub type ucp_err_handler_cb_t = ::std::option::Option<
    unsafe extern "C" fn(arg: *mut libc::c_void, ep: ucp_ep_h, status: ucs_status_t),
>;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_err_handler {
    pub cb: ucp_err_handler_cb_t,
    pub arg: *mut libc::c_void,
}
impl Default for ucp_err_handler {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type ucp_err_handler_t = ucp_err_handler;
pub type ucp_listener_accept_callback_t =
    ::std::option::Option<unsafe extern "C" fn(ep: ucp_ep_h, arg: *mut libc::c_void)>;
pub type ucp_listener_conn_callback_t = ::std::option::Option<
    unsafe extern "C" fn(conn_request: ucp_conn_request_h, arg: *mut libc::c_void),
>;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_listener_conn_handler {
    pub cb: ucp_listener_conn_callback_t,
    pub arg: *mut libc::c_void,
}
impl Default for ucp_listener_conn_handler {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type ucp_listener_conn_handler_t = ucp_listener_conn_handler;
pub type ucp_stream_recv_callback_t = ::std::option::Option<
    unsafe extern "C" fn(request: *mut libc::c_void, status: ucs_status_t, length: usize),
>;
pub type ucp_stream_recv_nbx_callback_t = ::std::option::Option<
    unsafe extern "C" fn(
        request: *mut libc::c_void,
        status: ucs_status_t,
        length: usize,
        user_data: *mut libc::c_void,
    ),
>;
pub type ucp_tag_recv_callback_t = ::std::option::Option<
    unsafe extern "C" fn(
        request: *mut libc::c_void,
        status: ucs_status_t,
        info: *mut ucp_tag_recv_info_t,
    ),
>;
pub type ucp_tag_recv_nbx_callback_t = ::std::option::Option<
    unsafe extern "C" fn(
        request: *mut libc::c_void,
        status: ucs_status_t,
        tag_info: *const ucp_tag_recv_info_t,
        user_data: *mut libc::c_void,
    ),
>;
pub type ucp_am_recv_data_nbx_callback_t = ::std::option::Option<
    unsafe extern "C" fn(
        request: *mut libc::c_void,
        status: ucs_status_t,
        length: usize,
        user_data: *mut libc::c_void,
    ),
>;
pub const UCP_WAKEUP_RMA: ucp_wakeup_event_types = 1;
pub const UCP_WAKEUP_AMO: ucp_wakeup_event_types = 2;
pub const UCP_WAKEUP_TAG_SEND: ucp_wakeup_event_types = 4;
pub const UCP_WAKEUP_TAG_RECV: ucp_wakeup_event_types = 8;
pub const UCP_WAKEUP_TX: ucp_wakeup_event_types = 1024;
pub const UCP_WAKEUP_RX: ucp_wakeup_event_types = 2048;
pub const UCP_WAKEUP_EDGE: ucp_wakeup_event_types = 65536;
pub type ucp_wakeup_event_types = libc::c_uint;
pub use self::ucp_wakeup_event_types as ucp_wakeup_event_t;
pub type ucp_am_callback_t = ::std::option::Option<
    unsafe extern "C" fn(
        arg: *mut libc::c_void,
        data: *mut libc::c_void,
        length: usize,
        reply_ep: ucp_ep_h,
        flags: libc::c_uint,
    ) -> ucs_status_t,
>;
pub type ucp_am_recv_callback_t = ::std::option::Option<
    unsafe extern "C" fn(
        arg: *mut libc::c_void,
        header: *const libc::c_void,
        header_length: usize,
        data: *mut libc::c_void,
        length: usize,
        param: *const ucp_am_recv_param_t,
    ) -> ucs_status_t,
>;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_ep_params {
    pub field_mask: u64,
    pub address: *const ucp_address_t,
    pub err_mode: ucp_err_handling_mode_t,
    pub err_handler: ucp_err_handler_t,
    pub user_data: *mut libc::c_void,
    pub flags: libc::c_uint,
    pub sockaddr: ucs_sock_addr_t,
    pub conn_request: ucp_conn_request_h,
    pub name: *const libc::c_char,
    pub local_sockaddr: ucs_sock_addr_t,
}
impl Default for ucp_ep_params {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type ucp_ep_params_t = ucp_ep_params;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_transport_entry_t {
    pub transport_name: *const libc::c_char,
    pub device_name: *const libc::c_char,
}
impl Default for ucp_transport_entry_t {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_transports_t {
    pub entries: *mut ucp_transport_entry_t,
    pub num_entries: libc::c_uint,
    pub entry_size: usize,
}
impl Default for ucp_transports_t {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_device_local_mem_list {
    _unused: [u8; 0],
}
pub type ucp_device_local_mem_list_h = *mut ucp_device_local_mem_list;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_device_remote_mem_list {
    _unused: [u8; 0],
}
pub type ucp_device_remote_mem_list_h = *mut ucp_device_remote_mem_list;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_listener_accept_handler {
    pub cb: ucp_listener_accept_callback_t,
    pub arg: *mut libc::c_void,
}
impl Default for ucp_listener_accept_handler {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type ucp_listener_accept_handler_t = ucp_listener_accept_handler;
pub const UCP_ATOMIC_POST_OP_ADD: ucp_atomic_post_op_t = 0;
pub const UCP_ATOMIC_POST_OP_AND: ucp_atomic_post_op_t = 1;
pub const UCP_ATOMIC_POST_OP_OR: ucp_atomic_post_op_t = 2;
pub const UCP_ATOMIC_POST_OP_XOR: ucp_atomic_post_op_t = 3;
pub const UCP_ATOMIC_POST_OP_LAST: ucp_atomic_post_op_t = 4;
pub type ucp_atomic_post_op_t = libc::c_uint;
pub const UCP_ATOMIC_FETCH_OP_FADD: ucp_atomic_fetch_op_t = 0;
pub const UCP_ATOMIC_FETCH_OP_SWAP: ucp_atomic_fetch_op_t = 1;
pub const UCP_ATOMIC_FETCH_OP_CSWAP: ucp_atomic_fetch_op_t = 2;
pub const UCP_ATOMIC_FETCH_OP_FAND: ucp_atomic_fetch_op_t = 3;
pub const UCP_ATOMIC_FETCH_OP_FOR: ucp_atomic_fetch_op_t = 4;
pub const UCP_ATOMIC_FETCH_OP_FXOR: ucp_atomic_fetch_op_t = 5;
pub const UCP_ATOMIC_FETCH_OP_LAST: ucp_atomic_fetch_op_t = 6;
pub type ucp_atomic_fetch_op_t = libc::c_uint;
pub const UCP_EP_CLOSE_MODE_FORCE: ucp_ep_close_mode = 0;
pub const UCP_EP_CLOSE_MODE_FLUSH: ucp_ep_close_mode = 1;
pub type ucp_ep_close_mode = libc::c_uint;
pub const UCS_THREAD_MODE_SINGLE: ucs_thread_mode_t = 0;
pub const UCS_THREAD_MODE_SERIALIZED: ucs_thread_mode_t = 1;
pub const UCS_THREAD_MODE_MULTI: ucs_thread_mode_t = 2;
pub const UCS_THREAD_MODE_LAST: ucs_thread_mode_t = 3;
pub type ucs_thread_mode_t = libc::c_uint;
pub type ucs_cpu_mask_t = libc::c_ulong;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct ucs_cpu_set_t {
    pub ucs_bits: [ucs_cpu_mask_t; 16usize],
}
pub const UCP_PARAM_FIELD_FEATURES: ucp_params_field = 1;
pub const UCP_PARAM_FIELD_REQUEST_SIZE: ucp_params_field = 2;
pub const UCP_PARAM_FIELD_REQUEST_INIT: ucp_params_field = 4;
pub const UCP_PARAM_FIELD_REQUEST_CLEANUP: ucp_params_field = 8;
pub const UCP_PARAM_FIELD_TAG_SENDER_MASK: ucp_params_field = 16;
pub const UCP_PARAM_FIELD_MT_WORKERS_SHARED: ucp_params_field = 32;
pub const UCP_PARAM_FIELD_ESTIMATED_NUM_EPS: ucp_params_field = 64;
pub const UCP_PARAM_FIELD_ESTIMATED_NUM_PPN: ucp_params_field = 128;
pub const UCP_PARAM_FIELD_NAME: ucp_params_field = 256;
pub const UCP_PARAM_FIELD_NODE_LOCAL_ID: ucp_params_field = 512;
pub type ucp_params_field = libc::c_uint;
pub const UCP_FEATURE_TAG: ucp_feature = 1;
pub const UCP_FEATURE_RMA: ucp_feature = 2;
pub const UCP_FEATURE_AMO32: ucp_feature = 4;
pub const UCP_FEATURE_AMO64: ucp_feature = 8;
pub const UCP_FEATURE_WAKEUP: ucp_feature = 16;
pub const UCP_FEATURE_STREAM: ucp_feature = 32;
pub const UCP_FEATURE_AM: ucp_feature = 64;
pub const UCP_FEATURE_EXPORTED_MEMH: ucp_feature = 128;
pub const UCP_FEATURE_DEVICE: ucp_feature = 256;
pub type ucp_feature = libc::c_uint;
pub const UCP_WORKER_PARAM_FIELD_THREAD_MODE: ucp_worker_params_field = 1;
pub const UCP_WORKER_PARAM_FIELD_CPU_MASK: ucp_worker_params_field = 2;
pub const UCP_WORKER_PARAM_FIELD_EVENTS: ucp_worker_params_field = 4;
pub const UCP_WORKER_PARAM_FIELD_USER_DATA: ucp_worker_params_field = 8;
pub const UCP_WORKER_PARAM_FIELD_EVENT_FD: ucp_worker_params_field = 16;
pub const UCP_WORKER_PARAM_FIELD_FLAGS: ucp_worker_params_field = 32;
pub const UCP_WORKER_PARAM_FIELD_NAME: ucp_worker_params_field = 64;
pub const UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT: ucp_worker_params_field = 128;
pub const UCP_WORKER_PARAM_FIELD_CLIENT_ID: ucp_worker_params_field = 256;
pub type ucp_worker_params_field = libc::c_uint;
pub const UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK: ucp_worker_flags_t = 1;
pub type ucp_worker_flags_t = libc::c_uint;
pub const UCP_LISTENER_PARAM_FIELD_SOCK_ADDR: ucp_listener_params_field = 1;
pub const UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER: ucp_listener_params_field = 2;
pub const UCP_LISTENER_PARAM_FIELD_CONN_HANDLER: ucp_listener_params_field = 4;
pub type ucp_listener_params_field = libc::c_uint;
pub const UCP_WORKER_ADDRESS_FLAG_NET_ONLY: ucp_worker_address_flags_t = 1;
pub type ucp_worker_address_flags_t = libc::c_uint;
pub const UCP_EP_PARAM_FIELD_REMOTE_ADDRESS: ucp_ep_params_field = 1;
pub const UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE: ucp_ep_params_field = 2;
pub const UCP_EP_PARAM_FIELD_ERR_HANDLER: ucp_ep_params_field = 4;
pub const UCP_EP_PARAM_FIELD_USER_DATA: ucp_ep_params_field = 8;
pub const UCP_EP_PARAM_FIELD_SOCK_ADDR: ucp_ep_params_field = 16;
pub const UCP_EP_PARAM_FIELD_FLAGS: ucp_ep_params_field = 32;
pub const UCP_EP_PARAM_FIELD_CONN_REQUEST: ucp_ep_params_field = 64;
pub const UCP_EP_PARAM_FIELD_NAME: ucp_ep_params_field = 128;
pub const UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR: ucp_ep_params_field = 256;
pub type ucp_ep_params_field = libc::c_uint;
pub const UCP_EP_PARAMS_FLAGS_CLIENT_SERVER: ucp_ep_params_flags_field = 1;
pub const UCP_EP_PARAMS_FLAGS_NO_LOOPBACK: ucp_ep_params_flags_field = 2;
pub const UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID: ucp_ep_params_flags_field = 4;
pub type ucp_ep_params_flags_field = libc::c_uint;
pub const UCP_EP_CLOSE_FLAG_FORCE: ucp_ep_close_flags_t = 1;
pub type ucp_ep_close_flags_t = libc::c_uint;
pub const UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE: ucp_ep_perf_param_field = 1;
pub type ucp_ep_perf_param_field = libc::c_uint;
pub use self::ucp_ep_perf_param_field as ucp_ep_perf_param_field_t;
pub const UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME: ucp_ep_perf_attr_field = 1;
pub type ucp_ep_perf_attr_field = libc::c_uint;
pub use self::ucp_ep_perf_attr_field as ucp_ep_perf_attr_field_t;
pub const UCP_MEM_MAP_PARAM_FIELD_ADDRESS: ucp_mem_map_params_field = 1;
pub const UCP_MEM_MAP_PARAM_FIELD_LENGTH: ucp_mem_map_params_field = 2;
pub const UCP_MEM_MAP_PARAM_FIELD_FLAGS: ucp_mem_map_params_field = 4;
pub const UCP_MEM_MAP_PARAM_FIELD_PROT: ucp_mem_map_params_field = 8;
pub const UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE: ucp_mem_map_params_field = 16;
pub const UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER: ucp_mem_map_params_field = 32;
pub type ucp_mem_map_params_field = libc::c_uint;
pub const UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS: ucp_mem_advise_params_field = 1;
pub const UCP_MEM_ADVISE_PARAM_FIELD_LENGTH: ucp_mem_advise_params_field = 2;
pub const UCP_MEM_ADVISE_PARAM_FIELD_ADVICE: ucp_mem_advise_params_field = 4;
pub type ucp_mem_advise_params_field = libc::c_uint;
pub const UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL: ucp_lib_attr_field = 1;
pub type ucp_lib_attr_field = libc::c_uint;
pub const UCP_ATTR_FIELD_REQUEST_SIZE: ucp_context_attr_field = 1;
pub const UCP_ATTR_FIELD_THREAD_MODE: ucp_context_attr_field = 2;
pub const UCP_ATTR_FIELD_MEMORY_TYPES: ucp_context_attr_field = 4;
pub const UCP_ATTR_FIELD_NAME: ucp_context_attr_field = 8;
pub const UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE: ucp_context_attr_field = 16;
pub type ucp_context_attr_field = libc::c_uint;
pub const UCP_WORKER_ATTR_FIELD_THREAD_MODE: ucp_worker_attr_field = 1;
pub const UCP_WORKER_ATTR_FIELD_ADDRESS: ucp_worker_attr_field = 2;
pub const UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS: ucp_worker_attr_field = 4;
pub const UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER: ucp_worker_attr_field = 8;
pub const UCP_WORKER_ATTR_FIELD_NAME: ucp_worker_attr_field = 16;
pub const UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING: ucp_worker_attr_field = 32;
pub type ucp_worker_attr_field = libc::c_uint;
pub const UCP_WORKER_ADDRESS_ATTR_FIELD_UID: ucp_worker_address_attr_field = 1;
pub type ucp_worker_address_attr_field = libc::c_uint;
pub const UCP_LISTENER_ATTR_FIELD_SOCKADDR: ucp_listener_attr_field = 1;
pub type ucp_listener_attr_field = libc::c_uint;
pub const UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR: ucp_conn_request_attr_field = 1;
pub const UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID: ucp_conn_request_attr_field = 2;
pub type ucp_conn_request_attr_field = libc::c_uint;
pub const UCP_DATATYPE_CONTIG: ucp_dt_type = 0;
pub const UCP_DATATYPE_STRIDED: ucp_dt_type = 1;
pub const UCP_DATATYPE_IOV: ucp_dt_type = 2;
pub const UCP_DATATYPE_SGL: ucp_dt_type = 4;
pub const UCP_DATATYPE_GENERIC: ucp_dt_type = 7;
pub const UCP_DATATYPE_SHIFT: ucp_dt_type = 3;
pub const UCP_DATATYPE_CLASS_MASK: ucp_dt_type = 7;
pub type ucp_dt_type = libc::c_uint;
pub const UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE: ucp_datatype_attr_field = 1;
pub const UCP_DATATYPE_ATTR_FIELD_BUFFER: ucp_datatype_attr_field = 2;
pub const UCP_DATATYPE_ATTR_FIELD_COUNT: ucp_datatype_attr_field = 4;
pub type ucp_datatype_attr_field = libc::c_uint;
pub const UCP_MEM_MAP_NONBLOCK: _bindgen_ty_4 = 1;
pub const UCP_MEM_MAP_ALLOCATE: _bindgen_ty_4 = 2;
pub const UCP_MEM_MAP_FIXED: _bindgen_ty_4 = 4;
pub const UCP_MEM_MAP_SYMMETRIC_RKEY: _bindgen_ty_4 = 8;
pub const UCP_MEM_MAP_LOCK: _bindgen_ty_4 = 16;
pub type _bindgen_ty_4 = libc::c_uint;
pub const UCP_MEM_MAP_PROT_LOCAL_READ: _bindgen_ty_5 = 1;
pub const UCP_MEM_MAP_PROT_LOCAL_WRITE: _bindgen_ty_5 = 2;
pub const UCP_MEM_MAP_PROT_REMOTE_READ: _bindgen_ty_5 = 256;
pub const UCP_MEM_MAP_PROT_REMOTE_WRITE: _bindgen_ty_5 = 512;
pub type _bindgen_ty_5 = libc::c_uint;
pub const UCP_AM_FLAG_WHOLE_MSG: ucp_am_cb_flags = 1;
pub const UCP_AM_FLAG_PERSISTENT_DATA: ucp_am_cb_flags = 2;
pub type ucp_am_cb_flags = libc::c_uint;
pub const UCP_AM_SEND_FLAG_REPLY: ucp_send_am_flags = 1;
pub const UCP_AM_SEND_FLAG_EAGER: ucp_send_am_flags = 2;
pub const UCP_AM_SEND_FLAG_RNDV: ucp_send_am_flags = 4;
pub const UCP_AM_SEND_FLAG_COPY_HEADER: ucp_send_am_flags = 8;
pub const UCP_AM_SEND_REPLY: ucp_send_am_flags = 1;
pub type ucp_send_am_flags = libc::c_uint;
pub const UCP_CB_PARAM_FLAG_DATA: ucp_cb_param_flags = 1;
pub type ucp_cb_param_flags = libc::c_uint;
pub const UCP_ATOMIC_OP_ADD: ucp_atomic_op_t = 0;
pub const UCP_ATOMIC_OP_SWAP: ucp_atomic_op_t = 1;
pub const UCP_ATOMIC_OP_CSWAP: ucp_atomic_op_t = 2;
pub const UCP_ATOMIC_OP_AND: ucp_atomic_op_t = 3;
pub const UCP_ATOMIC_OP_OR: ucp_atomic_op_t = 4;
pub const UCP_ATOMIC_OP_XOR: ucp_atomic_op_t = 5;
pub const UCP_ATOMIC_OP_LAST: ucp_atomic_op_t = 6;
pub type ucp_atomic_op_t = libc::c_uint;
pub const UCP_STREAM_RECV_FLAG_WAITALL: ucp_stream_recv_flags_t = 1;
pub type ucp_stream_recv_flags_t = libc::c_uint;
pub const UCP_OP_ATTR_FIELD_REQUEST: ucp_op_attr_t = 1;
pub const UCP_OP_ATTR_FIELD_CALLBACK: ucp_op_attr_t = 2;
pub const UCP_OP_ATTR_FIELD_USER_DATA: ucp_op_attr_t = 4;
pub const UCP_OP_ATTR_FIELD_DATATYPE: ucp_op_attr_t = 8;
pub const UCP_OP_ATTR_FIELD_FLAGS: ucp_op_attr_t = 16;
pub const UCP_OP_ATTR_FIELD_REPLY_BUFFER: ucp_op_attr_t = 32;
pub const UCP_OP_ATTR_FIELD_MEMORY_TYPE: ucp_op_attr_t = 64;
pub const UCP_OP_ATTR_FIELD_RECV_INFO: ucp_op_attr_t = 128;
pub const UCP_OP_ATTR_FIELD_MEMH: ucp_op_attr_t = 256;
pub const UCP_OP_ATTR_FIELD_REMOTE_DATATYPE: ucp_op_attr_t = 512;
pub const UCP_OP_ATTR_FIELD_REMOTE: ucp_op_attr_t = 1024;
pub const UCP_OP_ATTR_FIELD_REMOTE_COUNT: ucp_op_attr_t = 2048;
pub const UCP_OP_ATTR_FLAG_NO_IMM_CMPL: ucp_op_attr_t = 65536;
pub const UCP_OP_ATTR_FLAG_FAST_CMPL: ucp_op_attr_t = 131072;
pub const UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL: ucp_op_attr_t = 262144;
pub const UCP_OP_ATTR_FLAG_MULTI_SEND: ucp_op_attr_t = 524288;
pub type ucp_op_attr_t = libc::c_uint;
pub const UCP_REQUEST_ATTR_FIELD_INFO_STRING: ucp_req_attr_field = 1;
pub const UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE: ucp_req_attr_field = 2;
pub const UCP_REQUEST_ATTR_FIELD_STATUS: ucp_req_attr_field = 4;
pub const UCP_REQUEST_ATTR_FIELD_MEM_TYPE: ucp_req_attr_field = 8;
pub type ucp_req_attr_field = libc::c_uint;
pub const UCP_AM_RECV_ATTR_FIELD_REPLY_EP: ucp_am_recv_attr_t = 1;
pub const UCP_AM_RECV_ATTR_FLAG_DATA: ucp_am_recv_attr_t = 65536;
pub const UCP_AM_RECV_ATTR_FLAG_RNDV: ucp_am_recv_attr_t = 131072;
pub type ucp_am_recv_attr_t = libc::c_uint;
pub const UCP_AM_HANDLER_PARAM_FIELD_ID: ucp_am_handler_param_field = 1;
pub const UCP_AM_HANDLER_PARAM_FIELD_FLAGS: ucp_am_handler_param_field = 2;
pub const UCP_AM_HANDLER_PARAM_FIELD_CB: ucp_am_handler_param_field = 4;
pub const UCP_AM_HANDLER_PARAM_FIELD_ARG: ucp_am_handler_param_field = 8;
pub type ucp_am_handler_param_field = libc::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_dt_iov {
    pub buffer: *mut libc::c_void,
    pub length: usize,
}
impl Default for ucp_dt_iov {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type ucp_dt_iov_t = ucp_dt_iov;
pub const UCP_DT_LOCAL_SGL_FIELD_BUFFERS: ucp_dt_local_sgl_field = 1;
pub const UCP_DT_LOCAL_SGL_FIELD_LENGTHS: ucp_dt_local_sgl_field = 2;
pub const UCP_DT_LOCAL_SGL_FIELD_MEMHS: ucp_dt_local_sgl_field = 4;
pub const UCP_DT_LOCAL_SGL_FIELD_COUNTS: ucp_dt_local_sgl_field = 8;
pub const UCP_DT_LOCAL_SGL_FIELD_STRIDES: ucp_dt_local_sgl_field = 16;
pub type ucp_dt_local_sgl_field = libc::c_uint;
pub const UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS: ucp_dt_remote_sgl_field = 1;
pub const UCP_DT_REMOTE_SGL_FIELD_LENGTHS: ucp_dt_remote_sgl_field = 2;
pub const UCP_DT_REMOTE_SGL_FIELD_RKEYS: ucp_dt_remote_sgl_field = 4;
pub type ucp_dt_remote_sgl_field = libc::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_dt_local_sgl_t {
    pub field_mask: u64,
    pub buffers: *const *mut libc::c_void,
    pub lengths: *const usize,
    pub memhs: *const ucp_mem_h,
    pub counts: *const usize,
    pub strides: *const usize,
}
impl Default for ucp_dt_local_sgl_t {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_dt_remote_sgl_t {
    pub field_mask: u64,
    pub remote_addrs: *const u64,
    pub lengths: *const usize,
    pub rkeys: *const ucp_rkey_h,
}
impl Default for ucp_dt_remote_sgl_t {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct ucp_generic_dt_ops {
    pub start_pack: ::std::option::Option<
        unsafe extern "C" fn(
            context: *mut libc::c_void,
            buffer: *const libc::c_void,
            count: usize,
        ) -> *mut libc::c_void,
    >,
    pub start_unpack: ::std::option::Option<
        unsafe extern "C" fn(
            context: *mut libc::c_void,
            buffer: *mut libc::c_void,
            count: usize,
        ) -> *mut libc::c_void,
    >,
    pub packed_size: ::std::option::Option<unsafe extern "C" fn(state: *mut libc::c_void) -> usize>,
    pub pack: ::std::option::Option<
        unsafe extern "C" fn(
            state: *mut libc::c_void,
            offset: usize,
            dest: *mut libc::c_void,
            max_length: usize,
        ) -> usize,
    >,
    pub unpack: ::std::option::Option<
        unsafe extern "C" fn(
            state: *mut libc::c_void,
            offset: usize,
            src: *const libc::c_void,
            length: usize,
        ) -> ucs_status_t,
    >,
    pub finish: ::std::option::Option<unsafe extern "C" fn(state: *mut libc::c_void)>,
}
pub type ucp_generic_dt_ops_t = ucp_generic_dt_ops;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_datatype_attr {
    pub field_mask: u64,
    pub packed_size: usize,
    pub buffer: *const libc::c_void,
    pub count: usize,
}
impl Default for ucp_datatype_attr {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type ucp_datatype_attr_t = ucp_datatype_attr;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_params {
    pub field_mask: u64,
    pub features: u64,
    pub request_size: usize,
    pub request_init: ucp_request_init_callback_t,
    pub request_cleanup: ucp_request_cleanup_callback_t,
    pub tag_sender_mask: u64,
    pub mt_workers_shared: libc::c_int,
    pub estimated_num_eps: usize,
    pub estimated_num_ppn: usize,
    pub name: *const libc::c_char,
    pub node_local_id: usize,
}
impl Default for ucp_params {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type ucp_params_t = ucp_params;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_lib_attr {
    pub field_mask: u64,
    pub max_thread_level: ucs_thread_mode_t,
}
impl Default for ucp_lib_attr {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type ucp_lib_attr_t = ucp_lib_attr;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_context_attr {
    pub field_mask: u64,
    pub request_size: usize,
    pub thread_mode: ucs_thread_mode_t,
    pub memory_types: u64,
    pub name: [libc::c_char; 32usize],
    pub device_counter_size: usize,
}
impl Default for ucp_context_attr {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type ucp_context_attr_t = ucp_context_attr;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_worker_attr {
    pub field_mask: u64,
    pub thread_mode: ucs_thread_mode_t,
    pub address_flags: u32,
    pub address: *mut ucp_address_t,
    pub address_length: usize,
    pub max_am_header: usize,
    pub name: [libc::c_char; 32usize],
    pub max_debug_string: usize,
}
impl Default for ucp_worker_attr {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type ucp_worker_attr_t = ucp_worker_attr;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct ucp_rkey_compare_params {
    pub field_mask: u64,
}
pub type ucp_rkey_compare_params_t = ucp_rkey_compare_params;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_worker_params {
    pub field_mask: u64,
    pub thread_mode: ucs_thread_mode_t,
    pub cpu_mask: ucs_cpu_set_t,
    pub events: libc::c_uint,
    pub user_data: *mut libc::c_void,
    pub event_fd: libc::c_int,
    pub flags: u64,
    pub name: *const libc::c_char,
    pub am_alignment: usize,
    pub client_id: u64,
}
impl Default for ucp_worker_params {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type ucp_worker_params_t = ucp_worker_params;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct ucp_worker_address_attr {
    pub field_mask: u64,
    pub worker_uid: u64,
}
pub type ucp_worker_address_attr_t = ucp_worker_address_attr;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct ucp_ep_evaluate_perf_param_t {
    pub field_mask: u64,
    pub message_size: usize,
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct ucp_ep_evaluate_perf_attr_t {
    pub field_mask: u64,
    pub estimated_time: f64,
}
#[repr(C)]
#[derive(Copy, Clone)]
pub struct ucp_listener_attr {
    pub field_mask: u64,
    pub sockaddr: sockaddr_storage,
}
impl Default for ucp_listener_attr {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type ucp_listener_attr_t = ucp_listener_attr;
#[repr(C)]
#[derive(Copy, Clone)]
pub struct ucp_conn_request_attr {
    pub field_mask: u64,
    pub client_address: sockaddr_storage,
    pub client_id: u64,
}
impl Default for ucp_conn_request_attr {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type ucp_conn_request_attr_t = ucp_conn_request_attr;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_listener_params {
    pub field_mask: u64,
    pub sockaddr: ucs_sock_addr_t,
    pub accept_handler: ucp_listener_accept_handler_t,
    pub conn_handler: ucp_listener_conn_handler_t,
}
impl Default for ucp_listener_params {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type ucp_listener_params_t = ucp_listener_params;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_stream_poll_ep {
    pub ep: ucp_ep_h,
    pub user_data: *mut libc::c_void,
    pub flags: libc::c_uint,
    pub reserved: [u8; 16usize],
}
impl Default for ucp_stream_poll_ep {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type ucp_stream_poll_ep_t = ucp_stream_poll_ep;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_mem_map_params {
    pub field_mask: u64,
    pub address: *mut libc::c_void,
    pub length: usize,
    pub flags: libc::c_uint,
    pub prot: libc::c_uint,
    pub memory_type: ucs_memory_type_t,
    pub exported_memh_buffer: *const libc::c_void,
}
impl Default for ucp_mem_map_params {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type ucp_mem_map_params_t = ucp_mem_map_params;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct ucp_tag_recv_info {
    pub sender_tag: ucp_tag_t,
    pub length: usize,
}
#[repr(C)]
#[derive(Copy, Clone)]
pub struct ucp_request_param_t {
    pub op_attr_mask: u32,
    pub flags: u32,
    pub request: *mut libc::c_void,
    pub cb: ucp_request_param_t__bindgen_ty_1,
    pub datatype: ucp_datatype_t,
    pub user_data: *mut libc::c_void,
    pub reply_buffer: *mut libc::c_void,
    pub memory_type: ucs_memory_type_t,
    pub recv_info: ucp_request_param_t__bindgen_ty_2,
    pub memh: ucp_mem_h,
    pub remote_datatype: ucp_datatype_t,
    pub remote: *const libc::c_void,
    pub remote_count: usize,
}
#[repr(C)]
#[derive(Copy, Clone)]
pub union ucp_request_param_t__bindgen_ty_1 {
    pub send: ucp_send_nbx_callback_t,
    pub recv: ucp_tag_recv_nbx_callback_t,
    pub recv_stream: ucp_stream_recv_nbx_callback_t,
    pub recv_am: ucp_am_recv_data_nbx_callback_t,
}
impl Default for ucp_request_param_t__bindgen_ty_1 {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Copy, Clone)]
pub union ucp_request_param_t__bindgen_ty_2 {
    pub length: *mut usize,
    pub tag_info: *mut ucp_tag_recv_info_t,
}
impl Default for ucp_request_param_t__bindgen_ty_2 {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
impl Default for ucp_request_param_t {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_request_attr_t {
    pub field_mask: u64,
    pub debug_string: *mut libc::c_char,
    pub debug_string_size: usize,
    pub status: ucs_status_t,
    pub mem_type: ucs_memory_type_t,
}
impl Default for ucp_request_attr_t {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_am_handler_param {
    pub field_mask: u64,
    pub id: libc::c_uint,
    pub flags: u32,
    pub cb: ucp_am_recv_callback_t,
    pub arg: *mut libc::c_void,
}
impl Default for ucp_am_handler_param {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type ucp_am_handler_param_t = ucp_am_handler_param;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_am_recv_param {
    pub recv_attr: u64,
    pub reply_ep: ucp_ep_h,
}
impl Default for ucp_am_recv_param {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub const UCP_MADV_NORMAL: ucp_mem_advice = 0;
pub const UCP_MADV_WILLNEED: ucp_mem_advice = 1;
pub type ucp_mem_advice = libc::c_uint;
pub use self::ucp_mem_advice as ucp_mem_advice_t;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ucp_mem_advise_params {
    pub field_mask: u64,
    pub address: *mut libc::c_void,
    pub length: usize,
    pub advice: ucp_mem_advice_t,
}
impl Default for ucp_mem_advise_params {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type ucp_mem_advise_params_t = ucp_mem_advise_params;
pub const UCP_MEMH_PACK_PARAM_FIELD_FLAGS: ucp_memh_pack_params_field = 1;
pub type ucp_memh_pack_params_field = libc::c_uint;
pub const UCP_MEMH_PACK_FLAG_EXPORT: ucp_memh_pack_flags = 1;
pub type ucp_memh_pack_flags = libc::c_uint;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct ucp_memh_pack_params {
    pub field_mask: u64,
    pub flags: u64,
}
pub type ucp_memh_pack_params_t = ucp_memh_pack_params;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct ucp_memh_buffer_release_params {
    pub field_mask: u64,
}
pub type ucp_memh_buffer_release_params_t = ucp_memh_buffer_release_params;
pub const UCP_EP_ATTR_FIELD_NAME: ucp_ep_attr_field = 1;
pub const UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR: ucp_ep_attr_field = 2;
pub const UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR: ucp_ep_attr_field = 4;
pub const UCP_EP_ATTR_FIELD_TRANSPORTS: ucp_ep_attr_field = 8;
pub const UCP_EP_ATTR_FIELD_USER_DATA: ucp_ep_attr_field = 16;
pub type ucp_ep_attr_field = libc::c_uint;
#[repr(C)]
#[derive(Copy, Clone)]
pub struct ucp_ep_attr {
    pub field_mask: u64,
    pub name: [libc::c_char; 32usize],
    pub local_sockaddr: sockaddr_storage,
    pub remote_sockaddr: sockaddr_storage,
    pub transports: ucp_transports_t,
    pub user_data: *mut libc::c_void,
}
impl Default for ucp_ep_attr {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type ucp_ep_attr_t = ucp_ep_attr;
pub const UCS_LOG_FUNC_RC_STOP: ucs_log_func_rc_t = 0;
pub const UCS_LOG_FUNC_RC_CONTINUE: ucs_log_func_rc_t = 1;
pub type ucs_log_func_rc_t = libc::c_uint;
functions!(
    #[required(abort)]
    fn ucs_status_string(status: ucs_status_t) -> *const libc::c_char;
    #[required(abort)]
    fn ucp_request_is_completed(request: *mut libc::c_void) -> libc::c_int;
    #[required(abort)]
    fn ucp_request_release(request: *mut libc::c_void);
    #[required(abort)]
    fn ucp_ep_destroy(ep: ucp_ep_h);
    #[required(status_pointer)]
    fn ucp_disconnect_nb(ep: ucp_ep_h) -> ucs_status_ptr_t;
    #[required(abort)]
    fn ucp_request_alloc(worker: ucp_worker_h) -> *mut libc::c_void;
    #[required(status)]
    fn ucp_request_test(request: *mut libc::c_void, info: *mut ucp_tag_recv_info_t)
    -> ucs_status_t;
    #[required(status)]
    fn ucp_rkey_pack(
        context: ucp_context_h,
        memh: ucp_mem_h,
        rkey_buffer_p: *mut *mut libc::c_void,
        size_p: *mut usize,
    ) -> ucs_status_t;
    #[required(abort)]
    fn ucp_rkey_buffer_release(rkey_buffer: *mut libc::c_void);
    #[required(status)]
    fn ucp_ep_flush(ep: ucp_ep_h) -> ucs_status_t;
    #[required(status)]
    fn ucp_worker_flush(worker: ucp_worker_h) -> ucs_status_t;
    #[required(status)]
    fn ucp_put(
        ep: ucp_ep_h,
        buffer: *const libc::c_void,
        length: usize,
        remote_addr: u64,
        rkey: ucp_rkey_h,
    ) -> ucs_status_t;
    #[required(status)]
    fn ucp_get(
        ep: ucp_ep_h,
        buffer: *mut libc::c_void,
        length: usize,
        remote_addr: u64,
        rkey: ucp_rkey_h,
    ) -> ucs_status_t;
    #[required(status)]
    fn ucp_atomic_add32(ep: ucp_ep_h, add: u32, remote_addr: u64, rkey: ucp_rkey_h)
    -> ucs_status_t;
    #[required(status)]
    fn ucp_atomic_add64(ep: ucp_ep_h, add: u64, remote_addr: u64, rkey: ucp_rkey_h)
    -> ucs_status_t;
    #[required(status)]
    fn ucp_atomic_fadd32(
        ep: ucp_ep_h,
        add: u32,
        remote_addr: u64,
        rkey: ucp_rkey_h,
        result: *mut u32,
    ) -> ucs_status_t;
    #[required(status)]
    fn ucp_atomic_fadd64(
        ep: ucp_ep_h,
        add: u64,
        remote_addr: u64,
        rkey: ucp_rkey_h,
        result: *mut u64,
    ) -> ucs_status_t;
    #[required(status)]
    fn ucp_atomic_swap32(
        ep: ucp_ep_h,
        swap: u32,
        remote_addr: u64,
        rkey: ucp_rkey_h,
        result: *mut u32,
    ) -> ucs_status_t;
    #[required(status)]
    fn ucp_atomic_swap64(
        ep: ucp_ep_h,
        swap: u64,
        remote_addr: u64,
        rkey: ucp_rkey_h,
        result: *mut u64,
    ) -> ucs_status_t;
    #[required(status)]
    fn ucp_atomic_cswap32(
        ep: ucp_ep_h,
        compare: u32,
        swap: u32,
        remote_addr: u64,
        rkey: ucp_rkey_h,
        result: *mut u32,
    ) -> ucs_status_t;
    #[required(status)]
    fn ucp_atomic_cswap64(
        ep: ucp_ep_h,
        compare: u64,
        swap: u64,
        remote_addr: u64,
        rkey: ucp_rkey_h,
        result: *mut u64,
    ) -> ucs_status_t;
    #[required(status_pointer)]
    fn ucp_ep_modify_nb(ep: ucp_ep_h, params: *const ucp_ep_params_t) -> ucs_status_ptr_t;
    #[required(status)]
    fn ucp_worker_get_address(
        worker: ucp_worker_h,
        address_p: *mut *mut ucp_address_t,
        address_length_p: *mut usize,
    ) -> ucs_status_t;
    #[required(status_pointer)]
    fn ucp_ep_close_nb(ep: ucp_ep_h, mode: libc::c_uint) -> ucs_status_ptr_t;
    #[required(status_pointer)]
    fn ucp_ep_flush_nb(
        ep: ucp_ep_h,
        flags: libc::c_uint,
        cb: ucp_send_callback_t,
    ) -> ucs_status_ptr_t;
    #[required(status)]
    fn ucp_worker_set_am_handler(
        worker: ucp_worker_h,
        id: u16,
        cb: ucp_am_callback_t,
        arg: *mut libc::c_void,
        flags: u32,
    ) -> ucs_status_t;
    #[required(status_pointer)]
    fn ucp_am_send_nb(
        ep: ucp_ep_h,
        id: u16,
        buffer: *const libc::c_void,
        count: usize,
        datatype: ucp_datatype_t,
        cb: ucp_send_callback_t,
        flags: libc::c_uint,
    ) -> ucs_status_ptr_t;
    #[required(status_pointer)]
    fn ucp_stream_send_nb(
        ep: ucp_ep_h,
        buffer: *const libc::c_void,
        count: usize,
        datatype: ucp_datatype_t,
        cb: ucp_send_callback_t,
        flags: libc::c_uint,
    ) -> ucs_status_ptr_t;
    #[required(status_pointer)]
    fn ucp_stream_recv_nb(
        ep: ucp_ep_h,
        buffer: *mut libc::c_void,
        count: usize,
        datatype: ucp_datatype_t,
        cb: ucp_stream_recv_callback_t,
        length: *mut usize,
        flags: libc::c_uint,
    ) -> ucs_status_ptr_t;
    #[required(status_pointer)]
    fn ucp_tag_send_nb(
        ep: ucp_ep_h,
        buffer: *const libc::c_void,
        count: usize,
        datatype: ucp_datatype_t,
        tag: ucp_tag_t,
        cb: ucp_send_callback_t,
    ) -> ucs_status_ptr_t;
    #[required(status)]
    fn ucp_tag_send_nbr(
        ep: ucp_ep_h,
        buffer: *const libc::c_void,
        count: usize,
        datatype: ucp_datatype_t,
        tag: ucp_tag_t,
        req: *mut libc::c_void,
    ) -> ucs_status_t;
    #[required(status_pointer)]
    fn ucp_tag_send_sync_nb(
        ep: ucp_ep_h,
        buffer: *const libc::c_void,
        count: usize,
        datatype: ucp_datatype_t,
        tag: ucp_tag_t,
        cb: ucp_send_callback_t,
    ) -> ucs_status_ptr_t;
    #[required(status_pointer)]
    fn ucp_tag_recv_nb(
        worker: ucp_worker_h,
        buffer: *mut libc::c_void,
        count: usize,
        datatype: ucp_datatype_t,
        tag: ucp_tag_t,
        tag_mask: ucp_tag_t,
        cb: ucp_tag_recv_callback_t,
    ) -> ucs_status_ptr_t;
    #[required(status)]
    fn ucp_tag_recv_nbr(
        worker: ucp_worker_h,
        buffer: *mut libc::c_void,
        count: usize,
        datatype: ucp_datatype_t,
        tag: ucp_tag_t,
        tag_mask: ucp_tag_t,
        req: *mut libc::c_void,
    ) -> ucs_status_t;
    #[required(status_pointer)]
    fn ucp_tag_msg_recv_nb(
        worker: ucp_worker_h,
        buffer: *mut libc::c_void,
        count: usize,
        datatype: ucp_datatype_t,
        message: ucp_tag_message_h,
        cb: ucp_tag_recv_callback_t,
    ) -> ucs_status_ptr_t;
    #[required(status)]
    fn ucp_put_nbi(
        ep: ucp_ep_h,
        buffer: *const libc::c_void,
        length: usize,
        remote_addr: u64,
        rkey: ucp_rkey_h,
    ) -> ucs_status_t;
    #[required(status_pointer)]
    fn ucp_put_nb(
        ep: ucp_ep_h,
        buffer: *const libc::c_void,
        length: usize,
        remote_addr: u64,
        rkey: ucp_rkey_h,
        cb: ucp_send_callback_t,
    ) -> ucs_status_ptr_t;
    #[required(status)]
    fn ucp_get_nbi(
        ep: ucp_ep_h,
        buffer: *mut libc::c_void,
        length: usize,
        remote_addr: u64,
        rkey: ucp_rkey_h,
    ) -> ucs_status_t;
    #[required(status_pointer)]
    fn ucp_get_nb(
        ep: ucp_ep_h,
        buffer: *mut libc::c_void,
        length: usize,
        remote_addr: u64,
        rkey: ucp_rkey_h,
        cb: ucp_send_callback_t,
    ) -> ucs_status_ptr_t;
    #[required(status)]
    fn ucp_atomic_post(
        ep: ucp_ep_h,
        opcode: ucp_atomic_post_op_t,
        value: u64,
        op_size: usize,
        remote_addr: u64,
        rkey: ucp_rkey_h,
    ) -> ucs_status_t;
    #[required(status_pointer)]
    fn ucp_atomic_fetch_nb(
        ep: ucp_ep_h,
        opcode: ucp_atomic_fetch_op_t,
        value: u64,
        result: *mut libc::c_void,
        op_size: usize,
        remote_addr: u64,
        rkey: ucp_rkey_h,
        cb: ucp_send_callback_t,
    ) -> ucs_status_ptr_t;
    #[required(status_pointer)]
    fn ucp_worker_flush_nb(
        worker: ucp_worker_h,
        flags: libc::c_uint,
        cb: ucp_send_callback_t,
    ) -> ucs_status_ptr_t;
    #[required(status)]
    fn ucp_lib_query(attr: *mut ucp_lib_attr_t) -> ucs_status_t;
    #[required(status, _guarded)]
    fn ucp_config_read(
        env_prefix: *const libc::c_char,
        filename: *const libc::c_char,
        config_p: *mut *mut ucp_config_t,
    ) -> ucs_status_t;
    #[required(abort)]
    fn ucp_config_release(config: *mut ucp_config_t);
    #[required(status)]
    fn ucp_config_modify(
        config: *mut ucp_config_t,
        name: *const libc::c_char,
        value: *const libc::c_char,
    ) -> ucs_status_t;
    #[required(abort)]
    fn ucp_config_print(
        config: *const ucp_config_t,
        stream: *mut FILE,
        title: *const libc::c_char,
        print_flags: ucs_config_print_flags_t,
    );
    #[required(abort)]
    fn ucp_get_version(
        major_version: *mut libc::c_uint,
        minor_version: *mut libc::c_uint,
        release_number: *mut libc::c_uint,
    );
    #[required(abort)]
    fn ucp_get_version_string() -> *const libc::c_char;
    #[required(status, _guarded)]
    fn ucp_init_version(
        api_major_version: libc::c_uint,
        api_minor_version: libc::c_uint,
        params: *const ucp_params_t,
        config: *const ucp_config_t,
        context_p: *mut ucp_context_h,
    ) -> ucs_status_t;
    #[required(abort)]
    fn ucp_cleanup(context_p: ucp_context_h);
    #[required(status)]
    fn ucp_context_query(context_p: ucp_context_h, attr: *mut ucp_context_attr_t) -> ucs_status_t;
    #[optional(status)]
    fn ucp_rkey_compare(
        worker: ucp_worker_h,
        rkey1: ucp_rkey_h,
        rkey2: ucp_rkey_h,
        params: *const ucp_rkey_compare_params_t,
        result: *mut libc::c_int,
    ) -> ucs_status_t;
    #[required(abort)]
    fn ucp_context_print_info(context: ucp_context_h, stream: *mut FILE);
    #[required(status)]
    fn ucp_worker_create(
        context: ucp_context_h,
        params: *const ucp_worker_params_t,
        worker_p: *mut ucp_worker_h,
    ) -> ucs_status_t;
    #[required(abort)]
    fn ucp_worker_destroy(worker: ucp_worker_h);
    #[required(status)]
    fn ucp_worker_query(worker: ucp_worker_h, attr: *mut ucp_worker_attr_t) -> ucs_status_t;
    #[required(abort)]
    fn ucp_worker_print_info(worker: ucp_worker_h, stream: *mut FILE);
    #[required(abort)]
    fn ucp_worker_release_address(worker: ucp_worker_h, address: *mut ucp_address_t);
    #[required(status)]
    fn ucp_worker_address_query(
        address: *mut ucp_address_t,
        attr: *mut ucp_worker_address_attr_t,
    ) -> ucs_status_t;
    #[required(abort)]
    fn ucp_worker_progress(worker: ucp_worker_h) -> libc::c_uint;
    #[required(abort)]
    fn ucp_stream_worker_poll(
        worker: ucp_worker_h,
        poll_eps: *mut ucp_stream_poll_ep_t,
        max_eps: usize,
        flags: libc::c_uint,
    ) -> isize;
    #[required(status)]
    fn ucp_worker_get_efd(worker: ucp_worker_h, fd: *mut libc::c_int) -> ucs_status_t;
    #[required(status)]
    fn ucp_worker_wait(worker: ucp_worker_h) -> ucs_status_t;
    #[required(abort)]
    fn ucp_worker_wait_mem(worker: ucp_worker_h, address: *mut libc::c_void);
    #[required(status)]
    fn ucp_worker_arm(worker: ucp_worker_h) -> ucs_status_t;
    #[required(status)]
    fn ucp_worker_signal(worker: ucp_worker_h) -> ucs_status_t;
    #[required(status)]
    fn ucp_listener_create(
        worker: ucp_worker_h,
        params: *const ucp_listener_params_t,
        listener_p: *mut ucp_listener_h,
    ) -> ucs_status_t;
    #[required(abort)]
    fn ucp_listener_destroy(listener: ucp_listener_h);
    #[required(status)]
    fn ucp_listener_query(listener: ucp_listener_h, attr: *mut ucp_listener_attr_t)
    -> ucs_status_t;
    #[required(status)]
    fn ucp_conn_request_query(
        conn_request: ucp_conn_request_h,
        attr: *mut ucp_conn_request_attr_t,
    ) -> ucs_status_t;
    #[required(status)]
    fn ucp_request_query(request: *mut libc::c_void, attr: *mut ucp_request_attr_t)
    -> ucs_status_t;
    #[required(status)]
    fn ucp_ep_create(
        worker: ucp_worker_h,
        params: *const ucp_ep_params_t,
        ep_p: *mut ucp_ep_h,
    ) -> ucs_status_t;
    #[required(status_pointer)]
    fn ucp_ep_close_nbx(ep: ucp_ep_h, param: *const ucp_request_param_t) -> ucs_status_ptr_t;
    #[required(status)]
    fn ucp_listener_reject(
        listener: ucp_listener_h,
        conn_request: ucp_conn_request_h,
    ) -> ucs_status_t;
    #[required(abort)]
    fn ucp_ep_print_info(ep: ucp_ep_h, stream: *mut FILE);
    #[required(status_pointer)]
    fn ucp_ep_flush_nbx(ep: ucp_ep_h, param: *const ucp_request_param_t) -> ucs_status_ptr_t;
    #[required(status)]
    fn ucp_ep_evaluate_perf(
        ep: ucp_ep_h,
        param: *const ucp_ep_evaluate_perf_param_t,
        attr: *mut ucp_ep_evaluate_perf_attr_t,
    ) -> ucs_status_t;
    #[required(status)]
    fn ucp_mem_map(
        context: ucp_context_h,
        params: *const ucp_mem_map_params_t,
        memh_p: *mut ucp_mem_h,
    ) -> ucs_status_t;
    #[required(status)]
    fn ucp_mem_unmap(context: ucp_context_h, memh: ucp_mem_h) -> ucs_status_t;
    #[required(status)]
    fn ucp_mem_query(memh: ucp_mem_h, attr: *mut ucp_mem_attr_t) -> ucs_status_t;
    #[required(abort)]
    fn ucp_mem_print_info(mem_spec: *const libc::c_char, context: ucp_context_h, stream: *mut FILE);
    #[required(status)]
    fn ucp_mem_advise(
        context: ucp_context_h,
        memh: ucp_mem_h,
        params: *mut ucp_mem_advise_params_t,
    ) -> ucs_status_t;
    #[optional(status)]
    fn ucp_memh_pack(
        memh: ucp_mem_h,
        params: *const ucp_memh_pack_params_t,
        buffer_p: *mut *mut libc::c_void,
        buffer_size_p: *mut usize,
    ) -> ucs_status_t;
    #[optional(abort)]
    fn ucp_memh_buffer_release(
        buffer: *mut libc::c_void,
        params: *const ucp_memh_buffer_release_params_t,
    );
    #[required(status)]
    fn ucp_ep_rkey_unpack(
        ep: ucp_ep_h,
        rkey_buffer: *const libc::c_void,
        rkey_p: *mut ucp_rkey_h,
    ) -> ucs_status_t;
    #[required(status)]
    fn ucp_rkey_ptr(rkey: ucp_rkey_h, raddr: u64, addr_p: *mut *mut libc::c_void) -> ucs_status_t;
    #[required(abort)]
    fn ucp_rkey_destroy(rkey: ucp_rkey_h);
    #[required(status)]
    fn ucp_worker_set_am_recv_handler(
        worker: ucp_worker_h,
        param: *const ucp_am_handler_param_t,
    ) -> ucs_status_t;
    #[required(status_pointer)]
    fn ucp_am_send_nbx(
        ep: ucp_ep_h,
        id: libc::c_uint,
        header: *const libc::c_void,
        header_length: usize,
        buffer: *const libc::c_void,
        count: usize,
        param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;
    #[required(status_pointer)]
    fn ucp_am_recv_data_nbx(
        worker: ucp_worker_h,
        data_desc: *mut libc::c_void,
        buffer: *mut libc::c_void,
        count: usize,
        param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;
    #[required(abort)]
    fn ucp_am_data_release(worker: ucp_worker_h, data: *mut libc::c_void);
    #[required(status_pointer)]
    fn ucp_stream_send_nbx(
        ep: ucp_ep_h,
        buffer: *const libc::c_void,
        count: usize,
        param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;
    #[required(status_pointer)]
    fn ucp_tag_send_nbx(
        ep: ucp_ep_h,
        buffer: *const libc::c_void,
        count: usize,
        tag: ucp_tag_t,
        param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;
    #[required(status_pointer)]
    fn ucp_tag_send_sync_nbx(
        ep: ucp_ep_h,
        buffer: *const libc::c_void,
        count: usize,
        tag: ucp_tag_t,
        param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;
    #[required(status_pointer)]
    fn ucp_stream_recv_nbx(
        ep: ucp_ep_h,
        buffer: *mut libc::c_void,
        count: usize,
        length: *mut usize,
        param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;
    #[required(status_pointer)]
    fn ucp_stream_recv_data_nb(ep: ucp_ep_h, length: *mut usize) -> ucs_status_ptr_t;
    #[required(status_pointer)]
    fn ucp_tag_recv_nbx(
        worker: ucp_worker_h,
        buffer: *mut libc::c_void,
        count: usize,
        tag: ucp_tag_t,
        tag_mask: ucp_tag_t,
        param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;
    #[required(abort)]
    fn ucp_tag_probe_nb(
        worker: ucp_worker_h,
        tag: ucp_tag_t,
        tag_mask: ucp_tag_t,
        remove: libc::c_int,
        info: *mut ucp_tag_recv_info_t,
    ) -> ucp_tag_message_h;
    #[required(status_pointer)]
    fn ucp_tag_msg_recv_nbx(
        worker: ucp_worker_h,
        buffer: *mut libc::c_void,
        count: usize,
        message: ucp_tag_message_h,
        param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;
    #[required(status_pointer)]
    fn ucp_put_nbx(
        ep: ucp_ep_h,
        buffer: *const libc::c_void,
        count: usize,
        remote_addr: u64,
        rkey: ucp_rkey_h,
        param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;
    #[required(status_pointer)]
    fn ucp_get_nbx(
        ep: ucp_ep_h,
        buffer: *mut libc::c_void,
        count: usize,
        remote_addr: u64,
        rkey: ucp_rkey_h,
        param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;
    #[required(status_pointer)]
    fn ucp_atomic_op_nbx(
        ep: ucp_ep_h,
        opcode: ucp_atomic_op_t,
        buffer: *const libc::c_void,
        count: usize,
        remote_addr: u64,
        rkey: ucp_rkey_h,
        param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;
    #[required(status)]
    fn ucp_request_check_status(request: *mut libc::c_void) -> ucs_status_t;
    #[required(status)]
    fn ucp_tag_recv_request_test(
        request: *mut libc::c_void,
        info: *mut ucp_tag_recv_info_t,
    ) -> ucs_status_t;
    #[required(status)]
    fn ucp_stream_recv_request_test(
        request: *mut libc::c_void,
        length_p: *mut usize,
    ) -> ucs_status_t;
    #[required(abort)]
    fn ucp_request_cancel(worker: ucp_worker_h, request: *mut libc::c_void);
    #[required(abort)]
    fn ucp_stream_data_release(ep: ucp_ep_h, data: *mut libc::c_void);
    #[required(abort)]
    fn ucp_request_free(request: *mut libc::c_void);
    #[required(status)]
    fn ucp_dt_create_generic(
        ops: *const ucp_generic_dt_ops_t,
        context: *mut libc::c_void,
        datatype_p: *mut ucp_datatype_t,
    ) -> ucs_status_t;
    #[required(abort)]
    fn ucp_dt_destroy(datatype: ucp_datatype_t);
    #[optional(status)]
    fn ucp_dt_query(datatype: ucp_datatype_t, attr: *mut ucp_datatype_attr_t) -> ucs_status_t;
    #[required(status)]
    fn ucp_worker_fence(worker: ucp_worker_h) -> ucs_status_t;
    #[required(status_pointer)]
    fn ucp_worker_flush_nbx(
        worker: ucp_worker_h,
        param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t;
    #[required(status)]
    fn ucp_ep_query(ep: ucp_ep_h, attr: *mut ucp_ep_attr_t) -> ucs_status_t;
    #[required(abort)]
    fn ucs_debug_disable_signal(signum: libc::c_int);
    #[required(status)]
    fn ucs_global_opts_set_value(
        name: *const libc::c_char,
        value: *const libc::c_char,
    ) -> ucs_status_t;
    #[required(status)]
    fn ucs_global_opts_get_value(
        name: *const libc::c_char,
        value: *mut libc::c_char,
        max: usize,
    ) -> ucs_status_t;
    #[required(abort)]
    fn ucs_log_dispatch(
        file: *const libc::c_char,
        line: libc::c_uint,
        function: *const libc::c_char,
        level: ucs_log_level_t,
        comp_conf: *mut ucs_log_component_config_t,
        format: *const libc::c_char,
        ...
    );
    #[required(abort)]
    fn ucs_log_flush();
    #[required(abort)]
    fn ucs_log_get_buffer_size() -> usize;
    #[required(abort)]
    fn ucs_log_push_handler(handler: ucs_log_func_t);
    #[required(abort)]
    fn ucs_log_pop_handler();
    #[required(abort)]
    fn ucs_log_num_handlers() -> libc::c_uint;
);
