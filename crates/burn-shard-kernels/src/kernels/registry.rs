//! Turns the list of kernels into one enum.

/// Declares `Kernel`, with a variant for each listed type, and two macros that are generic over those types.
macro_rules! kernels {
    ($($folder:ident: $($name:ident),+;)+) => {
        $(pub use $folder::{$($name),+};)+

        /// A call of any fused operation, as data.
        #[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, strum::VariantNames)]
        pub enum Kernel {
            $($(
                #[doc = concat!("See [`", stringify!($name), "`].")]
                $name($name),
            )+)+
        }

        $($(impl From<$name> for Kernel {
            fn from(options: $name) -> Self {
                Self::$name(options)
            }
        })+)+

        /// Evaluates an expression with a `Kernel`'s options, whatever their type.
        macro_rules! with_options {
            ($kernel:expr, |$options:ident| $body:expr) => {
                match $kernel {
                    $($($crate::kernels::Kernel::$name($options) => $body,)+)+
                }
            };
        }

        /// Makes an array of a generic function for each kernel's type, in the order of the variants.
        macro_rules! for_each_kernel {
            ($function:ident) => {
                [$($($function::<$crate::kernels::$name>),+),+]
            };
        }

        #[cfg(test)]
        pub(crate) fn all_samples<B: $crate::Kernels>(
            make: &$crate::tests::Maker<B>,
        ) -> $crate::descriptor::Samples<Kernel, B> {
            let mut calls = Vec::new();
            $($(for (options, inputs) in <$name as $crate::descriptor::Descriptor>::samples(make) {
                calls.push((options.into(), inputs));
            })+)+
            calls
        }

        pub(crate) use {for_each_kernel, with_options};
    };
}
pub(super) use kernels;
