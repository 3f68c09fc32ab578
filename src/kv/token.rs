//! A secret that two exchanges prove to each other without sending it.

use std::env;
use std::os::unix::ffi::OsStrExt;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::{Error, ErrorKind, Result};

pub(super) const VARIABLE: &str = "XFERGUARD_TOKEN";

pub(super) type Nonce = [u8; 32];

/// It is not `Debug`, so that nothing logs it.
pub(super) struct Token(Vec<u8>);

/// Whose proof it is. Neither side's can pass for the other's.
#[derive(Clone, Copy)]
pub(super) enum Prover {
    Client,
    Server,
}

/// The random numbers of one handshake, which make its proofs useless in any other.
pub(super) struct Nonces {
    pub server: Nonce,
    pub client: Nonce,
}

impl Token {
    /// White space round it, such as a secret file's last newline, is no part of it, nor is a byte order mark.
    pub fn new(bytes: &[u8]) -> Result<Self> {
        let is_blank = |each: char| each.is_whitespace() || each == '\u{feff}';
        let trimmed = str::from_utf8(bytes).map_or(bytes.trim_ascii(), |text| {
            text.trim_matches(is_blank).as_bytes()
        });
        match trimmed {
            [] => Err(Error::new(ErrorKind::InvalidInput, "the token is empty")),
            bytes => Ok(Self(bytes.into())),
        }
    }

    /// An empty variable is no token.
    pub fn from_environment() -> Option<Self> {
        Self::new(env::var_os(VARIABLE)?.as_bytes()).ok()
    }

    pub fn prove(&self, prover: Prover, nonces: &Nonces) -> Vec<u8> {
        self.mac(prover, nonces).finalize().into_bytes().to_vec()
    }

    /// Compares in constant time.
    pub fn verifies(&self, prover: Prover, nonces: &Nonces, proof: &[u8]) -> bool {
        self.mac(prover, nonces).verify_slice(proof).is_ok()
    }

    fn mac(&self, prover: Prover, nonces: &Nonces) -> Hmac<Sha256> {
        Hmac::<Sha256>::new_from_slice(&self.0)
            .expect("HMAC takes a key of any length")
            .chain_update(match prover {
                Prover::Client => "xferguard client",
                Prover::Server => "xferguard server",
            })
            .chain_update(nonces.server)
            .chain_update(nonces.client)
    }
}

pub(super) fn nonce() -> Result<Nonce> {
    let mut nonce = Nonce::default();
    getrandom::fill(&mut nonce)
        .map_err(|error| Error::new(ErrorKind::Io, format!("cannot draw a nonce: {error}")))?;
    Ok(nonce)
}

#[test]
fn a_pasted_token_is_the_clean_one() {
    for pasted in ["\u{feff}secret\r\n", " secret\u{a0}"] {
        assert_eq!(&*Token::new(pasted.as_bytes()).unwrap().0, b"secret");
    }
}
