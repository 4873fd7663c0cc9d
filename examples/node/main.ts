// Runs a turn, writes its receipt and rolls it back, then checks another receipt: npm start -- [RECEIPT PUBLIC_KEY]

import { hash, randomUUID } from "node:crypto";
import { readdirSync, readFileSync, statSync } from "node:fs";
import { resolve } from "node:path";
import { SpritesClient } from "@fly/sprites";
import { load } from "./component.ts";
import { fly } from "./fly.ts";
import { writeReceipt } from "./receipt.ts";
import { findService } from "./service.ts";

using service = await findService();
const sprites = fly(new SpritesClient(service.token, { baseURL: service.baseURL }));
const component = await load(sprites);
const { turns, records, receipts, envelopes } = component;

const spriteName = `example-${randomUUID()}`;
const output = () =>
  sprites.readFile(spriteName, "/work/output", "parse").then(
    (content) => String(content.val),
    (error: Error) => error.message,
  );
await sprites.create(spriteName, undefined);
try {
  const request = { agent: "tr a-z A-Z | tee /work/output", prompt: "hello", images: [], spriteName };
  const outcome = await turns.run(request, { ...turns.defaultSettings("example", "urn:example:node"), lossy: true });
  const { result } = outcome;
  console.log("result:", records.resultJson(result));
  const left = await output();
  console.log("after the turn:", left);
  const { receipt, key } = writeReceipt(component, resolve(import.meta.dirname, "out"), outcome, Buffer.from(left));
  console.error(`Wrote its receipt. Check it with: run-agent verify ${receipt} --key ${key}`);
  await turns.rollback({ saved: result, spriteName });
  console.log("after the rollback:", await output());
} finally {
  await sprites.destroy(spriteName);
}

const [root, keyFile] = process.argv.slice(2).map((path) => resolve(process.env.INIT_CWD ?? ".", path));
if (root) {
  if (!keyFile) throw new Error("Give the file of the public key to trust, after the receipt");
  const read = (name: string) => readFileSync(resolve(root, name));
  const files = readdirSync(root, { recursive: true, encoding: "utf8" })
    .filter((name) => !["turn.sigstore.json", "transcript.json"].includes(name))
    .filter((name) => statSync(resolve(root, name)).isFile())
    .map((name) => ({ name, digest: `sha256:${hash("sha256", read(name))}` }));
  const statement = envelopes.open(read("turn.sigstore.json"), [readFileSync(keyFile, "utf8")]);
  const receipt = { statement, transcript: read("transcript.json"), files };
  const verdict = receipts.check(receipt, { allowFailed: false, allowFake: false });
  console.log(`receipt: ${verdict.tag}`);
  const problems = verdict.tag === "passed" ? [] : verdict.tag === "forged" ? verdict.val : verdict.val.problems;
  for (const { subject, message } of problems) console.error(`${subject}: ${message}`);
  process.exitCode = problems.length ? 1 : 0;
}
