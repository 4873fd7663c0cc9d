// Loads the component, as `npm run generate` has transpiled it.

import { randomBytes } from "node:crypto";
import { readFile } from "node:fs/promises";
import type * as Wit from "./generated/interfaces/run-agent-turn-sprites.js";
import { instantiate, type ImportObject, type Root } from "./generated/run-agent.js";

// jco's types do not show which functions `--async-imports` and `--async-exports` name.
type Async<T> = { [K in keyof T]: T[K] extends (...args: infer A) => infer R ? (...args: A) => Promise<R> : never };
export type Process = Async<Pick<Wit.Process, "next">>;
export type Sprites = Async<Omit<typeof Wit, "exec" | "Process" | "Reader">> & {
  exec(sprite: string, command: Wit.Command): Process;
  Process: new (...args: never[]) => Process;
};
type Turns = Omit<Root["turns"], "run" | "rollback"> & Async<Pick<Root["turns"], "run" | "rollback">>;

/** What an operation throws to return a `sprite-error`. */
export const refusal = (payload: Wit.SpriteError) => Object.assign(new Error(payload.tag), { payload });

/** A fresh instance. `now` gives Unix milliseconds. */
export async function load(sprites: Sprites, now: () => number = Date.now) {
  const trap = (name: string | symbol) => () => {
    throw new WebAssembly.RuntimeError(`this host does not supply ${String(name)}`);
  };
  const traps = new Proxy({}, { get: (_, name) => trap(name) });
  const datetime = (ms: number) => ({ seconds: BigInt(Math.floor(ms / 1000)), nanoseconds: (ms % 1000) * 1e6 });
  const supplied: Record<string | symbol, object> = {
    "run-agent:turn/sprites": { ...sprites, Reader: class {} },
    "wasi:clocks/wall-clock": { now: () => datetime(now()) },
    "wasi:clocks/monotonic-clock": { now: process.hrtime.bigint },
    "wasi:random/random": { getRandomU64: () => randomBytes(8).readBigUInt64LE() },
  };
  const imports = new Proxy({} as ImportObject, { get: (_, name) => supplied[name] ?? traps });
  const compile = async (name: string) =>
    WebAssembly.compile(await readFile(`${import.meta.dirname}/generated/${name}`));
  return (await instantiate(compile, imports)) as unknown as Omit<Root, "turns"> & { turns: Turns };
}
