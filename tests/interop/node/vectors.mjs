// Prints what the Node host computes for each of chant's vectors: vectors.mjs COMPONENT_TS VECTORS_JSON

import { readFileSync } from "node:fs";

const { load, refusal } = await import(process.argv[2]);
const vectors = JSON.parse(readFileSync(process.argv[3], "utf8"));

function scripted({ checkpointId, stdout, stderr, exitCode, output }) {
  class Process {
    events = [
      { tag: "stdout", val: Buffer.from(stdout) },
      { tag: "stderr", val: Buffer.from(stderr) },
      { tag: "exited", val: { code: exitCode } },
    ];
    write() {}
    closeStdin() {}
    async next() {
      return this.events.shift();
    }
  }
  const unexpected = async () => Promise.reject(refusal({ tag: "failed", val: "not in the script" }));
  return {
    Process,
    create: unexpected,
    restore: unexpected,
    destroy: unexpected,
    checkpoint: async () => checkpointId,
    writeFiles: async () => {},
    exec: () => new Process(),
    async readFile() {
      if (output === null) throw refusal({ tag: "no-such-file" });
      return { tag: "whole", val: Buffer.from(output) };
    },
  };
}

async function turn({ component, input, sprite, builderId, statementOptions, expected }) {
  const times = [expected.output.turn.startedAt, expected.output.turn.endedAt].map(Date.parse);
  const { turns, records } = await load(scripted(sprite), () => times.shift());
  const request = records.parseRequest(Buffer.from(JSON.stringify(input)));
  const { result } = await turns.run(request, turns.defaultSettings(component, builderId));
  return {
    output: records.resultJson(result),
    statement: records.statement(request.agent, result, { builderId, ...statementOptions }),
    archiveEntry: records.archiveEntry(component, result),
  };
}

const { records } = await load(scripted(vectors.turns[0].sprite));
const transcript = ({ params: { agent, prompt, images = [], turn, stdout, stderr, artifacts } }) =>
  records.transcriptDigest({
    agent,
    prompt,
    images: images.map(({ data, media_type }) => ({ data, mediaType: media_type })),
    stdout: Buffer.from(stdout),
    stderr: Buffer.from(stderr),
    ...turn,
    ...artifacts,
  });

console.log(
  JSON.stringify({
    turns: await Array.fromAsync(vectors.turns, turn),
    transcripts: vectors.transcripts.map(transcript),
    refs: vectors.refs.map(({ ref }) => records.extractDigest(ref) ?? null),
  }),
);
