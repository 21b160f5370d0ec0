//! Device memory. Its addresses are not mapped, so host code that uses one crashes.

use std::collections::BTreeMap;
use std::sync::Mutex;

/// By address. Each is followed by a gap, and no address is used twice.
static ALLOCATIONS: Mutex<BTreeMap<u64, Box<[u8]>>> = Mutex::new(BTreeMap::new());
static NEXT: Mutex<u64> = Mutex::new(1 << 54);

pub fn allocate(bytes: usize) -> u64 {
    let mut next = NEXT.lock().unwrap();
    let address = *next;
    *next += (bytes as u64 + 1).next_multiple_of(4096);
    ALLOCATIONS.lock().unwrap().insert(address, vec![0xcd; bytes].into());
    address
}

pub fn free(address: u64) {
    ALLOCATIONS.lock().unwrap().remove(&address).expect("freed memory that is not allocated");
}

/// Panics, and so ends the process, unless the bytes lie within one allocation.
pub fn with<T>(address: u64, bytes: usize, touch: impl FnOnce(&mut [u8]) -> T) -> T {
    let mut allocations = ALLOCATIONS.lock().unwrap();
    let found = allocations.range_mut(..=address).next_back();
    let found =
        found.and_then(|(start, all)| all.get_mut((address - start) as usize..)?.get_mut(..bytes));
    touch(found.unwrap_or_else(|| panic!("{bytes} bytes at {address:#x} are not device memory")))
}
