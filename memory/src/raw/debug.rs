/// Implements `Debug` for a handle, showing only the values that are listed.
#[doc(hidden)]
#[macro_export]
macro_rules! impl_debug {
    ($name:ident $(<$($generic:ident $(: $bound:path)?),*>)? $(, |$this:ident| $($field:ident = $value:expr),+)?) => {
        impl$(<$($generic $(: $bound)?),*>)? std::fmt::Debug for $name$(<$($generic),*>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                $(let $this = self;)?
                f.debug_struct(stringify!($name))
                    $($(.field(stringify!($field), &$value))+)?
                    .finish_non_exhaustive()
            }
        }
    };
}
