// Signs a turn's statement and writes its receipt. The component leaves signing to its host, which has the key.

import { createPrivateKey, createPublicKey, generateKeyPairSync, sign, type KeyObject } from "node:crypto";
import { mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import type { Outcome } from "./generated/interfaces/run-agent-turn-types.js";

const PAYLOAD_TYPE = "application/vnd.in-toto+json";

/** The key in RUN_AGENT_SIGNING_KEY, as PEM or as its path, or else one that is used only once. */
function signingKey(): KeyObject {
  const given = process.env.RUN_AGENT_SIGNING_KEY;
  if (!given) return generateKeyPairSync("ec", { namedCurve: "P-256" }).privateKey;
  return createPrivateKey(given.includes("-----BEGIN") ? given : readFileSync(given));
}

/** A DSSE envelope in a Sigstore bundle. */
function bundle(statement: string, key: KeyObject): string {
  const payload = Buffer.from(statement);
  const header = Buffer.from(`DSSEv1 ${PAYLOAD_TYPE.length} ${PAYLOAD_TYPE} ${payload.length} `);
  const signature = sign("sha256", Buffer.concat([header, payload]), key);
  return JSON.stringify({
    mediaType: "application/vnd.dev.sigstore.bundle.v0.3+json",
    verificationMaterial: { publicKey: {} },
    dsseEnvelope: {
      payload: payload.toBase64(),
      payloadType: PAYLOAD_TYPE,
      signatures: [{ sig: signature.toBase64() }],
    },
  });
}

/** Replaces `receipt/` and `key.pub` in the folder, for a turn that left `output` and had no project. */
export function writeReceipt(folder: string, outcome: Outcome, output: Uint8Array): { receipt: string; key: string } {
  const paths = { receipt: join(folder, "receipt"), key: join(folder, "key.pub") };
  const key = signingKey();
  rmSync(paths.receipt, { recursive: true, force: true });
  mkdirSync(paths.receipt, { recursive: true });
  writeFileSync(join(paths.receipt, "output"), output);
  writeFileSync(join(paths.receipt, "transcript.json"), outcome.transcript);
  writeFileSync(join(paths.receipt, "turn.sigstore.json"), bundle(outcome.statement, key));
  writeFileSync(paths.key, createPublicKey(key).export({ type: "spki", format: "pem" }));
  return paths;
}
