//! The C compiler agrees with the bindings.

use ucx_sys::*;

use crate::common::{self, layouts};

const HEADERS: &str = "
#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>
";

fn include() -> std::path::PathBuf {
    support::native("ucx/libucx/include")
}

#[test]
fn the_snapshot_is_what_the_pinned_headers_give() {
    common::assert_snapshot_is_current(&include());
}

#[test]
fn constants_match_the_headers() {
    common::assert_in_c(&include(), HEADERS, &common::constants());
}

#[test]
fn sizes_and_offsets_match_the_headers() {
    let facts = layouts! {
        ucs_sock_addr: addr addrlen;
        ucs_log_component_config: log_level name file_filter;
        ucp_mem_attr: field_mask address length mem_type;
        ucp_err_handler: cb arg;
        ucp_listener_conn_handler: cb arg;
        ucp_ep_params: field_mask address err_mode err_handler user_data flags sockaddr
            conn_request name local_sockaddr;
        ucp_transport_entry_t: transport_name device_name;
        ucp_transports_t: entries num_entries entry_size;
        ucp_listener_accept_handler: cb arg;
        ucs_cpu_set_t: ucs_bits;
        ucp_dt_iov: buffer length;
        ucp_dt_local_sgl_t: field_mask buffers lengths memhs counts strides;
        ucp_dt_remote_sgl_t: field_mask remote_addrs lengths rkeys;
        ucp_generic_dt_ops: start_pack start_unpack packed_size pack unpack finish;
        ucp_datatype_attr: field_mask packed_size buffer count;
        ucp_params: field_mask features request_size request_init request_cleanup tag_sender_mask
            mt_workers_shared estimated_num_eps estimated_num_ppn name node_local_id;
        ucp_lib_attr: field_mask max_thread_level;
        ucp_context_attr: field_mask request_size thread_mode memory_types name
            device_counter_size;
        ucp_worker_attr: field_mask thread_mode address_flags address address_length
            max_am_header name max_debug_string;
        ucp_rkey_compare_params: field_mask;
        ucp_worker_params: field_mask thread_mode cpu_mask events user_data event_fd flags name
            am_alignment client_id;
        ucp_worker_address_attr: field_mask worker_uid;
        ucp_ep_evaluate_perf_param_t: field_mask message_size;
        ucp_ep_evaluate_perf_attr_t: field_mask estimated_time;
        ucp_listener_attr: field_mask sockaddr;
        ucp_conn_request_attr: field_mask client_address client_id;
        ucp_listener_params: field_mask sockaddr accept_handler conn_handler;
        ucp_stream_poll_ep: ep user_data flags reserved;
        ucp_mem_map_params: field_mask address length flags prot memory_type exported_memh_buffer;
        ucp_tag_recv_info: sender_tag length;
        ucp_request_param_t: op_attr_mask flags request cb datatype user_data reply_buffer
            memory_type recv_info memh remote_datatype remote remote_count;
        ucp_request_attr_t: field_mask debug_string debug_string_size status mem_type;
        ucp_am_handler_param: field_mask id flags cb arg;
        ucp_am_recv_param: recv_attr reply_ep;
        ucp_mem_advise_params: field_mask address length advice;
        ucp_memh_pack_params: field_mask flags;
        ucp_memh_buffer_release_params: field_mask;
        ucp_ep_attr: field_mask name local_sockaddr remote_sockaddr transports user_data;
    };
    common::assert_every_structure_is_among(&facts);
    common::assert_in_c(&include(), HEADERS, &facts);
}

#[test]
fn hand_translated_macros_match_the_headers() {
    let mut facts = vec![
        (
            "ucp_dt_make_contig(24)".to_owned(),
            ucp_dt_make_contig(24).into(),
        ),
        ("ucp_dt_make_iov()".to_owned(), ucp_dt_make_iov().into()),
    ];
    for value in [0, 4096, -1, -80, -100, -101_isize] {
        let pointer = value as ucs_status_ptr_t;
        facts.extend([
            (
                format!("UCS_PTR_IS_ERR({value}L)"),
                UCS_PTR_IS_ERR(pointer).into(),
            ),
            (
                format!("UCS_PTR_IS_PTR({value}L)"),
                UCS_PTR_IS_PTR(pointer).into(),
            ),
            (
                format!("UCS_PTR_STATUS({value}L)"),
                UCS_PTR_STATUS(pointer).into(),
            ),
        ]);
    }
    common::assert_in_c(&include(), HEADERS, &facts);
}
