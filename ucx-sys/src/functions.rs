//! Makes the table of functions, and a free function for each, from the C declarations.
//!
//! Both sys crates compile this file.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::library;

/// Each declaration is marked `required` or `optional`. The mark's argument says what happens when
/// it cannot be called: `abort`, or the function of `library::unavailable` that gives its result.
/// `_guarded` follows on one that may load a part of UCX.
macro_rules! functions {
    ($(
        #[$need:ident($otherwise:ident $(, $guarded:ident)?)]
        fn $name:ident $parameters:tt $(-> $result:ty)?;
    )*) => {
        #[non_exhaustive]
        pub struct Functions {
            $(pub $name: functions!(@field $need unsafe extern "C" fn $parameters $(-> $result)?),)*
        }

        impl Functions {
            pub(crate) fn resolve(object: &Object) -> Result<Self, MissingSymbol> {
                Ok(Self {
                    $($name: {
                        let name = concat!(stringify!($name), "\0").as_bytes();
                        let name = std::ffi::CStr::from_bytes_with_nul(name).expect("it has one NUL");
                        // SAFETY: the field has the type that the header declares.
                        let found = unsafe { object.function(name) };
                        functions!(@keep $need found)
                    },)*
                })
            }
        }

        $(functions!(@free $otherwise [$($guarded)?] $name $parameters $(-> $result)?);)*
    };
    (@field required $pointer:ty) => { $pointer };
    (@field optional $pointer:ty) => { Option<$pointer> };
    (@keep required $found:ident) => { $found? };
    (@keep optional $found:ident) => { $found.ok() };
    (@give abort) => { std::process::abort() };
    (@give $result:ident) => { $crate::library::unavailable::$result() };
    (@find $name:ident) => {
        $crate::library::loaded().ok().and_then(|library| Option::from(library.functions.$name))
    };
    (@free $otherwise:ident [$($guarded:ident)?] $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?) => {
        #[inline]
        pub unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            let found: Option<unsafe extern "C" fn($($type),*) $(-> $result)?> = functions!(@find $name);
            let Some(function) = found else {
                static IS_REPORTED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
                $crate::functions::report(stringify!($name), &IS_REPORTED);
                return functions!(@give $otherwise);
            };
            $(let $guarded = $crate::SignalGuard::new();)?
            // SAFETY: the caller keeps to the C function's contract.
            unsafe { function($($argument),*) }
        }
    };
    // Rust cannot define a variadic function, but it can call one through `Deref`.
    (@free $otherwise:ident [] $name:ident $parameters:tt $(-> $result:ty)?) => {
        pub static $name: std::sync::LazyLock<unsafe extern "C" fn $parameters $(-> $result)?> =
            std::sync::LazyLock::new(|| {
                let found: Option<_> = functions!(@find $name);
                found.unwrap_or_else(|| {
                    $crate::functions::report(stringify!($name), &Default::default());
                    std::process::abort()
                })
            });
    };
}

pub(crate) use functions;

/// Says on standard error why a function cannot be called, the first time. A status cannot.
#[cold]
pub(crate) fn report(function: &str, is_reported: &AtomicBool) {
    let say = |why: &dyn Display| _ = writeln!(io::stderr(), "cannot call {function}: {why}");
    if !is_reported.swap(true, Ordering::Relaxed) {
        match library::loaded() {
            Ok(library) => say(&format_args!("{library} does not have it")),
            Err(error) => say(error),
        }
    }
}
