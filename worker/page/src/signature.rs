//! What all ranks must agree on when they enter a collective.

use std::fmt;

/// A kind of collective. The numbers are part of the page's layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Function {
    /// A collective of any other kind, or one whose kind the writer does not know.
    Other = 0,
    /// Every rank gets the sum of all ranks' buffers.
    AllReduce = 1,
    /// Every rank gets all ranks' shares, in rank order.
    AllGather = 2,
    /// Every rank gets its share of the sum.
    ReduceScatter = 3,
    /// Every rank gets the root's buffer.
    Broadcast = 4,
    /// Every rank waits until all have entered.
    Barrier = 5,
    /// The root gets the sum of all ranks' buffers.
    Reduce = 6,
    /// Every rank sends each other rank a share of its own.
    AllToAll = 7,
}

impl Function {
    /// The functions that cannot finish on one rank before every rank has entered them.
    pub(crate) const SYNCHRONIZING: [Self; 5] =
        [Self::AllReduce, Self::AllGather, Self::ReduceScatter, Self::Barrier, Self::AllToAll];
}

/// The type of a buffer's elements. The numbers are part of the page's layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DataType {
    /// Any other type, or none.
    Other = 0,
    /// Bytes, signed or not.
    U8 = 1,
    /// IEEE half-precision floats.
    F16 = 2,
    /// Brain floats of 16 bits.
    BF16 = 3,
    /// IEEE single-precision floats.
    F32 = 4,
}

const FUNCTION_NAMES: [&str; 8] = [
    "collective",
    "all-reduce",
    "all-gather",
    "reduce-scatter",
    "broadcast",
    "barrier",
    "reduce",
    "all-to-all",
];
const DATA_TYPE_NAMES: [&str; 5] = ["elements", "u8", "f16", "bf16", "f32"];

/// One collective call, equal on all ranks that make the same one. It reads like
/// "all-reduce of 1024 f32".
///
/// It keeps numbers that this build has no name for, so those of a newer writer still compare.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Signature {
    function: u8,
    data_type: u8,
    over_nccl: bool,
    root: u32,
    count: u64,
}

impl Signature {
    /// The signature of every barrier.
    pub const BARRIER: Self = Self::new(Function::Barrier, DataType::Other, 0);

    /// A signature with root 0. As in NCCL, `count` is one rank's share for an all-gather or a
    /// reduce-scatter.
    pub const fn new(function: Function, data_type: DataType, count: u64) -> Self {
        Self {
            function: function as u8,
            data_type: data_type as u8,
            over_nccl: false,
            root: 0,
            count,
        }
    }

    /// Sets the root rank of a broadcast or a reduce.
    #[must_use]
    pub const fn with_root(self, root: u32) -> Self {
        Self { root, ..self }
    }

    /// Marks the call as going over NCCL. The ranks of a ring with two transports must agree on
    /// that too.
    #[must_use]
    pub const fn over_nccl(self) -> Self {
        Self { over_nccl: true, ..self }
    }

    /// How many elements the call has.
    pub const fn count(self) -> u64 {
        self.count
    }

    /// Encodes the signature. The first word has the function in bits 0 to 7, the data type in 8 to
    /// 15, [`Self::over_nccl`] in 16 and the root in 32 to 63. The second word is the count.
    pub const fn to_words(self) -> [u64; 2] {
        let kind = self.function as u64 | (self.data_type as u64) << 8;
        [kind | (self.over_nccl as u64) << 16 | (self.root as u64) << 32, self.count]
    }

    /// Decodes what [`Self::to_words`] gave.
    pub const fn from_words([kind, count]: [u64; 2]) -> Self {
        Self {
            function: kind as u8,
            data_type: (kind >> 8) as u8,
            over_nccl: kind >> 16 & 1 == 1,
            root: (kind >> 32) as u32,
            count,
        }
    }

    /// The index of this call's function among a slot's counters.
    #[inline]
    pub(crate) fn column(self) -> usize {
        known(self.function, &FUNCTION_NAMES)
    }
}

/// `number` as an index into `names`. A number that has no name counts as `Other`.
fn known(number: u8, names: &[&str]) -> usize {
    if usize::from(number) < names.len() { number.into() } else { 0 }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is = |function: Function| self.function == function as u8;
        f.write_str(FUNCTION_NAMES[self.column()])?;
        if !is(Function::Barrier) {
            let data_type = DATA_TYPE_NAMES[known(self.data_type, &DATA_TYPE_NAMES)];
            write!(f, " of {} {data_type}", self.count)?;
        }
        if is(Function::Broadcast) {
            write!(f, " from rank {}", self.root)?;
        } else if is(Function::Reduce) {
            write!(f, " to rank {}", self.root)?;
        }
        if self.over_nccl {
            f.write_str(" over NCCL")?;
        }
        Ok(())
    }
}

impl fmt::Debug for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
