// Runs one case with Fly's Node SDK, in a new sprite: sdk.mjs SDK CASE

import assert from "node:assert/strict";
import { once } from "node:events";
import { buffer } from "node:stream/consumers";

const { SpritesClient } = await import(process.argv[2]);
const baseURL = process.env.SPRITES_BASE_URL;
const client = new SpritesClient(process.env.SPRITES_API_TOKEN, { baseURL });
const sprite = await client.createSprite("box");
const disk = sprite.filesystem("/");
const everyByte = Buffer.from(Array.from({ length: 256_000 }, (_, index) => index));
const lastEvent = async (stream) => (await Array.fromAsync(await stream)).at(-1).type;
const names = async (prefix) => (await client.listAllSprites(prefix)).map(({ name }) => name);

const cases = {
  async creates_lists_and_destroys() {
    await assert.rejects(client.createSprite("box"), { statusCode: 409 });
    await client.createSprite("other");
    assert.equal((await client.getSprite("box")).name, "box");
    assert.deepEqual(await names(), ["box", "other"]);
    assert.deepEqual(await names("ot"), ["other"]);
    await sprite.destroy();
    assert.deepEqual(await names(), ["other"]);
    await assert.rejects(client.getSprite("box"), { statusCode: 404 });
    await assert.rejects(new SpritesClient("wrong", { baseURL }).getSprite("other"), { statusCode: 401 });
  },

  async runs_commands() {
    const script = 'printf "%s|" "$PWD" "$NAME" "$@"; echo oops >&2';
    const ran = await sprite.execFile("sh", ["-c", script, "sh", "a b+c;", ""], { cwd: "/tmp", env: { NAME: "x=é" } });
    assert.deepEqual([ran.stdout, ran.stderr, ran.exitCode], ["/tmp|x=é|a b+c;||", "oops\n", 0]);
    await assert.rejects(sprite.execFile("sh", ["-c", "exit 200"]), { exitCode: 200 });
    const cat = sprite.spawn("cat");
    await once(cat, "spawn");
    cat.stdin.end(everyByte);
    assert.deepEqual(await buffer(cat.stdout), everyByte);
    assert.equal(await cat.wait(), 0);
  },

  async runs_a_terminal() {
    const shell = sprite.spawn("bash", ["--norc"], { tty: true, rows: 30, cols: 100 });
    // With a terminal, the SDK gives the exit code only as a message.
    const messages = [];
    shell.on("message", (message) => messages.push(message));
    let screen = "";
    shell.stdout.on("data", (data) => (screen += data));
    const type = async (keys, awaited) => {
      shell.stdin.write(keys);
      while (!screen.includes(awaited)) await once(shell.stdout, "data");
    };
    await once(shell, "spawn");
    await type("stty size\n", "30 100");
    shell.resize(120, 40);
    await type("stty size\n", "40 120");
    await type("sh -c 'echo up-$((1 + 1)); exec sleep 600'\n", "up-2");
    await type("\x1a", "Stopped");
    shell.stdin.write("kill -KILL %1; wait; exit 7\nexit 7\n");
    await shell.wait();
    assert.deepEqual(messages.at(-1), { type: "exit", exit_code: 7 });
  },

  async proxies_a_port() {
    await disk.writeFile("/work/file", everyByte);
    const server = sprite.spawn("python3", ["-um", "http.server", "--bind", "127.0.0.1", "8000"], { cwd: "/work" });
    await once(server.stdout, "data");
    const proxy = await sprite.proxyPort(18_000, 8000);
    assert.deepEqual(Buffer.from(await (await fetch("http://localhost:18000/file")).arrayBuffer()), everyByte);
    proxy.close();
    server.kill("SIGKILL");
    await server.wait();
  },

  async lists_and_kills_a_session() {
    const sleeper = sprite.spawn("sh", ["-c", "echo up; exec sleep 600"]);
    await once(sleeper.stdout, "data");
    const [session] = await sprite.listSessions();
    assert.equal(await lastEvent(sprite.killSession(session.id, "SIGKILL")), "complete");
    assert.equal(await sleeper.wait(), 137);
  },

  async reads_and_writes_files() {
    await disk.writeFile("/work/a b/é.bin", everyByte, { mode: 0o755 });
    assert.deepEqual(await disk.readFile("/work/a b/é.bin", null), everyByte);
    assert.equal((await sprite.execFile("stat", ["-c", "%a %s", "/work/a b/é.bin"])).stdout, "755 256000\n");
    await disk.rename("/work/a b/é.bin", "/work/a b/moved");
    assert.deepEqual(await disk.readdir("/work/a b"), ["moved"]);
    await disk.rm("/work/a b", { recursive: true });
    await assert.rejects(disk.readFile("/work/a b/moved"), /no such file/);
  },

  async checkpoints_and_restores() {
    await disk.writeFile("/work/file", "before");
    assert.equal(await lastEvent(sprite.createCheckpoint("first")), "complete");
    const listed = (await sprite.listCheckpoints()).map(({ id, comment }) => `${id} ${comment}`);
    assert.deepEqual(listed, ["Current undefined", "v1 first"]);
    await sprite.execFile("sh", ["-c", "echo after >/work/file; touch /work/new"]);
    assert.equal(await lastEvent(sprite.restoreCheckpoint("v9")), "error");
    assert.equal(await lastEvent(sprite.restoreCheckpoint("v1")), "complete");
    assert.equal(await disk.readFile("/work/file", "utf8"), "before");
    assert.deepEqual(await disk.readdir("/work"), ["file"]);
  },

  async sets_the_network_policy() {
    const rules = [{ domain: "example.invalid", action: "allow" }, { include: "defaults" }];
    assert.deepEqual(await sprite.getNetworkPolicy(), { rules: [] });
    await sprite.updateNetworkPolicy({ rules });
    assert.deepEqual(await sprite.getNetworkPolicy(), { rules });
  },
};
await cases[process.argv[3]]();
