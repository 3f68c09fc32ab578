//! The first three messages of a connection, in which each side proves that it has the token.

use std::env;
use std::net::SocketAddr;

use super::message::{Greeting, Proof};
use super::stream::{Stream, receive, send};
use super::token::{Nonce, Nonces, Prover, Token, VARIABLE, nonce};
use crate::{Error, ErrorKind, Result};

/// What an exchange asks of its peers, whichever side dials.
pub(super) struct Authentication {
    pub token: Option<Token>,
    /// Whether a peer without the token will do.
    pub allows_anyone: bool,
}

impl Authentication {
    pub fn new(token: Option<&[u8]>, allows_anyone: bool) -> Result<Self> {
        let token = token.map(Token::new).transpose()?;
        Ok(Self {
            token: token.or_else(Token::from_environment),
            allows_anyone,
        })
    }

    /// Refuses a listener that other hosts could reach unasked.
    pub fn check_listener(&self, addr: SocketAddr) -> Result<()> {
        if self.token.is_some() || self.allows_anyone || addr.ip().to_canonical().is_loopback() {
            return Ok(());
        }
        let state = env::var_os(VARIABLE).map_or("not set", |_| "empty");
        let text = format!(
            "whoever reaches {addr} could read the whole pool, and {VARIABLE} is {state}: give every peer the same token, or allow anyone (`allow_anyone`, `--allow-anyone`)"
        );
        Err(Error::new(ErrorKind::InvalidInput, text))
    }

    pub async fn as_client(&self, socket: &mut impl Stream) -> Result<()> {
        let nonces = Nonces {
            server: receive::<Greeting>(socket).await?.0?.nonce,
            client: nonce()?,
        };
        let proof = Proof {
            nonce: nonces.client,
            mac: self.prove(Prover::Client, &nonces),
        };
        send(socket, &Greeting(Ok(proof))).await?;
        let theirs = receive::<Greeting>(socket).await?.0?;
        if self.needs_proof() && !self.verifies(Prover::Server, &nonces, &theirs.mac) {
            let text = "the server does not have this side's token: give both the same, or neither";
            return Err(Error::new(ErrorKind::Refused, text));
        }
        Ok(())
    }

    /// The server's first message, and the caller's answer.
    pub async fn challenge(socket: &mut impl Stream) -> Result<(Nonce, Proof)> {
        let (nonce, mac) = (nonce()?, Vec::new());
        send(socket, &Greeting(Ok(Proof { nonce, mac }))).await?;
        Ok((nonce, receive::<Greeting>(socket).await?.0?))
    }

    pub async fn as_server(
        &self,
        socket: &mut impl Stream,
        server: Nonce,
        theirs: Proof,
    ) -> Result<()> {
        let greeting = |mac| Greeting(Ok(Proof { nonce: server, mac }));
        let nonces = Nonces {
            server,
            client: theirs.nonce,
        };
        if self.verifies(Prover::Client, &nonces, &theirs.mac) {
            return send(socket, &greeting(self.prove(Prover::Server, &nonces))).await;
        }
        // A stranger gets no proof, against which it could try guesses at leisure.
        if !self.needs_proof() {
            return send(socket, &greeting(Vec::new())).await;
        }
        let why = match theirs.mac[..] {
            [] => format!("the server needs a token: set {VARIABLE} to its own"),
            _ => "the client's token is not the server's".into(),
        };
        let error = Error::new(ErrorKind::Refused, why);
        send(socket, &Greeting(Err(error.clone()))).await?;
        Err(error)
    }

    fn needs_proof(&self) -> bool {
        self.token.is_some() && !self.allows_anyone
    }

    fn prove(&self, prover: Prover, nonces: &Nonces) -> Vec<u8> {
        let proof = self.token.as_ref().map(|token| token.prove(prover, nonces));
        proof.unwrap_or_default()
    }

    fn verifies(&self, prover: Prover, nonces: &Nonces, mac: &[u8]) -> bool {
        (self.token.as_ref()).is_some_and(|token| token.verifies(prover, nonces, mac))
    }
}
