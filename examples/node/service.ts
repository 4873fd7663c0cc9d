// Finds the Sprites service that the example runs on.

import { spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { delimiter, resolve } from "node:path";
import { createInterface } from "node:readline";

export type Service = Disposable & { token: string; baseURL: string };

/** The one that the environment names, or else an emulator that lasts until it is disposed of. */
export async function findService(): Promise<Service> {
  const { SPRITES_API_TOKEN: token, SPRITES_BASE_URL: baseURL } = process.env;
  if (!baseURL) return startEmulator();
  if (!token) throw new Error("Set SPRITES_API_TOKEN, or leave SPRITES_BASE_URL unset to use an emulator");
  return { token, baseURL, [Symbol.dispose]: () => {} };
}

async function startEmulator(): Promise<Service> {
  const token = randomUUID();
  const built = resolve(import.meta.dirname, "../../target/debug");
  const env = { ...process.env, PATH: `${process.env.PATH}${delimiter}${built}`, SPRITES_API_TOKEN: token };
  const emulator = spawn("run-agent", ["emulate", "--listen", "127.0.0.1:0"], {
    env,
    stdio: ["ignore", "pipe", "inherit"],
  });
  await once(emulator, "spawn").catch((cause: unknown) => {
    throw new Error("Cannot start `run-agent emulate`: install run-agent, or run `make build`", { cause });
  });
  // Its first line is its address.
  for await (const baseURL of createInterface(emulator.stdout)) {
    return { token, baseURL, [Symbol.dispose]: () => emulator.kill() };
  }
  throw new Error("`run-agent emulate` ended before it listened");
}
