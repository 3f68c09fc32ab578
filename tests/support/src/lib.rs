//! Peer processes and probes for the tests.
