//! Results and batches, which are lent to the caller and may outlive their handle.

use std::cell::UnsafeCell;
use std::sync::Arc;

use crate::Result;
use crate::pool::Buffer;
use crate::sys::allocate;
use crate::sys::fork::ProcessLocal;

/// One reusable C struct for each of the arena's buffers, so that lending allocates nothing.
pub struct Lender<Owner, View> {
    pub owner: Owner,
    /// A fork never frees them, since a thread may have been filling one.
    loans: ProcessLocal<Vec<UnsafeCell<Loan<Owner, View>>>>,
}

/// The caller's pointer is to `view`.
#[repr(C)]
struct Loan<Owner, View> {
    view: View,
    /// Set while the view is lent, which keeps it and the arena alive.
    lent: Option<(Arc<Lender<Owner, View>>, Buffer)>,
}

// SAFETY: a loan is touched only by the thread that the owner has given its buffer to.
unsafe impl<Owner: Send + Sync, View> Send for Lender<Owner, View> {}
// SAFETY: as above.
unsafe impl<Owner: Send + Sync, View> Sync for Lender<Owner, View> {}

impl<Owner, View: Default> Lender<Owner, View> {
    pub fn new(buffers: usize, owner: Owner) -> Result<Arc<Self>> {
        let loan = |_| UnsafeCell::new(Loan { view: View::default(), lent: None });
        let loans = ProcessLocal::new(allocate::collect((0..buffers).map(loan))?);
        Ok(Arc::new(Self { owner, loans }))
    }

    /// `buffer` must come from this owner.
    #[inline]
    pub unsafe fn lend(
        self: &Arc<Self>,
        buffer: Buffer,
        fill: impl FnOnce(&mut View),
    ) -> *const View {
        let loan = self.loans.here().expect("a fork is delivered nothing")[buffer.index()].get();
        // SAFETY: the owner delivers a buffer to one thread, and not again until it is released.
        unsafe {
            fill(&mut (*loan).view);
            (*loan).lent = Some((self.clone(), buffer));
        }
        loan.cast()
    }

    /// `view` must be NULL or have come from `lend`.
    #[inline]
    pub unsafe fn take_back(view: *const View, release: impl FnOnce(&Owner, Buffer)) {
        // SAFETY: the caller's contract; the loan is not touched once its buffer is released.
        let loan = unsafe { view.cast::<Loan<Owner, View>>().cast_mut().as_mut() };
        if let Some((lender, buffer)) = loan.and_then(|loan| loan.lent.take()) {
            release(&lender.owner, buffer);
        }
    }
}
