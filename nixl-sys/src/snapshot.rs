pub const NIXL_CAPI_SUCCESS: nixl_capi_status_t = 0;
pub const NIXL_CAPI_ERROR_INVALID_PARAM: nixl_capi_status_t = -1;
pub const NIXL_CAPI_ERROR_BACKEND: nixl_capi_status_t = -2;
pub const NIXL_CAPI_ERROR_INVALID_STATE: nixl_capi_status_t = -3;
pub const NIXL_CAPI_ERROR_EXCEPTION: nixl_capi_status_t = -4;
pub const NIXL_CAPI_IN_PROG: nixl_capi_status_t = 1;
pub const NIXL_CAPI_ERROR_NO_TELEMETRY: nixl_capi_status_t = -5;
pub const NIXL_CAPI_ERROR_NOT_FOUND: nixl_capi_status_t = -6;
pub type nixl_capi_status_t = libc::c_int;
pub const NIXL_CAPI_MEM_DRAM: nixl_capi_mem_type_t = 0;
pub const NIXL_CAPI_MEM_VRAM: nixl_capi_mem_type_t = 1;
pub const NIXL_CAPI_MEM_BLOCK: nixl_capi_mem_type_t = 2;
pub const NIXL_CAPI_MEM_OBJECT: nixl_capi_mem_type_t = 3;
pub const NIXL_CAPI_MEM_FILE: nixl_capi_mem_type_t = 4;
pub const NIXL_CAPI_MEM_UNKNOWN: nixl_capi_mem_type_t = 5;
pub type nixl_capi_mem_type_t = libc::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nixl_capi_agent_s {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nixl_capi_params_s {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nixl_capi_mem_list_s {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nixl_capi_string_list_s {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nixl_capi_backend_s {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nixl_capi_opt_args_s {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nixl_capi_param_iter_s {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nixl_capi_xfer_dlist_s {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nixl_capi_xfer_dlist_handle_s {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nixl_capi_reg_dlist_s {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nixl_capi_xfer_req_s {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nixl_capi_notif_map_s {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nixl_capi_query_resp_list_s {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nixl_capi_remote_dlist_s {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nixl_capi_mem_view_s {
    _unused: [u8; 0],
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct nixl_capi_xfer_telemetry_s {
    pub start_time_us: u64,
    pub post_duration_us: u64,
    pub xfer_duration_us: u64,
    pub total_bytes: u64,
    pub desc_count: u64,
}
pub type nixl_capi_agent_t = *mut nixl_capi_agent_s;
pub type nixl_capi_params_t = *mut nixl_capi_params_s;
pub type nixl_capi_mem_list_t = *mut nixl_capi_mem_list_s;
pub type nixl_capi_string_list_t = *mut nixl_capi_string_list_s;
pub type nixl_capi_backend_t = *mut nixl_capi_backend_s;
pub type nixl_capi_opt_args_t = *mut nixl_capi_opt_args_s;
pub type nixl_capi_param_iter_t = *mut nixl_capi_param_iter_s;
pub type nixl_capi_xfer_dlist_t = *mut nixl_capi_xfer_dlist_s;
pub type nixl_capi_xfer_dlist_handle_t = *mut nixl_capi_xfer_dlist_handle_s;
pub type nixl_capi_reg_dlist_t = *mut nixl_capi_reg_dlist_s;
pub type nixl_capi_xfer_req_t = *mut nixl_capi_xfer_req_s;
pub type nixl_capi_notif_map_t = *mut nixl_capi_notif_map_s;
pub type nixl_capi_query_resp_list_t = *mut nixl_capi_query_resp_list_s;
pub type nixl_capi_remote_dlist_t = *mut nixl_capi_remote_dlist_s;
pub type nixl_capi_mem_view_t = *mut nixl_capi_mem_view_s;
pub const NIXL_CAPI_THREAD_SYNC_NONE: nixl_capi_thread_sync_t = 0;
pub const NIXL_CAPI_THREAD_SYNC_STRICT: nixl_capi_thread_sync_t = 1;
pub const NIXL_CAPI_THREAD_SYNC_RW: nixl_capi_thread_sync_t = 2;
pub const NIXL_CAPI_THREAD_SYNC_DEFAULT: nixl_capi_thread_sync_t = 0;
pub type nixl_capi_thread_sync_t = libc::c_uint;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct nixl_capi_agent_config_s {
    pub enable_prog_thread: bool,
    pub enable_listen_thread: bool,
    pub listen_port: libc::c_int,
    pub thread_sync: nixl_capi_thread_sync_t,
    pub num_workers: libc::c_uint,
    pub pthr_delay_us: u64,
    pub lthr_delay_us: u64,
    pub capture_telemetry: bool,
}
impl Default for nixl_capi_agent_config_s {
    fn default() -> Self {
        let mut s = ::std::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::std::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub type nixl_capi_agent_config_t = nixl_capi_agent_config_s;
pub const NIXL_CAPI_XFER_OP_READ: nixl_capi_xfer_op_t = 0;
pub const NIXL_CAPI_XFER_OP_WRITE: nixl_capi_xfer_op_t = 1;
pub type nixl_capi_xfer_op_t = libc::c_uint;
pub const NIXL_CAPI_COST_ANALYTICAL_BACKEND: nixl_capi_cost_t = 0;
pub type nixl_capi_cost_t = libc::c_uint;
pub type nixl_capi_xfer_telemetry_t = *mut nixl_capi_xfer_telemetry_s;
functions!(
    #[required(status, _guarded)]
    fn nixl_capi_create_configured_agent(
        name: *const libc::c_char,
        cfg: *const nixl_capi_agent_config_t,
        agent: *mut nixl_capi_agent_t,
    ) -> nixl_capi_status_t;
    #[required(status, _guarded)]
    fn nixl_capi_create_agent(
        name: *const libc::c_char,
        agent: *mut nixl_capi_agent_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_destroy_agent(agent: nixl_capi_agent_t) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_get_local_md(
        agent: nixl_capi_agent_t,
        data: *mut *mut libc::c_void,
        len: *mut usize,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_get_local_partial_md(
        agent: nixl_capi_agent_t,
        descs: nixl_capi_reg_dlist_t,
        data: *mut *mut libc::c_void,
        len: *mut usize,
        opt_args: nixl_capi_opt_args_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_load_remote_md(
        agent: nixl_capi_agent_t,
        data: *const libc::c_void,
        len: usize,
        agent_name: *mut *mut libc::c_char,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_invalidate_remote_md(
        agent: nixl_capi_agent_t,
        remote_agent: *const libc::c_char,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_invalidate_local_md(
        agent: nixl_capi_agent_t,
        opt_args: nixl_capi_opt_args_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_check_remote_md(
        agent: nixl_capi_agent_t,
        remote_name: *const libc::c_char,
        descs: nixl_capi_xfer_dlist_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_send_local_md(
        agent: nixl_capi_agent_t,
        opt_args: nixl_capi_opt_args_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_send_local_partial_md(
        agent: nixl_capi_agent_t,
        descs: nixl_capi_reg_dlist_t,
        opt_args: nixl_capi_opt_args_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_fetch_remote_md(
        agent: nixl_capi_agent_t,
        remote_name: *const libc::c_char,
        opt_args: nixl_capi_opt_args_t,
    ) -> nixl_capi_status_t;
    #[required(status, _guarded)]
    fn nixl_capi_get_available_plugins(
        agent: nixl_capi_agent_t,
        plugins: *mut nixl_capi_string_list_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_destroy_string_list(list: nixl_capi_string_list_t) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_string_list_size(
        list: nixl_capi_string_list_t,
        size: *mut usize,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_string_list_get(
        list: nixl_capi_string_list_t,
        index: usize,
        str_: *mut *const libc::c_char,
    ) -> nixl_capi_status_t;
    #[required(status, _guarded)]
    fn nixl_capi_get_plugin_params(
        agent: nixl_capi_agent_t,
        plugin_name: *const libc::c_char,
        mems: *mut nixl_capi_mem_list_t,
        params: *mut nixl_capi_params_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_destroy_mem_list(list: nixl_capi_mem_list_t) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_destroy_params(params: nixl_capi_params_t) -> nixl_capi_status_t;
    #[required(status, _guarded)]
    fn nixl_capi_create_backend(
        agent: nixl_capi_agent_t,
        plugin_name: *const libc::c_char,
        params: nixl_capi_params_t,
        backend: *mut nixl_capi_backend_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_destroy_backend(backend: nixl_capi_backend_t) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_get_backend_params(
        agent: nixl_capi_agent_t,
        backend: nixl_capi_backend_t,
        mems: *mut nixl_capi_mem_list_t,
        params: *mut nixl_capi_params_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_create_opt_args(args: *mut nixl_capi_opt_args_t) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_destroy_opt_args(args: nixl_capi_opt_args_t) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_opt_args_add_backend(
        args: nixl_capi_opt_args_t,
        backend: nixl_capi_backend_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_opt_args_set_notif_msg(
        args: nixl_capi_opt_args_t,
        data: *const libc::c_void,
        len: usize,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_opt_args_get_notif_msg(
        args: nixl_capi_opt_args_t,
        data: *mut *mut libc::c_void,
        len: *mut usize,
    ) -> nixl_capi_status_t;
    #[optional(status)]
    fn nixl_capi_opt_args_set_custom_param(
        args: nixl_capi_opt_args_t,
        data: *const libc::c_void,
        len: usize,
    ) -> nixl_capi_status_t;
    #[optional(status)]
    fn nixl_capi_opt_args_get_custom_param(
        args: nixl_capi_opt_args_t,
        data: *mut *mut libc::c_void,
        len: *mut usize,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_opt_args_set_has_notif(
        args: nixl_capi_opt_args_t,
        has_notif: bool,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_opt_args_get_has_notif(
        args: nixl_capi_opt_args_t,
        has_notif: *mut bool,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_opt_args_set_skip_desc_merge(
        args: nixl_capi_opt_args_t,
        skip_merge: bool,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_opt_args_get_skip_desc_merge(
        args: nixl_capi_opt_args_t,
        skip_merge: *mut bool,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_opt_args_set_ip_addr(
        args: nixl_capi_opt_args_t,
        ip_addr: *const libc::c_char,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_opt_args_set_port(args: nixl_capi_opt_args_t, port: u16) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_create_params(params: *mut nixl_capi_params_t) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_params_add(
        params: nixl_capi_params_t,
        key: *const libc::c_char,
        value: *const libc::c_char,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_params_is_empty(
        params: nixl_capi_params_t,
        is_empty: *mut bool,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_params_create_iterator(
        params: nixl_capi_params_t,
        iter: *mut nixl_capi_param_iter_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_params_iterator_next(
        iter: nixl_capi_param_iter_t,
        key: *mut *const libc::c_char,
        value: *mut *const libc::c_char,
        has_next: *mut bool,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_params_destroy_iterator(iter: nixl_capi_param_iter_t) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_mem_list_is_empty(
        list: nixl_capi_mem_list_t,
        is_empty: *mut bool,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_mem_list_size(list: nixl_capi_mem_list_t, size: *mut usize) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_mem_list_get(
        list: nixl_capi_mem_list_t,
        index: usize,
        mem_type: *mut nixl_capi_mem_type_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_mem_type_to_string(
        mem_type: nixl_capi_mem_type_t,
        str_: *mut *const libc::c_char,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_register_mem(
        agent: nixl_capi_agent_t,
        dlist: nixl_capi_reg_dlist_t,
        opt_args: nixl_capi_opt_args_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_deregister_mem(
        agent: nixl_capi_agent_t,
        dlist: nixl_capi_reg_dlist_t,
        opt_args: nixl_capi_opt_args_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_agent_make_connection(
        agent: nixl_capi_agent_t,
        remote_agent: *const libc::c_char,
        opt_args: nixl_capi_opt_args_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_prep_xfer_dlist(
        agent: nixl_capi_agent_t,
        agent_name: *const libc::c_char,
        descs: nixl_capi_xfer_dlist_t,
        dlist_hndl: *mut nixl_capi_xfer_dlist_handle_t,
        opt_args: nixl_capi_opt_args_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_release_xfer_dlist_handle(
        agent: nixl_capi_agent_t,
        dlist_handle: nixl_capi_xfer_dlist_handle_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_make_xfer_req(
        agent: nixl_capi_agent_t,
        operation: nixl_capi_xfer_op_t,
        local_descs: nixl_capi_xfer_dlist_handle_t,
        local_indices: *const libc::c_int,
        local_indices_count: usize,
        remote_descs: nixl_capi_xfer_dlist_handle_t,
        remote_indices: *const libc::c_int,
        remote_indices_count: usize,
        req_hndl: *mut nixl_capi_xfer_req_t,
        opt_args: nixl_capi_opt_args_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_get_notifs(
        agent: nixl_capi_agent_t,
        notif_map: nixl_capi_notif_map_t,
        opt_args: nixl_capi_opt_args_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_create_notif_map(notif_map: *mut nixl_capi_notif_map_t) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_destroy_notif_map(notif_map: nixl_capi_notif_map_t) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_gen_notif(
        agent: nixl_capi_agent_t,
        remote_agent: *const libc::c_char,
        data: *const libc::c_void,
        len: usize,
        opt_args: nixl_capi_opt_args_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_create_xfer_req(
        agent: nixl_capi_agent_t,
        operation: nixl_capi_xfer_op_t,
        local_descs: nixl_capi_xfer_dlist_t,
        remote_descs: nixl_capi_xfer_dlist_t,
        remote_agent: *const libc::c_char,
        req_hndl: *mut nixl_capi_xfer_req_t,
        opt_args: nixl_capi_opt_args_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_estimate_xfer_cost(
        agent: nixl_capi_agent_t,
        req_hndl: nixl_capi_xfer_req_t,
        opt_args: nixl_capi_opt_args_t,
        duration_us: *mut i64,
        err_margin_us: *mut i64,
        method: *mut nixl_capi_cost_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_post_xfer_req(
        agent: nixl_capi_agent_t,
        req_hndl: nixl_capi_xfer_req_t,
        opt_args: nixl_capi_opt_args_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_get_xfer_status(
        agent: nixl_capi_agent_t,
        req_hndl: nixl_capi_xfer_req_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_query_xfer_backend(
        agent: nixl_capi_agent_t,
        req_hndl: nixl_capi_xfer_req_t,
        backend: *mut nixl_capi_backend_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_release_xfer_req(
        agent: nixl_capi_agent_t,
        req: nixl_capi_xfer_req_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_destroy_xfer_req(req: nixl_capi_xfer_req_t) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_create_xfer_dlist(
        mem_type: nixl_capi_mem_type_t,
        dlist: *mut nixl_capi_xfer_dlist_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_destroy_xfer_dlist(dlist: nixl_capi_xfer_dlist_t) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_xfer_dlist_get_type(
        dlist: nixl_capi_xfer_dlist_t,
        mem_type: *mut nixl_capi_mem_type_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_xfer_dlist_add_desc(
        dlist: nixl_capi_xfer_dlist_t,
        addr: usize,
        len: usize,
        dev_id: u64,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_xfer_dlist_desc_count(
        dlist: nixl_capi_xfer_dlist_t,
        count: *mut usize,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_xfer_dlist_len(
        dlist: nixl_capi_xfer_dlist_t,
        len: *mut usize,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_xfer_dlist_is_empty(
        dlist: nixl_capi_xfer_dlist_t,
        is_empty: *mut bool,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_xfer_dlist_trim(dlist: nixl_capi_xfer_dlist_t) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_xfer_dlist_rem_desc(
        dlist: nixl_capi_xfer_dlist_t,
        index: libc::c_int,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_xfer_dlist_clear(dlist: nixl_capi_xfer_dlist_t) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_xfer_dlist_resize(
        dlist: nixl_capi_xfer_dlist_t,
        new_size: usize,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_xfer_dlist_print(dlist: nixl_capi_xfer_dlist_t) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_create_reg_dlist(
        mem_type: nixl_capi_mem_type_t,
        dlist: *mut nixl_capi_reg_dlist_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_destroy_reg_dlist(dlist: nixl_capi_reg_dlist_t) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_reg_dlist_get_type(
        dlist: nixl_capi_reg_dlist_t,
        mem_type: *mut nixl_capi_mem_type_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_reg_dlist_add_desc(
        dlist: nixl_capi_reg_dlist_t,
        addr: usize,
        len: usize,
        dev_id: u64,
        metadata: *const libc::c_void,
        metadata_len: usize,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_reg_dlist_desc_count(
        dlist: nixl_capi_reg_dlist_t,
        count: *mut usize,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_reg_dlist_is_empty(
        dlist: nixl_capi_reg_dlist_t,
        is_empty: *mut bool,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_reg_dlist_trim(dlist: nixl_capi_reg_dlist_t) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_reg_dlist_rem_desc(
        dlist: nixl_capi_reg_dlist_t,
        index: libc::c_int,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_reg_dlist_clear(dlist: nixl_capi_reg_dlist_t) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_reg_dlist_resize(
        dlist: nixl_capi_reg_dlist_t,
        new_size: usize,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_reg_dlist_print(dlist: nixl_capi_reg_dlist_t) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_notif_map_size(map: nixl_capi_notif_map_t, size: *mut usize)
    -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_notif_map_get_agent_at(
        map: nixl_capi_notif_map_t,
        index: usize,
        agent_name: *mut *const libc::c_char,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_notif_map_get_notifs_size(
        map: nixl_capi_notif_map_t,
        agent_name: *const libc::c_char,
        size: *mut usize,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_notif_map_get_notif(
        map: nixl_capi_notif_map_t,
        agent_name: *const libc::c_char,
        index: usize,
        data: *mut *const libc::c_void,
        len: *mut usize,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_notif_map_clear(map: nixl_capi_notif_map_t) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_create_query_resp_list(
        list: *mut nixl_capi_query_resp_list_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_destroy_query_resp_list(list: nixl_capi_query_resp_list_t) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_query_resp_list_size(
        list: nixl_capi_query_resp_list_t,
        size: *mut usize,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_query_resp_list_has_value(
        list: nixl_capi_query_resp_list_t,
        index: usize,
        has_value: *mut bool,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_query_resp_list_get_params(
        list: nixl_capi_query_resp_list_t,
        index: usize,
        params: *mut nixl_capi_params_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_query_mem(
        agent: nixl_capi_agent_t,
        descs: nixl_capi_reg_dlist_t,
        resp: nixl_capi_query_resp_list_t,
        opt_args: nixl_capi_opt_args_t,
    ) -> nixl_capi_status_t;
    #[optional(status)]
    fn nixl_capi_prep_mem_view_local(
        agent: nixl_capi_agent_t,
        descs: nixl_capi_xfer_dlist_t,
        mvh: *mut nixl_capi_mem_view_t,
        opt_args: nixl_capi_opt_args_t,
    ) -> nixl_capi_status_t;
    #[optional(status)]
    fn nixl_capi_prep_mem_view_remote(
        agent: nixl_capi_agent_t,
        descs: nixl_capi_remote_dlist_t,
        mvh: *mut nixl_capi_mem_view_t,
        opt_args: nixl_capi_opt_args_t,
    ) -> nixl_capi_status_t;
    #[optional(status)]
    fn nixl_capi_create_remote_dlist(
        mem_type: nixl_capi_mem_type_t,
        dlist: *mut nixl_capi_remote_dlist_t,
    ) -> nixl_capi_status_t;
    #[optional(status)]
    fn nixl_capi_destroy_remote_dlist(dlist: nixl_capi_remote_dlist_t) -> nixl_capi_status_t;
    #[optional(status)]
    fn nixl_capi_remote_dlist_add_desc(
        dlist: nixl_capi_remote_dlist_t,
        addr: usize,
        len: usize,
        dev_id: u64,
        remote_agent: *const libc::c_char,
    ) -> nixl_capi_status_t;
    #[optional(status)]
    fn nixl_capi_release_mem_view(
        agent: nixl_capi_agent_t,
        mvh: nixl_capi_mem_view_t,
    ) -> nixl_capi_status_t;
    #[required(status)]
    fn nixl_capi_get_xfer_telemetry(
        agent: nixl_capi_agent_t,
        req_hndl: nixl_capi_xfer_req_t,
        telemetry: nixl_capi_xfer_telemetry_t,
    ) -> nixl_capi_status_t;
    #[required(yes)]
    fn nixl_capi_is_stub() -> bool;
);
