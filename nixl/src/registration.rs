//! Registered pools, and their exports.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use memory::engine::raw_pool;
use memory::{Access, Exposed, Host, Place, Pool, Private, Result, Visibility};

use crate::driver::Running;
use crate::format::envelope::Descriptor;
use crate::info::Domains;
use crate::operation::Completion;
use crate::queues::{Op, Resource, Token};
use crate::view::MemoryView;

/// A pool that is registered with an agent. It dereferences to the pool.
///
/// Dropping the last clone refuses new transfers. The pool is deregistered, and can be freed, only
/// when those under way have settled and its exports have ended.
#[doc(alias = "nixl_capi_deregister_mem")]
pub struct Registration<V: Visibility = Private, P: Place = Host> {
    pool: Pool<V, P>,
    pub(crate) domains: Domains,
    held: Arc<RegistrationInner>,
}

struct RegistrationInner {
    /// One for each engine that has the pool.
    _tokens: Vec<Token>,
    running: Arc<Running>,
}

/// Lets peers that have its [`Descriptor`] reach a pool.
///
/// Dropping the last clone revokes it, without waiting.
#[derive(Clone)]
pub struct Export(Arc<ExportInner>);

struct ExportInner {
    descriptor: Descriptor,
    /// It was in raw metadata, which the engine forgets with the export.
    plain: AtomicBool,
    _token: Token,
    registration: Arc<RegistrationInner>,
}

impl<V: Visibility, P: Place> Registration<V, P> {
    pub(crate) fn new(
        running: Arc<Running>,
        pool: Pool<V, P>,
        tokens: Vec<Token>,
        domains: Domains,
    ) -> Self {
        Self {
            pool,
            domains,
            held: Arc::new(RegistrationInner {
                _tokens: tokens,
                running,
            }),
        }
    }

    /// A view of the pool's regions, for a GPU kernel that uses NIXL's device API.
    #[doc(alias = "nixl_capi_prep_mem_view_local")]
    pub fn view(&self) -> Result<MemoryView> {
        let view = self.held.running.lock()?.local_view(raw_pool(&self.pool))?;
        Ok(MemoryView::new(self.held.running.clone(), view))
    }
}

impl<P: Place> Registration<Exposed, P> {
    /// Offers the whole pool to peers. Only an exposed pool can be exported:
    ///
    /// ```compile_fail,E0599
    /// fn misuse(private: nixl::Registration<nixl::Private>) {
    ///     private.export(nixl::Access::Read);
    /// }
    /// ```
    pub fn export(&self, access: Access) -> Result<Export> {
        let running = &self.held.running;
        let mut engine = running.lock()?;
        let owner = engine.metadata()?;
        let export = engine.export(raw_pool(&self.pool), access)?;
        let descriptor = Descriptor {
            owner: owner.name().to_owned(),
            incarnation: owner.incarnation(),
            export,
            access,
            geometry: raw_pool(&self.pool).geometry().clone(),
            location: self.location(),
        };
        Ok(Export(Arc::new(ExportInner {
            descriptor,
            plain: AtomicBool::new(false),
            _token: running.queues.token(Resource::Export(export)),
            registration: self.held.clone(),
        })))
    }
}

impl Export {
    /// What a peer imports.
    pub fn descriptor(&self) -> &Descriptor {
        &self.0.descriptor
    }

    /// Ends the export, and resolves once no access through it can land any more: every holder has
    /// drained and acknowledged, or is proved dead. A frozen holder keeps it waiting.
    ///
    /// Holders get `Stale` from here on. After a timeout the revocation still goes on, and the pool
    /// stays allocated until it is complete. If the export was in
    /// [`raw_metadata`](crate::Agent::raw_metadata), the result is `Unsupported`.
    pub fn revoke(&self) -> Completion {
        let (export, plain) = (self.0.descriptor.export, self.0.plain.load(Relaxed));
        Completion::start(&self.0.registration.running, Op::Revoke { export, plain })
    }

    pub(crate) fn mark_plain(&self) {
        self.0.plain.store(true, Relaxed);
    }
}

impl<V: Visibility, P: Place> Deref for Registration<V, P> {
    type Target = Pool<V, P>;

    fn deref(&self) -> &Pool<V, P> {
        &self.pool
    }
}

impl<V: Visibility, P: Place> Clone for Registration<V, P> {
    fn clone(&self) -> Self {
        Self {
            pool: self.pool.clone(),
            domains: self.domains,
            held: self.held.clone(),
        }
    }
}

memory::impl_debug!(Registration<V: Visibility, P: Place>, |it| pool = it.pool);

memory::impl_debug!(Export, |it| descriptor = it.descriptor());
