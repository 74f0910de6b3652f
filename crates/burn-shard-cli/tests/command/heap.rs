//! The command's allocator by itself.
#![allow(unsafe_code, reason = "an allocator has no safe interface")]

use std::{
    alloc::{GlobalAlloc, Layout},
    ops::Range,
};

use burn_shard_cli::TensorHeap;

fn take(heap: &TensorHeap, size: usize) -> (*mut u8, Layout) {
    let layout = Layout::from_size_align(size, 32).unwrap();
    // SAFETY: no size here is 0.
    let block = unsafe { heap.alloc(layout) };
    assert!(!block.is_null() && block.addr().is_multiple_of(32));
    (block, layout)
}

fn give(heap: &TensorHeap, (block, layout): (*mut u8, Layout)) {
    // SAFETY: every block is from `take`, and is given back once.
    unsafe { heap.dealloc(block, layout) }
}

#[test]
fn blocks_in_use_never_overlap() {
    let (heap, mut live) = (TensorHeap::new(), Vec::new());
    let range = |(block, layout): &(*mut u8, Layout)| block.addr()..block.addr() + layout.size();
    for turn in 1..3000usize {
        let draw = turn.wrapping_mul(0x9e37_79b9) >> 7;
        let block = take(&heap, 1 + draw % (1 << (14 + turn % 16)));
        let new = range(&block);
        let is_apart = |old: Range<usize>| old.end <= new.start || new.end <= old.start;
        assert!(live.iter().map(range).all(is_apart));
        live.push(block);
        if live.len() > 20 {
            give(&heap, live.swap_remove(draw % 21));
        }
    }
}

#[test]
fn free_neighbours_make_room_for_a_larger_block() {
    let heap = TensorHeap::new();
    let blocks = [100_001, 200_003, 300_007, 70_000].map(|size| take(&heap, size));
    for index in [0, 2, 1] {
        give(&heap, blocks[index]);
    }
    assert_eq!(take(&heap, 600_000).0, blocks[0].0);
}
