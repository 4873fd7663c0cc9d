;; Stands in for `wasi:random/insecure-seed`, from which Rust seeds its hash maps. The pure exports
;; promise to call no import, and no result depends on the seed.
(module
  (import "env" "memory" (memory 0))
  (func (export "insecure-seed") (param $seed i32)
    (i64.store (local.get $seed) (i64.const 0))
    (i64.store offset=8 (local.get $seed) (i64.const 0))))
