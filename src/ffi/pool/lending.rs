//! Results and batches, which are lent to the caller and may outlive their handle.

use std::cell::UnsafeCell;
use std::sync::Arc;

use crate::Result;
use crate::sys::allocate;
use crate::sys::fork::Birthplace;

/// One reusable C struct for each of the arena's buffers, so that lending allocates nothing.
pub(in crate::ffi) struct Lender<Owner, View> {
    owner: Arc<Owner>,
    /// A fork shares the memory of the workers, and must not act on them.
    birthplace: Birthplace,
    loans: Box<[UnsafeCell<Loan<Owner, View>>]>,
}

/// The caller's pointer is to `view`.
#[repr(C)]
struct Loan<Owner, View> {
    view: View,
    buffer: usize,
    /// Set while the view is lent, which keeps it and the arena alive.
    lender: Option<Arc<Lender<Owner, View>>>,
}

// SAFETY: a loan is touched only by the thread that the owner has given its buffer to.
unsafe impl<Owner: Send + Sync, View> Send for Lender<Owner, View> {}
// SAFETY: as above.
unsafe impl<Owner: Send + Sync, View> Sync for Lender<Owner, View> {}

impl<Owner, View: Default> Lender<Owner, View> {
    /// `close` ends an owner that there is no memory to lend for.
    pub(in crate::ffi) fn new(
        owner: Arc<Owner>,
        buffers: usize,
        close: fn(&Owner),
    ) -> Result<Arc<Self>> {
        let loan = |buffer| UnsafeCell::new(Loan { view: View::default(), buffer, lender: None });
        let loans = allocate::collect((0..buffers).map(loan)).inspect_err(|_| close(&owner))?;
        Ok(Arc::new(Self { owner, birthplace: Birthplace::here(), loans: loans.into() }))
    }

    #[inline]
    pub(in crate::ffi) fn owner(&self) -> Result<&Arc<Owner>> {
        self.birthplace.check()?;
        Ok(&self.owner)
    }

    /// Gives up a reference. A fork leaks it, since the threads that it names are not there.
    pub(in crate::ffi) fn retire(self: Arc<Self>, last_call: impl FnOnce(&Owner)) {
        if self.birthplace.is_here() { last_call(&self.owner) } else { std::mem::forget(self) }
    }

    /// `buffer` must have just been delivered by the owner.
    #[inline]
    pub(in crate::ffi) unsafe fn lend(
        self: &Arc<Self>,
        buffer: usize,
        fill: impl FnOnce(&mut View),
    ) -> *const View {
        let loan = self.loans[buffer].get();
        // SAFETY: the owner delivers a buffer to one thread, and not again until it is released.
        unsafe {
            fill(&mut (*loan).view);
            (*loan).lender = Some(self.clone());
        }
        loan.cast()
    }

    /// `view` must be NULL or have come from `lend`.
    #[inline]
    pub(in crate::ffi) unsafe fn take_back(view: *const View, release: impl FnOnce(&Owner, usize)) {
        // SAFETY: the caller's contract; the loan is not touched once its buffer is released.
        let loan = unsafe { view.cast::<Loan<Owner, View>>().cast_mut().as_mut() };
        if let Some((Some(lender), buffer)) = loan.map(|loan| (loan.lender.take(), loan.buffer)) {
            lender.retire(|owner| release(owner, buffer));
        }
    }
}
