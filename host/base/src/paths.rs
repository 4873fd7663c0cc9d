//! Where things are inside a sprite.

use std::net::{Ipv4Addr, SocketAddrV4};

pub const WORK: &str = "/work";
pub const PROJECT: &str = "/work/project";

/// Where a sandbox finds its model gateway and its proxy.
pub const GATEWAY_ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, 77), 17_077);
