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

/** Any other exception would trap the component, which could then not undo the turn. */
function guarded<A extends unknown[], R>(operation: (...args: A) => R): (...args: A) => R {
  const refuse = (error: unknown): never => {
    throw error instanceof Error && "payload" in error ? error : refusal({ tag: "failed", val: String(error) });
  };
  return (...args) => {
    try {
      const result = operation(...args);
      return result instanceof Promise ? (result.catch(refuse) as R) : result;
    } catch (error) {
      return refuse(error);
    }
  };
}

function guardedSprites(sprites: Sprites) {
  const exec: Sprites["exec"] = (sprite, command) => {
    const started = sprites.exec(sprite, command);
    return Object.assign(started, { next: guarded(started.next.bind(started)) });
  };
  return {
    Process: sprites.Process,
    Reader: class {},
    create: guarded(sprites.create),
    checkpoint: guarded(sprites.checkpoint),
    exec: guarded(exec),
    restore: guarded(sprites.restore),
    destroy: guarded(sprites.destroy),
    writeFiles: guarded(sprites.writeFiles),
    readFile: guarded(sprites.readFile),
  };
}

const modules = new Map<string, Promise<WebAssembly.Module>>();

const compile = (name: string) =>
  modules.getOrInsertComputed(name, async () =>
    WebAssembly.compile(await readFile(`${import.meta.dirname}/generated/${name}`)),
  );

export type Component = Omit<Root, "turns"> & { turns: Turns };

/** The component's exports. Any number of turns can run at once. `now` gives Unix milliseconds. */
export async function load(sprites: Sprites, now: () => number = Date.now): Promise<Component> {
  const datetime = (ms: number) => ({ seconds: BigInt(Math.floor(ms / 1000)), nanoseconds: (ms % 1000) * 1e6 });
  const imports = {
    "run-agent:turn/sprites": guardedSprites(sprites),
    "wasi:clocks/wall-clock": { now: () => datetime(now()) },
    "wasi:clocks/monotonic-clock": { now: process.hrtime.bigint },
    "wasi:random/random": { getRandomU64: () => randomBytes(8).readBigUInt64LE() },
  };
  const fresh = async () => (await instantiate(compile, imports as unknown as ImportObject)) as unknown as Component;
  const shared = await fresh();
  // An instance runs one call at a time, so each call that waits on a sprite gets its own.
  const turns: Turns = {
    ...shared.turns,
    run: async (...args) => (await fresh()).turns.run(...args),
    rollback: async (...args) => (await fresh()).turns.rollback(...args),
  };
  return { ...shared, turns };
}
