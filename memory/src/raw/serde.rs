//! What the `serde` feature adds to the types of every crate.

/// Implements `Serialize` and `Deserialize` through a type's `to_bytes` and `from_bytes`, if this
/// crate has the `serde` feature.
#[cfg(feature = "serde")]
#[doc(hidden)]
#[macro_export]
macro_rules! serde_as_envelope {
    ($($type:ty),*) => {$(const _: () = {
        use $crate::engine::serialize::{deserialize, serde, serialize};

        /// Writes the envelope of `to_bytes`: as Base64 in a human-readable format, and else as bytes.
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serialize(&self.to_bytes(), serializer)
            }
        }

        /// Checks the envelope as `from_bytes` does.
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Self::from_bytes(&deserialize(deserializer)?).map_err(serde::de::Error::custom)
            }
        }
    };)*};
}

#[cfg(not(feature = "serde"))]
#[doc(hidden)]
#[macro_export]
macro_rules! serde_as_envelope {
    ($($type:ty),*) => {};
}

/// Implements `Deserialize` for a struct that must pass its `check`. The fields are in their
/// declared order, which is that of the derived `Serialize`.
#[doc(hidden)]
#[macro_export]
macro_rules! deserialize_checked {
    ($name:ident { $($field:ident: $type:ty),* $(,)? }) => {
        /// Refuses a value that could not be used.
        #[cfg(feature = "serde")]
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                #[derive(serde::Deserialize)]
                struct $name {
                    $($field: $type),*
                }
                let $name { $($field),* } = serde::Deserialize::deserialize(deserializer)?;
                let this = Self { $($field),* };
                this.check().map_err(serde::de::Error::custom)?;
                Ok(this)
            }
        }
    };
}

/// An envelope's bytes in any format.
#[cfg(feature = "serde")]
pub mod serialize {
    use std::fmt;

    use base64::prelude::{BASE64_STANDARD, Engine};
    pub use serde;
    use serde::de::{Error, SeqAccess, Visitor};
    use serde::{Deserializer, Serializer};

    /// Writes Base64 in a human-readable format, and else bytes.
    pub fn serialize<S: Serializer>(envelope: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        match serializer.is_human_readable() {
            true => serializer.serialize_str(&BASE64_STANDARD.encode(envelope)),
            false => serializer.serialize_bytes(envelope),
        }
    }

    /// Reads what [`serialize`] wrote.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        match deserializer.is_human_readable() {
            true => deserializer.deserialize_str(Envelope),
            false => deserializer.deserialize_byte_buf(Envelope),
        }
    }

    /// Takes every form, since within a tagged enum or a flattened struct serde calls any format
    /// human-readable.
    struct Envelope;

    impl<'de> Visitor<'de> for Envelope {
        type Value = Vec<u8>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an envelope, as bytes or as Base64")
        }

        fn visit_str<E: Error>(self, text: &str) -> Result<Vec<u8>, E> {
            let decoded = BASE64_STANDARD.decode(text);
            decoded.map_err(|why| E::custom(format_args!("the envelope is not Base64: {why}")))
        }

        fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<Vec<u8>, E> {
            Ok(bytes.to_vec())
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut bytes: A) -> Result<Vec<u8>, A::Error> {
            std::iter::from_fn(|| bytes.next_element().transpose()).collect()
        }
    }
}
