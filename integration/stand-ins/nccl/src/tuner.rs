//! Asks a tuner plugin as NCCL does, and logs what then comes out cheapest.

use std::ffi::c_int;
use std::path::Path;

use libloading::Library;

use crate::collective::{Collective, FUNCTIONS};

const ALGORITHMS: [&str; 7] =
    ["TREE", "RING", "COLLNET_DIRECT", "COLLNET_CHAIN", "NVLS", "NVLS_TREE", "PAT"];
const PROTOCOLS: [&str; 3] = ["LL", "LL128", "SIMPLE"];
type Costs = [[f32; 3]; 7];

#[derive(Clone, Copy)]
#[repr(C)]
struct Table {
    name: usize,
    init: extern "C" fn(usize, usize, usize, &mut usize) -> c_int,
    choose: extern "C" fn(usize, i32, usize, i32, &mut Costs, i32, i32, i32, &mut i32) -> c_int,
    destroy: extern "C" fn(usize) -> c_int,
}

pub struct Tuner {
    table: Table,
    context: usize,
    ranks: usize,
    _library: Library,
}

impl Tuner {
    /// All ranks count as one node's.
    pub fn load(path: &Path, ranks: usize) -> Option<Self> {
        // SAFETY: the symbol is version 4 of NCCL's tuner interface.
        let (table, library) = unsafe {
            let library = Library::new(path).ok()?;
            (**library.get::<*const Table>("ncclTunerPlugin_v4").ok()?, library)
        };
        let mut context = 0;
        assert_eq!((table.init)(ranks, 1, 0, &mut context), 0);
        Some(Self { table, context, ranks, _library: library })
    }

    /// Left alone it takes Ring with LL. It has neither LL128 nor any algorithm after Ring.
    pub fn ask(&self, collective: &Collective) {
        let mut costs = [[-1.0; 3]; 7];
        (costs[0], costs[1]) = ([9.0, -1.0, 9.0], [5.0, -1.0, 9.0]);
        let (from, to) = collective.bytes(self.ranks);
        let (function, bytes) = (collective.function as i32, from.max(to));
        let status =
            (self.table.choose)(self.context, function, bytes, 1, &mut costs, 7, 3, 0, &mut 0);
        assert_eq!(status, 0);

        let usable = costs.as_flattened().iter().enumerate().filter(|(_, cost)| **cost >= 0.0);
        let (index, _) = usable.min_by(|a, b| a.1.total_cmp(b.1)).expect("a usable entry");
        let function = FUNCTIONS[function as usize].to_string_lossy();
        let (algorithm, protocol) = (ALGORITHMS[index / 3], PROTOCOLS[index % 3]);
        println!("NCCL INFO {function}: {bytes} Bytes -> Algo {algorithm} proto {protocol}");
    }

    pub fn destroy(&self) {
        assert_eq!((self.table.destroy)(self.context), 0);
    }
}
