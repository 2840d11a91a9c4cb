//! A value and the bytes that go with it, in one allocation behind one pointer.

use std::alloc::{Layout, alloc, dealloc};
use std::ptr::NonNull;

use super::memory::Mapping;

/// The bytes follow it, aligned as by malloc.
#[repr(C, align(16))]
struct Front<T> {
    value: T,
    len: usize,
    capacity: usize,
}

/// It moves in a register, where a struct with a vector would be copied from call to call.
#[derive(Debug)]
pub struct Block<T: Copy>(NonNull<Front<T>>);

// SAFETY: it owns its allocation, as a box does.
unsafe impl<T: Copy + Send> Send for Block<T> {}
// SAFETY: as above.
unsafe impl<T: Copy + Sync> Sync for Block<T> {}

impl<T: Copy> Block<T> {
    #[inline(always)]
    fn layout(capacity: u32) -> Layout {
        let size = size_of::<Front<T>>() + capacity as usize;
        // SAFETY: the alignment is a type's, and the size is far below `isize::MAX`.
        unsafe { Layout::from_size_align_unchecked(size, align_of::<Front<T>>()) }
    }

    /// With no bytes yet. `None` if there is no memory.
    #[inline(always)]
    pub fn new(value: T, capacity: usize) -> Option<Self> {
        let layout = Self::layout(capacity.try_into().ok()?);
        // SAFETY: the layout's size is not zero.
        let front = NonNull::new(unsafe { alloc(layout) })?.cast();
        // SAFETY: the allocation begins with room for a front, and is aligned for one.
        unsafe { front.write(Front { value, len: 0, capacity }) };
        Some(Self(front))
    }

    #[inline(always)]
    fn front(&self) -> &Front<T> {
        // SAFETY: `new` wrote it, and it lives as long as `self`.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    fn front_mut(&mut self) -> &mut Front<T> {
        // SAFETY: as in `front`, and nothing else points to it.
        unsafe { self.0.as_mut() }
    }

    #[inline(always)]
    fn start(&self) -> *mut u8 {
        self.0.as_ptr().wrapping_add(1).cast()
    }

    #[inline(always)]
    pub fn value(&self) -> &T {
        &self.front().value
    }

    #[inline(always)]
    pub fn value_mut(&mut self) -> &mut T {
        &mut self.front_mut().value
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: `copy_in` has filled this many.
        unsafe { std::slice::from_raw_parts(self.start(), self.front().len) }
    }

    /// Panics if there is no room.
    pub fn append(&mut self, bytes: &[u8]) {
        // SAFETY: they are a slice.
        unsafe { self.copy_in(bytes.as_ptr(), bytes.len()) }
    }

    /// As `append`. A peer that writes to the mapping meanwhile only garbles the copy.
    #[inline(always)]
    pub fn append_mapped(&mut self, mapping: &Mapping, offset: usize, len: usize) {
        // SAFETY: `pointer` checks the range.
        unsafe { self.copy_in(mapping.pointer(offset, len), len) }
    }

    /// `source` must have `count` readable bytes, outside this block.
    #[inline(always)]
    unsafe fn copy_in(&mut self, source: *const u8, count: usize) {
        let Front { len, capacity, .. } = *self.front();
        assert!(count <= capacity - len, "outside the block");
        // SAFETY: the caller's contract, and the assertion.
        unsafe { self.start().add(len).copy_from_nonoverlapping(source, count) };
        self.front_mut().len = len + count;
    }
}

impl<T: Copy> Drop for Block<T> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { dealloc(self.0.as_ptr().cast(), Self::layout(self.front().capacity as u32)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "outside the block")]
    fn a_block_holds_what_was_appended_up_to_its_capacity() {
        let mut block = Block::new(7u8, 5).unwrap();
        block.append(b"ab");
        block.append(b"cde");
        assert_eq!((*block.value(), block.bytes()), (7, &b"abcde"[..]));
        assert!(block.bytes().as_ptr().addr().is_multiple_of(16));
        block.append(b"f");
    }
}
