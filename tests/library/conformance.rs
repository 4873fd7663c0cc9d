//! The conformance suite on every backend.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use run_agent::backend::Backend;
use run_agent::backend::fake::Fake;
use run_agent::backend::fly::Fly;
use run_agent::conformance;

use crate::support::{Emulator, fly, runner};

fn assert_conforms(backend: Arc<dyn Backend>) {
    assert_eq!(conformance::run(backend), Vec::<String>::new());
}

#[test]
fn fake() {
    assert_conforms(Arc::new(conformance::scripted_fake()));
}

#[test]
fn a_backend_that_runs_nothing_does_not_pass() {
    assert!(conformance::run(Arc::new(Fake::default())).len() >= 4);
}

#[test]
fn local() {
    let (runner, _home) = runner();
    assert_conforms(runner.backend());
}

#[test]
fn fly_on_the_emulator() {
    let emulator = Emulator::start(&[]);
    assert_conforms(fly(&emulator.url));
}

macro_rules! misbehaving {
    ($($how:ident)*) => {
        $(#[test]
        fn $how() {
            let emulator = Emulator::start(&["--misbehave", stringify!($how)]);
            assert_conforms(fly(&emulator.url));
        })*
    };
}

misbehaving!(f1 f2 f3 f4 f5 f6 f7 f8 f9 f10 f11 f12 lossy);

/// Relays to `server`, and cuts the connection at seeded moments. Returns its URL and a count of
/// cuts.
fn cutting_proxy(server: &str, seed: u64) -> (String, Arc<AtomicUsize>) {
    let (listener, server) = (
        TcpListener::bind("127.0.0.1:0").unwrap(),
        server.trim_start_matches("http://").to_owned(),
    );
    let (url, cuts) = (
        format!("http://{}", listener.local_addr().unwrap()),
        Arc::new(AtomicUsize::new(0)),
    );
    let (random, counted) = (
        Arc::new(Mutex::new(fastrand::Rng::with_seed(seed))),
        cuts.clone(),
    );
    std::thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(&server) else {
                return;
            };
            for (mut from, mut to) in [
                (near.try_clone().unwrap(), far.try_clone().unwrap()),
                (far, near),
            ] {
                let (random, cuts) = (random.clone(), counted.clone());
                to.set_nodelay(true).unwrap();
                std::thread::spawn(move || {
                    let mut buffer = vec![0; 1 << 20];
                    while let Ok(count @ 1..) = from.read(&mut buffer) {
                        let mut random = random.lock().unwrap().fork();
                        // Bulk data comes in many reads, and must still be able to get through.
                        let cut = random.usize(..if count > 4096 { 100 } else { 12 }) == 0;
                        if to
                            .write_all(&buffer[..if cut { random.usize(..count) } else { count }])
                            .is_err()
                            || cut
                        {
                            cuts.fetch_add(usize::from(cut), Ordering::Relaxed);
                            break;
                        }
                    }
                    let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
                });
            }
        }
    });
    (url, cuts)
}

#[test]
fn fly_with_connections_cut_at_random() {
    let emulator = Emulator::start(&[]);
    let (url, cuts) = cutting_proxy(&emulator.url, 7);
    assert_conforms(fly(&url));
    assert!(cuts.load(Ordering::Relaxed) > 10);
}

#[test]
#[ignore = "needs SPRITES_API_TOKEN, and makes real sprites: run `make conformance-live`"]
fn fly_live() {
    assert_conforms(Arc::new(Fly::from_env().unwrap()));
}
