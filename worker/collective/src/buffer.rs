//! Typed views of the memory that a collective reads and writes.
//!
//! Collectives take views and not slices because device memory cannot be a slice. A view knows
//! where its elements live, and a transport asks for them in the form that it can use.

use std::fmt;

use half::{bf16, f16};
use ringkeeper_page::DataType;

/// Where a buffer lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Memory {
    Host,
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Host => "host",
        })
    }
}

/// A type that collectives can carry: `u8`, [`f16`](struct@f16), [`bf16`] or `f32`.
pub trait Element: Typed {}

/// Out of reach of other crates, so that the set of elements can change.
pub trait Typed: bytemuck::Pod {
    const DATA_TYPE: DataType;
}

macro_rules! elements {
    ($($element:ty => $data_type:ident),*) => {$(
        impl Element for $element {}
        impl Typed for $element {
            const DATA_TYPE: DataType = DataType::$data_type;
        }
    )*};
}
elements!(u8 => U8, f16 => F16, bf16 => BF16, f32 => F32);

/// Elements for a collective to read. Slices, vectors and arrays convert into one.
#[derive(Clone, Copy, Debug)]
pub struct Buffer<'a, T>(&'a [T]);

/// Elements for a collective to write. Slices, vectors and arrays convert into one.
#[derive(Debug)]
pub struct BufferMut<'a, T>(&'a mut [T]);

macro_rules! view {
    ($view:ident, $($mutable:tt)?) => {
        impl<'a, T: Element> $view<'a, T> {
            pub fn memory(&self) -> Memory {
                Memory::Host
            }

            /// How many elements it has.
            pub fn count(&self) -> usize {
                self.0.len()
            }

            pub(crate) fn on_host(self) -> &'a $($mutable)? [T] {
                self.0
            }
        }

        impl<'a, T: Element> From<&'a $($mutable)? [T]> for $view<'a, T> {
            fn from(elements: &'a $($mutable)? [T]) -> Self {
                Self(elements)
            }
        }

        impl<'a, T: Element> From<&'a $($mutable)? Vec<T>> for $view<'a, T> {
            fn from(elements: &'a $($mutable)? Vec<T>) -> Self {
                Self(elements)
            }
        }

        impl<'a, T: Element, const N: usize> From<&'a $($mutable)? [T; N]> for $view<'a, T> {
            fn from(elements: &'a $($mutable)? [T; N]) -> Self {
                Self(elements)
            }
        }
    };
}
view!(Buffer,);
view!(BufferMut, mut);
