//! A fault at each backend operation in turn: nothing leaks or changes unannounced, and no outcome
//! is guessed.

use std::sync::Arc;

use run_agent::backend::fake::{Behaviour, Fake, Fault, Operation};
use run_agent::backend::{Backend, File};
use run_agent::{Aftermath, Error, GcOptions, Options, Request, Runner};

use crate::support::{on_sprite, runner};

const OPERATIONS: [Operation; 8] = [
    Operation::Create,
    Operation::Checkpoint,
    Operation::WriteFiles,
    Operation::Exec,
    Operation::Stream,
    Operation::ReadFile,
    Operation::Restore,
    Operation::Destroy,
];

/// Every fault, alone and with a second one in the undoing.
fn each_fault(check: impl Fn(&Runner, &Fake, &dyn Fn(), &str)) {
    let (runner, _home) = runner();
    for operation in OPERATIONS {
        for (fault, undo_fails) in [
            (Fault::Before, false),
            (Fault::After, false),
            (Fault::After, true),
        ] {
            let behaviour = Behaviour {
                writes: [("/work/output".into(), b"work".into())].into(),
                ..Behaviour::default()
            };
            let fake = Arc::new(Fake::scripted(move |_| behaviour.clone()));
            let inject = || {
                [Operation::Restore, Operation::Destroy]
                    .iter()
                    .filter(|_| undo_fails)
                    .for_each(|undo| fake.inject(*undo, Fault::Before));
                fake.inject(operation, fault);
            };
            check(
                &runner.clone().with_backend(fake.clone()),
                &fake,
                &inject,
                &format!("{operation:?} {fault:?} {undo_fails}"),
            );
        }
    }
}

#[test]
fn no_fresh_sprite_leaks_unannounced() {
    each_fault(|runner, fake, inject, case| {
        inject();
        let ran = runner.run(&Request::new("agent", "p"), &Options::default());
        let left = fake.list().unwrap();
        match ran {
            Ok(turn) => {
                assert!(
                    case.starts_with("Restore") || case.starts_with("Destroy"),
                    "{case} was taken for an outcome"
                );
                assert!(
                    left.is_empty()
                        || turn
                            .notices
                            .iter()
                            .any(|notice| notice.code == "sprite.destroy_failed"),
                    "{case}"
                );
                assert!(
                    turn.succeeded()
                        && turn.result["artifacts"]["files"][0]["path"] == "/work/output"
                );
            }
            Err(Error::Broken(broken)) => match broken.aftermath {
                Aftermath::Kept => assert_eq!(
                    fake.files(&broken.sprite).unwrap()["/work/output"],
                    b"work",
                    "{case}"
                ),
                Aftermath::UndoFailed(_) => assert!(
                    runner
                        .unfinished()
                        .unwrap()
                        .iter()
                        .any(|turn| turn.sprite.as_ref() == Some(&broken.sprite)),
                    "{case}"
                ),
                aftermath => assert!(
                    aftermath == Aftermath::Destroyed && left.is_empty(),
                    "{case}"
                ),
            },
            Err(error) => panic!("{case}: {error}"),
        }
        let mut everything = GcOptions::default();
        everything.older_than = std::time::Duration::ZERO;
        // The first may meet a fault that the turn did not use up.
        (0..2).for_each(|_| drop(runner.gc(&everything).unwrap()));
        assert_eq!(fake.list().unwrap(), Vec::<String>::new(), "{case}");
    });
}

#[test]
fn no_reused_sprite_is_left_changed_unannounced() {
    each_fault(|runner, fake, inject, case| {
        fake.create("warm", None).unwrap();
        fake.write_files("warm", &[File::new("/work/output", "earlier")])
            .unwrap();
        let before = fake.files("warm");
        inject();
        match runner.run(&on_sprite("warm", "agent"), &Options::default()) {
            Ok(_) => assert!(
                ["Create", "Restore", "Destroy"]
                    .iter()
                    .any(|unused| case.starts_with(unused)),
                "{case} was taken for an outcome"
            ),
            Err(Error::Broken(broken)) => match broken.aftermath {
                Aftermath::Kept => assert!(
                    broken.checkpoint.is_some()
                        && fake.files("warm").unwrap()["/work/output"] == b"work",
                    "{case}"
                ),
                Aftermath::UndoFailed(_) => {
                    runner
                        .rollback_unfinished(&runner.unfinished().unwrap()[0], false)
                        .unwrap();
                    assert_eq!(fake.files("warm"), before, "{case}");
                }
                _ => assert_eq!(fake.files("warm"), before, "{case}"),
            },
            Err(error) => panic!("{case}: {error}"),
        }
    });
}

#[test]
fn a_failed_rollback_is_an_error_and_undoes_no_history() {
    let (runner, _home) = runner();
    let fake = Arc::new(Fake::default());
    let runner = runner.with_backend(fake.clone());
    runner.create_sprite("warm", None, &[]).unwrap();
    let turn = runner
        .run(&on_sprite("warm", "agent"), &Options::default())
        .unwrap();
    fake.inject(Operation::Restore, Fault::Before);
    assert!(runner.rollback_turn(&turn, true).is_err());
    assert!(!runner.turn(&turn.id).unwrap().rolled_back);
    assert_eq!(runner.rollback_turn(&turn, true).unwrap().undone, [turn.id]);
}
