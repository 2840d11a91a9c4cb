#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| pcoord::fuzz::election::run(input));
