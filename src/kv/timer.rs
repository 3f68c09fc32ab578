//! A timer that any executor may poll, even after the exchange's runtime has gone.

use std::time::Duration;

use tokio::runtime::Handle;

use super::watch_map::OnDrop;

/// Yields true once `time` has passed from this call, or false if `runtime` shuts down first.
///
/// A tokio timer panics when it is polled after that, so a task of the runtime polls it.
pub(super) fn pause(runtime: &Handle, time: Duration) -> impl Future<Output = bool> + use<> {
    let _entered = runtime.enter();
    let task = runtime.spawn(tokio::time::sleep(time));
    let handle = task.abort_handle();
    let stop = OnDrop(move || handle.abort());
    async move {
        let _stop = stop;
        task.await.is_ok()
    }
}
