//! The back end of a store whose generation has ended, or whose server was lost before it was reached.
//! It holds no descriptor.

use std::net::IpAddr;

use super::backend::{Backend, Call};
use crate::store::request::{Reply, Request};
use crate::{Error, Kind, Result};

pub(super) struct Ended {
    pub why: Error,
    pub local_ip: IpAddr,
}

impl Backend for Ended {
    fn call(&self, _: &Request<'_>, _: Call<'_>) -> Result<Reply> {
        Err(self.why.clone())
    }

    fn wake(&self) {}

    fn shutdown(&self) {}

    fn why_ended(&self) -> Option<Error> {
        Some(self.why.clone()).filter(|why| why.kind == Kind::Closed)
    }

    fn local_ip(&self) -> IpAddr {
        self.local_ip
    }
}
