//! The blocks of one request: a lease, or one from each of several groups.

/// One lease `L`, or an array or vector of them, each from the pool of another
/// [group](super::ExchangeBuilder::group). A transfer gives back what it took, in the same order.
pub trait Leases<L>: Convert<L> + Send + 'static {}

/// Seals [`Leases`].
pub trait Convert<L> {
    fn into_leases(self) -> Vec<L>;

    /// `leases` came from `into_leases` of this type.
    fn from_leases(leases: Vec<L>) -> Self;
}

impl<L, T: Convert<L> + Send + 'static> Leases<L> for T {}

impl<L> Convert<L> for L {
    fn into_leases(self) -> Vec<L> {
        vec![self]
    }

    fn from_leases(mut leases: Vec<L>) -> Self {
        leases.remove(0)
    }
}

impl<L> Convert<L> for Vec<L> {
    fn into_leases(self) -> Vec<L> {
        self
    }

    fn from_leases(leases: Vec<L>) -> Self {
        leases
    }
}

impl<L, const N: usize> Convert<L> for [L; N] {
    fn into_leases(self) -> Vec<L> {
        self.into()
    }

    fn from_leases(leases: Vec<L>) -> Self {
        let array = leases.try_into().ok();
        array.expect("as many leases come back as went in")
    }
}
