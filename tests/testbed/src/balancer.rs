//! Stands in for a Service: spreads connections over the replicas that are listed as ready.

use std::{
    io,
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

pub struct Balancer(Arc<Mutex<Vec<SocketAddr>>>);

impl Balancer {
    pub fn start(address: SocketAddr) -> Self {
        let (listener, ready) = (TcpListener::bind(address).unwrap(), Arc::new(Mutex::new(Vec::new())));
        let balancer = Self(ready.clone());
        thread::spawn(move || {
            for (caller, turn) in listener.incoming().flatten().zip(0..) {
                let replica = Some(ready.lock().unwrap().clone())
                    .filter(|ready| !ready.is_empty())
                    .map(|ready| ready[turn % ready.len()]);
                if let Some(Ok(replica)) = replica.map(TcpStream::connect) {
                    pump(caller.try_clone().unwrap(), replica.try_clone().unwrap());
                    pump(replica, caller);
                }
            }
        });
        balancer
    }

    /// Open connections stay where they are.
    pub fn route_to(&self, ready: &[SocketAddr]) {
        *self.0.lock().unwrap() = ready.into();
    }
}

fn pump(mut from: TcpStream, mut to: TcpStream) {
    thread::spawn(move || {
        let _ = to.set_nodelay(true).and_then(|()| io::copy(&mut from, &mut to));
        to.shutdown(Shutdown::Both)
    });
}
