//! The command's allocator, which keeps the memory of tensors from one step to the next.
//!
//! A step frees its activations while it makes gradients of other sizes. The usual allocators either
//! return those pages to the kernel, which clears them again a second later, or keep them for blocks of
//! their old size. Here free neighbours merge, so the heap grows little past the most ever in use.
//!
//! On two EPYC cores, mimalloc alone takes a tenth more memory for a step of SmolLM2-135M, however it
//! purges. glibc with one arena that it never trims takes no more, but tokenises half as fast.
#![allow(unsafe_code, reason = "an allocator cannot be written without")]

use std::{
    alloc::{GlobalAlloc, Layout},
    collections::{BTreeMap, BTreeSet},
    ptr,
    sync::{Mutex, MutexGuard, PoisonError},
};

use mimalloc::MiMalloc;

/// Smaller blocks are mimalloc's, and so are the nodes of the maps below.
const SMALLEST: usize = 64 << 10;
/// The heap grows by this much, and pages take memory only once they are written. Larger blocks are
/// mimalloc's too, since no other block could use all their room again.
const CHUNK: usize = 256 << 20;
/// A cache line. Every size is rounded up to it, so that every block starts at one.
const ALIGN: usize = 64;

/// An allocator for programs that train. Its lock is the standard one, since `parking_lot`'s allocates.
pub struct TensorHeap(Mutex<Holes>);

/// The free blocks, each as its start and its size, in two orders.
struct Holes {
    by_start: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
}

impl Holes {
    /// The start of the smallest hole that is large enough.
    fn take(&mut self, size: usize) -> Option<usize> {
        let &(found, start) = self.by_size.range((size, 0)..).next()?;
        self.remove(start);
        if found > size {
            self.insert(start + size, found - size);
        }
        Some(start)
    }

    fn give(&mut self, mut start: usize, mut size: usize) {
        size += self.remove(start + size);
        if let Some((&before, &len)) = self.by_start.range(..start).next_back()
            && before + len == start
        {
            (start, size) = (before, size + self.remove(before));
        }
        self.insert(start, size);
    }

    fn insert(&mut self, start: usize, size: usize) {
        self.by_start.insert(start, size);
        self.by_size.insert((size, start));
    }

    /// The size of the hole that started there, or 0.
    fn remove(&mut self, start: usize) -> usize {
        let size = self.by_start.remove(&start).unwrap_or(0);
        self.by_size.remove(&(size, start));
        size
    }
}

impl TensorHeap {
    /// A heap without memory.
    #[allow(clippy::new_without_default, reason = "it is only ever a static")]
    pub const fn new() -> Self {
        Self(Mutex::new(Holes {
            by_start: BTreeMap::new(),
            by_size: BTreeSet::new(),
        }))
    }

    fn holes(&self) -> MutexGuard<'_, Holes> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn grow(&self, size: usize) -> Option<usize> {
        // The last line is never given out, so that holes of two chunks never merge.
        let layout = Layout::from_size_align(CHUNK + ALIGN, ALIGN).ok()?;
        // SAFETY: the layout is not empty.
        let start = ptr::NonNull::new(unsafe { MiMalloc.alloc(layout) })?;
        let start = start.as_ptr().expose_provenance();
        self.holes().give(start + size, CHUNK - size);
        Some(start)
    }
}

/// The size of its block, if it is one for the heap.
fn block_size(layout: Layout) -> Option<usize> {
    let size = layout.size().next_multiple_of(ALIGN);
    ((SMALLEST..CHUNK).contains(&size) && layout.align() <= ALIGN).then_some(size)
}

// SAFETY: a block is an aligned part of a chunk, which is never freed, and it is in no hole until it is
// given back. Its layout alone says which allocator it came from.
unsafe impl GlobalAlloc for TensorHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Some(size) = block_size(layout) else {
            return unsafe { MiMalloc.alloc(layout) };
        };
        let found = self.holes().take(size);
        let start = found.or_else(|| self.grow(size));
        start.map_or(ptr::null_mut(), ptr::with_exposed_provenance_mut)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        match block_size(layout) {
            Some(size) => self.holes().give(block.addr(), size),
            None => unsafe { MiMalloc.dealloc(block, layout) },
        }
    }
}
