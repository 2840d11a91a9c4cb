//! What differs between processors.

pub(super) use native::{
    ADDRESS_BITS, OLD_WAITS, SAVED_BY_SIGNAL, call_before, from_unwinder, to_unwinder,
};

/// The instruction before a return address.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Call {
    To(u64),
    Indirect,
}

#[cfg(target_arch = "x86_64")]
mod native {
    use framehop::UnwindRegsNative;

    use super::Call;
    use crate::process::stacks::memory::Memory;
    use crate::sys::process::trace::Registers;

    /// Calls that resume exactly, and that newer processors lack.
    pub const OLD_WAITS: &[i64] = &[libc::SYS_poll, libc::SYS_select, libc::SYS_pause];
    /// Where a signal's frame keeps the registers that it interrupted, from its start.
    pub const SAVED_BY_SIGNAL: Registers = Registers { pc: 168, sp: 160, fp: 120, lr: 0 };
    pub const ADDRESS_BITS: u64 = u64::MAX;

    pub fn to_unwinder(from: Registers) -> UnwindRegsNative {
        UnwindRegsNative::new(from.pc, from.sp, from.fp)
    }

    pub fn from_unwinder(pc: u64, from: &UnwindRegsNative) -> Registers {
        Registers { pc, sp: from.sp(), fp: from.bp(), lr: 0 }
    }

    pub fn call_before(address: u64, memory: &Memory) -> Option<Call> {
        let relative = |end: u64, by| end.wrapping_add_signed(i32::from_le_bytes(by).into());
        let code: [u8; 7] = memory.array(address.checked_sub(7)?)?;
        let [_, _, 0xe8, by @ ..] = code else {
            let is_indirect = |pair: &[u8]| pair[0] == 0xff && pair[1] & 0x38 == 0x10;
            return code.windows(2).any(is_indirect).then_some(Call::Indirect);
        };
        let target = relative(address, by);
        // A call into another library leads to a jump through a table, perhaps after two prefixes.
        let stub: [u8; 11] = memory.array(target)?;
        let jump = stub.strip_prefix(b"\xf3\x0f\x1e\xfa").unwrap_or(&stub);
        let Some(rest) = jump.strip_prefix(b"\xf2").unwrap_or(jump).strip_prefix(b"\xff\x25")
        else {
            return Some(Call::To(target));
        };
        let entry = relative(target + (stub.len() - rest.len() + 4) as u64, *rest.first_chunk()?);
        Some(Call::To(u64::from_ne_bytes(memory.array(entry)?)))
    }
}

#[cfg(target_arch = "aarch64")]
mod native {
    use framehop::UnwindRegsNative;
    use framehop::aarch64::PtrAuthMask;

    use super::Call;
    use crate::process::stacks::memory::Memory;
    use crate::sys::process::trace::Registers;

    pub const OLD_WAITS: &[i64] = &[];
    pub const SAVED_BY_SIGNAL: Registers = Registers { pc: 568, sp: 560, fp: 544, lr: 552 };
    /// The others may hold a return address's signature.
    pub const ADDRESS_BITS: u64 = (1 << 48) - 1;

    pub fn to_unwinder(from: Registers) -> UnwindRegsNative {
        UnwindRegsNative::new_with_ptr_auth_mask(
            PtrAuthMask(ADDRESS_BITS),
            from.lr,
            from.sp,
            from.fp,
        )
    }

    pub fn from_unwinder(pc: u64, from: &UnwindRegsNative) -> Registers {
        Registers { pc, sp: from.sp(), fp: from.fp(), lr: from.lr() }
    }

    pub fn call_before(address: u64, memory: &Memory) -> Option<Call> {
        let at = address.checked_sub(4)?;
        let code = u32::from_le_bytes(memory.array(at)?);
        if code >> 26 == 0b100101 {
            return Some(Call::To(at.wrapping_add_signed(((code << 6) as i32 >> 4).into())));
        }
        (code & 0xfeff_f000 == 0xd63f_0000).then_some(Call::Indirect)
    }
}
