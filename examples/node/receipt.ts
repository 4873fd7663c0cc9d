// Signs a turn's statement and writes its receipt. The component leaves signing to its host, which has the key.

import { createPrivateKey, createPublicKey, generateKeyPairSync, sign, type KeyObject } from "node:crypto";
import { mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import type { Component } from "./component.ts";
import type { Outcome } from "./generated/interfaces/run-agent-turn-types.js";

/** The key in RUN_AGENT_SIGNING_KEY, as PEM or as its path, or else one that is used only once. */
function signingKey(): KeyObject {
  const given = process.env.RUN_AGENT_SIGNING_KEY;
  if (!given) return generateKeyPairSync("ec", { namedCurve: "P-256" }).privateKey;
  return createPrivateKey(given.includes("-----BEGIN") ? given : readFileSync(given));
}

/** Replaces `receipt/` and `key.pub` in the folder, for a turn that left `output` and had no project. */
export function writeReceipt(
  { envelopes }: Component,
  folder: string,
  outcome: Outcome,
  output: Uint8Array,
): { receipt: string; key: string } {
  const paths = { receipt: join(folder, "receipt"), key: join(folder, "key.pub") };
  const key = signingKey();
  const publicKey = String(createPublicKey(key).export({ type: "spki", format: "pem" }));
  const signature = sign("sha256", envelopes.message(outcome.statement), key);
  rmSync(paths.receipt, { recursive: true, force: true });
  mkdirSync(paths.receipt, { recursive: true });
  writeFileSync(join(paths.receipt, "output"), output);
  writeFileSync(join(paths.receipt, "transcript.json"), outcome.transcript);
  writeFileSync(join(paths.receipt, "turn.sigstore.json"), envelopes.seal(outcome.statement, signature, publicKey));
  writeFileSync(paths.key, publicKey);
  return paths;
}
