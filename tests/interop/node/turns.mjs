// Runs four turns at once, of which two meet an exception, and prints how each ended: turns.mjs COMPONENT_TS

import { setTimeout } from "node:timers/promises";

const { load, refusal } = await import(process.argv[2]);

class Process {
  constructor(command) {
    if (command === "throw in exec") throw new TypeError("a fault in the backend");
    this.command = command;
  }
  write() {}
  closeStdin() {}
  async next() {
    await setTimeout(20);
    if (this.command === "throw in next") throw new TypeError("a fault in the backend");
    return { tag: "exited", val: { code: 0 } };
  }
}

const { turns } = await load({
  Process,
  create: () => setTimeout(20),
  checkpoint: async () => "v1",
  writeFiles: async () => {},
  exec: (_, { argv }) => new Process(argv.at(-1)),
  readFile: async () => Promise.reject(refusal({ tag: "no-such-file" })),
  destroy: async () => {},
});

const ending = (agent) =>
  turns.run({ agent, prompt: "", images: [] }, turns.defaultSettings("demo", "urn:test")).then(
    (outcome) => outcome.result.turn.status,
    (error) => error.payload.val.aftermath.tag,
  );
console.log(JSON.stringify(await Promise.all(["true", "true", "throw in exec", "throw in next"].map(ending))));
