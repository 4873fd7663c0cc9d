// The seven sprite operations over Fly's SDK. Its streams can lose bytes, so set `settings.lossy`.

import { EventEmitter, once } from "node:events";
import { APIError, FilesystemError, type SpriteCommand, type SpritesClient } from "@fly/sprites";
import { refusal, type Sprites } from "./component.ts";
import type { Event } from "./generated/interfaces/run-agent-turn-sprites.js";

class Process extends EventEmitter {
  /** `undefined` is an end with no exit code. */
  #events: (Event | undefined)[] = [];

  constructor(command: SpriteCommand) {
    super();
    const push = (event?: Event) => (this.#events.push(event), this.emit("event"));
    command.stdout.on("data", (val: Buffer) => push({ tag: "stdout", val }));
    command.stderr.resume();
    command.on("exit", (code: number) => push(code < 0 ? undefined : { tag: "exited", val: { code } }));
    command.on("error", () => push());
  }

  async next(waitMs: number): Promise<Event> {
    if (!this.#events.length) await once(this, "event", { signal: AbortSignal.timeout(waitMs) }).catch(() => {});
    const event = this.#events.length ? this.#events.shift() : { tag: "idle" as const };
    if (!event) throw refusal({ tag: "failed", val: "the connection ended with no exit code" });
    return event;
  }
}

/** A failed checkpoint or restore still has status 200. */
async function completed(stream: AsyncIterable<{ type: string; error?: string }>) {
  const last = (await Array.fromAsync(stream)).at(-1);
  if (last?.type !== "complete") throw new Error(last?.error ?? "the reply ended early");
}

const hasStatus = (error: unknown, status: number) => error instanceof APIError && error.statusCode === status;

/** The service gives a missing file no code, and the SDK drops the status. */
const isMissingFile = (error: unknown) => error instanceof FilesystemError && /no such file/i.test(error.message);

export function fly(client: SpritesClient): Sprites {
  /** A missing sprite and a missing file are both 404, so an error is judged by asking for the sprite. */
  async function on<T>(name: string, act: () => Promise<T>): Promise<T> {
    try {
      return await act();
    } catch (error) {
      if (error instanceof Error && "payload" in error) throw error;
      if (hasStatus(await client.getSprite(name).catch((error) => error), 404))
        throw refusal({ tag: "no-such-sprite" });
      if (isMissingFile(error)) throw refusal({ tag: "no-such-file" });
      if (error instanceof FilesystemError && error.code === "EISDIR") throw refusal({ tag: "not-a-file" });
      throw refusal({ tag: "failed", val: String(error) });
    }
  }

  /** The list runs newest first, after the live disk. */
  async function find(name: string, key: "id" | "comment", value: string) {
    const all = await client.sprite(name).listCheckpoints();
    const found = all.find((checkpoint) => checkpoint.id !== "Current" && (checkpoint[key] ?? "") === value);
    if (!found) throw refusal({ tag: "no-such-checkpoint" });
    return found.id;
  }

  return {
    Process,
    async create(name) {
      await client.createSprite(name).catch((error) => {
        throw refusal(hasStatus(error, 409) ? { tag: "name-taken" } : { tag: "failed", val: String(error) });
      });
    },
    checkpoint: (name, comment) =>
      on(name, async () => {
        await completed(await client.sprite(name).createCheckpoint(comment));
        return find(name, "comment", comment);
      }),
    exec: (name, { argv: [program, ...args], dir }) =>
      new Process(client.sprite(name).spawn(program, args, { cwd: dir, detachable: true, maxRunAfterDisconnect: "0" })),
    restore: (name, checkpoint) =>
      on(name, async () => {
        const id = await find(name, checkpoint.tag, checkpoint.val);
        await completed(await client.sprite(name).restoreCheckpoint(id));
        return id;
      }),
    destroy: (name) =>
      client.deleteSprite(name).catch((error) => {
        if (!hasStatus(error, 404)) throw refusal({ tag: "failed", val: String(error) });
      }),
    writeFiles: (name, files) =>
      on(name, async () => {
        const disk = client.sprite(name).filesystem();
        for (const { path, contents } of files) {
          if (contents) await disk.writeFile(path, Buffer.from(contents), { mode: 0o600 });
          // With `force`, the SDK would take a missing sprite for a missing file.
          else await disk.rm(path, { recursive: true }).catch((error) => isMissingFile(error) || Promise.reject(error));
        }
      }),
    readFile: (name, path) =>
      on(name, async () => ({ tag: "whole", val: await client.sprite(name).filesystem().readFile(path, null) })),
  };
}
