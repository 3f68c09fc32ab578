//! Reads the values of UCX's settings as UCX does.

/// A size such as `65536`, `64k` or `1MB`.
pub fn parse_size(text: &str) -> Option<u32> {
    let text = text.trim().to_ascii_lowercase();
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = match &text[digits.len()..] {
        "" | "b" => 1,
        "k" | "kb" => 1 << 10,
        "m" | "mb" => 1 << 20,
        _ => return None,
    };
    digits.parse::<u32>().ok()?.checked_mul(unit)
}

/// Whether a switch is off.
pub fn is_off(text: &str) -> bool {
    ["n", "no", "off", "0"].contains(&&*text.trim().to_ascii_lowercase())
}

/// Whether a `TLS` list admits a transport that goes by any of `names`.
pub fn allows(list: Option<&str>, names: &[&str]) -> bool {
    let list = list.unwrap_or("all");
    let mut items = list.trim_start_matches('^').split(',');
    let listed = items.any(|item| item == "all" || names.contains(&item.trim_start_matches('\\')));
    listed != list.starts_with('^')
}

#[test]
fn transport_lists_are_read_as_ucx_reads_them() {
    let cma = |list| allows(list, &["cma", "sm"]);
    assert!(cma(None) && cma(Some("all")) && cma(Some("tcp,sm")) && cma(Some("^tcp")));
    assert!(!cma(Some("tcp")) && !cma(Some("^ib,cma")) && !cma(Some("tcp,cuda_ipc")));
}
