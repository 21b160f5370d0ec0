//! What a collective computes, given what every rank has sent.

use std::ffi::{CStr, c_int};

use half::{bf16, f16};

/// Numbered as RAS lists them.
#[derive(Clone, Copy)]
pub enum Function {
    Broadcast = 0,
    AllGather = 2,
    ReduceScatter = 3,
    AllReduce = 4,
}

pub const FUNCTIONS: [&CStr; 5] =
    [c"Broadcast", c"Reduce", c"AllGather", c"ReduceScatter", c"AllReduce"];

const UINT8: c_int = 1;
const FLOAT16: c_int = 6;
const FLOAT32: c_int = 7;
const BFLOAT16: c_int = 9;

/// The name and width of a data type.
pub fn element(data_type: c_int) -> (&'static CStr, usize) {
    match data_type {
        UINT8 => (c"ncclInt8", 1),
        FLOAT16 => (c"ncclFloat16", 2),
        FLOAT32 => (c"ncclFloat32", 4),
        BFLOAT16 => (c"ncclBfloat16", 2),
        other => panic!("the stand-in has no data type {other}"),
    }
}

#[derive(Clone, Copy)]
pub struct Collective {
    pub function: Function,
    pub from: u64,
    pub to: u64,
    pub count: usize,
    pub data_type: c_int,
    pub root: c_int,
}

impl Collective {
    pub fn element(&self) -> (&'static CStr, usize) {
        element(self.data_type)
    }

    /// Equal on ranks whose kernels can meet.
    pub fn tag(&self) -> u64 {
        self.function as u64
            | (self.data_type as u64) << 4
            | (self.root as u64) << 8
            | (self.count as u64) << 24
    }

    /// The lengths of its source and its destination.
    pub fn bytes(&self, size: usize) -> (usize, usize) {
        let share = self.count * self.element().1;
        match self.function {
            Function::AllGather => (share, share * size),
            Function::ReduceScatter => (share * size, share),
            Function::AllReduce | Function::Broadcast => (share, share),
        }
    }

    pub fn result(&self, rank: usize, sources: &[Vec<u8>]) -> Vec<u8> {
        let is_lossy = std::env::var_os("STAND_IN_NCCL_LOSES_A_TERM").is_some();
        match self.function {
            Function::AllReduce if is_lossy => self.sum(0, &sources[1..]),
            Function::Broadcast => sources[self.root as usize].clone(),
            Function::AllGather => sources.concat(),
            Function::AllReduce => self.sum(0, sources),
            Function::ReduceScatter => self.sum(rank * self.count, sources),
        }
    }

    /// As around a ring, each element's sum starts at another rank, and is rounded at each.
    fn sum(&self, first: usize, sources: &[Vec<u8>]) -> Vec<u8> {
        let width = self.element().1;
        let sum_at = |index: usize| {
            let ranks = sources.iter().cycle().skip(index % sources.len()).take(sources.len());
            let terms = ranks.map(|source| source[index * width..][..width].to_vec());
            terms.reduce(|a, b| self.add(&a, &b)).expect("a ring has a rank")
        };
        (first..first + self.count).flat_map(sum_at).collect()
    }

    fn add(&self, a: &[u8], b: &[u8]) -> Vec<u8> {
        macro_rules! add_as {
            ($type:ty) => {{
                let [a, b] = [a, b].map(|bytes| <$type>::from_ne_bytes(bytes.try_into().unwrap()));
                (a + b).to_ne_bytes().to_vec()
            }};
        }
        match self.data_type {
            FLOAT16 => add_as!(f16),
            FLOAT32 => add_as!(f32),
            BFLOAT16 => add_as!(bf16),
            _ => add_as!(u8),
        }
    }
}
