//! Layouts, shapes and envelopes inside a service's own messages, in a text and a binary format.

use std::fmt::Debug;
use std::fs;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use xferguard::kv::{Identity, Order, Shape};
use xferguard::{Access, Layout, Location, Window};

fn sample(name: &str) -> Vec<u8> {
    let path = format!("{}/tests/stored/{name}", env!("CARGO_MANIFEST_DIR"));
    fs::read(path).unwrap()
}

fn travels<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: &T) {
    let text = serde_json::to_string(value).unwrap();
    assert_eq!(serde_json::from_str::<T>(&text).unwrap(), *value);
    let bytes = bincode::serialize(value).unwrap();
    assert_eq!(bincode::deserialize::<T>(&bytes).unwrap(), *value);
}

fn refusal<T: DeserializeOwned + Debug>(value: serde_json::Value) -> String {
    serde_json::from_value::<T>(value).unwrap_err().to_string()
}

fn travels_sealed<T: Serialize + DeserializeOwned + PartialEq + Debug>(
    name: &str,
    from_bytes: fn(&[u8]) -> xferguard::Result<T>,
) {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "type")]
    enum Message<T> {
        Hello { value: T },
    }

    let envelope = sample(name);
    let value = from_bytes(&envelope).unwrap();
    travels(&value);
    let binary = bincode::serialize(&value).unwrap();
    assert_eq!(binary, bincode::serialize(&envelope).unwrap());
    let message = Message::Hello { value };
    let json = serde_json::to_value(&message).unwrap();
    // `XFG` in Base64.
    assert!(json["value"].as_str().unwrap().starts_with("WEZH"));
    assert_eq!(Message::deserialize(&json).unwrap(), message);

    let mut damaged = vec![envelope[..envelope.len() - 1].to_vec(), Vec::new()];
    for index in 0..envelope.len() {
        damaged.push(envelope.clone());
        damaged.last_mut().unwrap()[index] ^= 4;
    }
    for bytes in damaged {
        let refused = bincode::deserialize::<T>(&bincode::serialize(&bytes).unwrap());
        let expected = from_bytes(&bytes).unwrap_err();
        assert_eq!(refused.unwrap_err().to_string(), expected.to_string());
    }
    assert!(refusal::<T>(json!("not Base64")).contains("not Base64"));
    assert!(refusal::<T>(json!("AAAAAAAA")).contains("not an xferguard envelope"));
    assert!(refusal::<T>(json!({"export": 1})).contains("expected an envelope"));
}

#[test]
fn addresses_descriptors_and_metadata_travel_only_as_checked_envelopes() {
    travels_sealed("ucx-address-tcp", ucx::Address::from_bytes);
    travels_sealed("ucx-descriptor-strided", ucx::Descriptor::from_bytes);
    travels_sealed("nixl-metadata-tcp", nixl::Metadata::from_bytes);
    travels_sealed("nixl-descriptor-gpu", nixl::Descriptor::from_bytes);
}

#[test]
fn layouts_and_shapes_travel_as_fields_and_are_checked() {
    let layout = Layout::paged(8, 96).with_parts(2).with_regions(3);
    let layout = layout.with_strides(512, 128);
    let shape = Shape::new().with_model("m").with_layers(3).with_heads(8);
    let shape = shape.with_head_size(5).with_tokens(16).with_shard(1, 4);
    let shape = shape.with_element_bytes(7).with_order(Order::HeadsFirst);
    let window = Window::all().parts(0..2).runs(1..3, 4, 5);
    let identity = json!({"name": "prefill", "engine": "Nixl", "shapes": [shape], "label": [7]});
    let identity: Identity = serde_json::from_value(identity).unwrap();
    assert_eq!((identity.name(), identity.shape()), ("prefill", &shape));
    let place = (Access::Write, Location::Cuda(1));
    let fields = (layout, shape.clone(), window, place, identity);
    travels(&fields);
    // These are what 0.2.0 wrote.
    let (text, bytes) = (sample("fields.json"), sample("fields.bincode"));
    assert_eq!(fields, serde_json::from_slice(&text).unwrap());
    assert_eq!(fields, bincode::deserialize(&bytes).unwrap());

    let mut overlapping = json!(layout);
    assert_eq!(overlapping["part_bytes"], 96);
    overlapping["part_stride"] = json!(95);
    assert!(refusal::<Layout>(overlapping).contains("overlap"));
    assert!(refusal::<Shape>(json!(shape.with_shard(4, 4))).contains("cannot be sharded"));
}
