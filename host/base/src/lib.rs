//! What every other crate of run-agent needs: the error type, SHA-256 ids, file operations that
//! follow no link, and the environment as a value.

pub mod environment;
pub mod error;
pub mod files;
pub mod id;
pub mod paths;

/// A thread that panicked while it held a lock has already been reported, so the others go on.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Passes a panic of the thread on.
pub fn join<T>(thread: std::thread::ScopedJoinHandle<'_, T>) -> T {
    thread
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// The first few of some paths or names, for a message.
pub fn a_few(names: &[impl AsRef<[u8]>]) -> String {
    const SHOWN: usize = 8;
    let shown: Vec<String> = names
        .iter()
        .take(SHOWN)
        .map(|name| format!("`{}`", String::from_utf8_lossy(name.as_ref())))
        .collect();
    let more = if names.len() > SHOWN {
        format!(" and {} more", names.len() - SHOWN)
    } else {
        String::new()
    };
    shown.join(", ") + &more
}
